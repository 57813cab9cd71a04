"""Which nodes a pool selects, and on which of them nothing may be lent."""

from collections.abc import Iterable

from gpupoold.api import names
from gpupoold.api.records import Node, Tenant
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.cards import product_of

PRODUCT = "nvidia.com/gpu.product"
FUSION_COMPONENT = "tensor-fusion.ai/component"

_UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
_NOT_UPGRADING = ("", "upgrade-required", "upgrade-done")  # the second can last for weeks
_REMOVAL_TAINTS = {
    "ToBeDeletedByClusterAutoscaler": "cluster-autoscaler",
    "karpenter.sh/disrupted": "Karpenter",
    "karpenter.sh/disruption": "Karpenter",  # before its 1.0
}


def selects(pool: GPUPool, node: Node) -> bool:
    return all(
        _is_product(node, wanted) if key == PRODUCT else node.labels.get(key) == wanted
        for key, wanted in pool.spec.node_selector.items()
    )


def _is_product(node: Node, name: str) -> bool:
    """Whole tokens only: B200 names NVIDIA-B200, but not NVIDIA-GB200."""
    product = product_of(node.labels)  # a cloud's own labels stand in for a missing one
    return bool(product) and f"-{name}-" in f"-{product}-"


def skip_reason(pool: GPUPool, node: Node, tenants: Iterable[Tenant]) -> str:
    """Why nothing may be lent on the node, or nothing if it may."""
    if node.labels.get(names.LEND_LABEL) == "false":
        return f"labelled {names.LEND_LABEL}=false"
    return _leaving(node) or _shared(node) or _held_unseen(pool.spec.resource_name, tenants)


def _leaving(node: Node) -> str:
    for taint in node.taints:
        if autoscaler := _REMOVAL_TAINTS.get(taint.key):
            return f"{autoscaler} is removing it"
    if node.deleting:
        return "being deleted"
    if node.labels.get(_UPGRADE_STATE, "") not in _NOT_UPGRADING:
        return "its GPU driver is being upgraded"
    if node.cordoned:
        return "cordoned"
    if not node.ready:
        return "not ready"
    return f"it reports {node.pressure}" if node.pressure else ""


def _shared(node: Node) -> str:
    labels = node.labels
    for key in ("nvidia.com/gpu.sharing-strategy", "cloud.google.com/gke-gpu-sharing-strategy"):
        if (strategy := labels.get(key, "none")) not in ("", "none"):
            return f"its GPUs are shared ({'MPS' if strategy == 'mps' else 'time-slicing'})"
    if "hami.io/node-nvidia-register" in node.annotations:
        return "its GPUs are shared (HAMi)"
    if "volcano.sh/vgpu-number" in node.allocatable:
        return "its GPUs are shared (Volcano vGPU)"
    # Each MIG profile has labels and resources of its own, named like those of whole cards.
    replicated = any(
        (key.endswith(".replicas") and value not in ("", "0", "1"))
        or (key.endswith(".product") and value.endswith("-SHARED"))
        for key, value in labels.items()
        if key.startswith("nvidia.com/")
    )
    renamed = any(r.startswith("nvidia.com/") and r.endswith(".shared") for r in node.allocatable)
    return "its GPUs are shared (time-slicing)" if replicated or renamed else ""


def _held_unseen(resource: str, tenants: Iterable[Tenant]) -> str:
    """Reasons reach the pool's status and the control plane, so they name no tenant."""
    for tenant in tenants:
        if tenant.shape.labels.get(FUSION_COMPONENT) == "worker":
            return "a TensorFusion worker holds GPUs on it"
        # A claim beside a plain request is for something else, such as an NVLink domain.
        if tenant.claims_devices and resource not in tenant.shape.requests:
            return "a tenant holds devices on it through DRA"
    return ""
