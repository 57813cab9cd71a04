"""A PriorityClass, and those that borrowers take."""

import attrs

from gpupoold.api.names import QoS


@attrs.frozen
class PriorityClass:
    name: str
    value: int
    preempts: bool = False


BY_QOS = {qos: PriorityClass(qos.priority_class, qos.priority) for qos in QoS}
# Preemption ignores scores and takes the lowest priority, so these send a small tenant to a node
# that has tenants already, and whole nodes stay whole for large ones.
BESIDE_TENANT = {
    qos: PriorityClass(f"{each.name}-beside-tenant", each.value - 50)
    for qos, each in BY_QOS.items()
}
LOWEST = PriorityClass("gpupoold-lowest", -(2**31))  # for when a tenant is as low as the others
PRIORITY_CLASSES = (*BY_QOS.values(), *BESIDE_TENANT.values(), LOWEST)
