"""Which of gpupoold's PriorityClasses the cluster has, exactly as borrowers need them."""

from gpupoold.api.names import QoS
from gpupoold.kube.wire import Meta, Wire


class PriorityClass(Wire):
    metadata: Meta
    value: int = 0
    preemption_policy: str = ""


def read_priority_class(wire: PriorityClass) -> QoS | None:
    found = (wire.metadata.name, wire.value, wire.preemption_policy)
    return next((qos for qos in QoS if found == (qos.priority_class, qos.priority, "Never")), None)
