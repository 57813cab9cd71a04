"""The nodes on which nothing may be lent."""

from collections.abc import Iterable, Mapping

from gpupoold.api.opt_outs import opt_outs
from gpupoold.api.records import Node, Selector, Tenant
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.selectors import matches, untolerated
from gpupoold.policy.state.ledger import UNKNOWN_SHAPE
from gpupoold.policy.state.reconfiguration import reconfiguration_of
from gpupoold.policy.state.sharing import sharing_of, uncounted

FUSION_COMPONENT = "tensor-fusion.ai/component"

_UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
_NOT_UPGRADING = ("", "upgrade-required", "upgrade-done")  # the second can last for weeks
_REMOVAL_TAINTS = {
    "ToBeDeletedByClusterAutoscaler": "cluster-autoscaler",
    "karpenter.sh/disrupted": "Karpenter",
    "karpenter.sh/disruption": "Karpenter",  # before its 1.0
}


def skip_reason(pool: GPUPool, node: Node, tenants: Iterable[Tenant]) -> Cause | None:
    """Causes reach the pool's status and the control plane, so none names a tenant."""
    if said := next(opt_outs(node.labels, node.annotations), None):
        how = "labelled" if said.kind == "label" else "annotated"
        return Why.OPTED_OUT(how, said.key, said.value)
    if cause := _unavailable(node):
        return cause
    if cause := reconfiguration_of(node) or sharing_of(node, pool.spec.resource):
        return cause
    for tenant in tenants:
        if tenant.shape is UNKNOWN_SHAPE:
            return Why.HELD_BY_UNREADABLE()
        if tenant.shape.labels.get(FUSION_COMPONENT) == "worker":
            return Why.HELD_BY_TENSORFUSION()
        by_count = not pool.spec.device_class_name
        if other := by_count and uncounted(tenant.shape.requests, pool.spec.resource):
            return Why.HELD_THROUGH_RESOURCE(other)
    taint = untolerated(node, pool.spec.borrower_tolerations)
    return Why.TAINTED(taint.key) if taint else None


def flavor_of(node: Node, flavors: Mapping[str, Selector]) -> str:
    """The first of these ResourceFlavors that has the node, if any."""
    return next((name for name, nodes in flavors.items() if matches(nodes, node.labels)), "")


def _unavailable(node: Node) -> Cause | None:
    for taint in node.taints:
        if autoscaler := _REMOVAL_TAINTS.get(taint.key):
            return Why.SCALING_DOWN(autoscaler)
    if node.deleting:
        return Why.NODE_DELETING()
    if node.labels.get(_UPGRADE_STATE, "") not in _NOT_UPGRADING:
        return Why.DRIVER_UPGRADE()
    if node.cordoned:
        return Why.CORDONED()
    if not node.ready:
        return Why.NODE_NOT_READY()
    return Why.NODE_PRESSURE(node.pressure) if node.pressure else None
