"""The signs that a vendor's GPU operator needs a node's cards to itself."""

from gpupoold.api.records import Node
from gpupoold.policy.reasons import Cause, Why

# A change that failed counts too. It fails while any process has a card open, so lending the
# node again would make the next try fail.
_STATES = (
    "nvidia.com/mig.config.state",
    "nvidia.com/vgpu.config.state",
    "dcm.amd.com/gpu-config-profile-state",
)
# Its siblings, such as gpu.deploy.nvsm, can be left paused when the change is over.
_DEVICE_PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
_WORKLOAD = "nvidia.com/gpu.workload.config"
# These count even if the pool tolerates every taint.
_TAINTS = ("amd-dcm", "amd-gpu-driver-upgrade", "amd-gpu-unhealthy")


def reconfiguration_of(node: Node) -> Cause | None:
    labels = node.labels
    for key in _STATES:
        if labels.get(key, "") not in ("", "success"):
            return Why.RECONFIGURING(f"{key}={labels[key]}")
    if "paused-for-" in labels.get(_DEVICE_PLUGIN, ""):
        return Why.RECONFIGURING(f"{_DEVICE_PLUGIN}={labels[_DEVICE_PLUGIN]}")
    for taint in node.taints:
        if taint.key in _TAINTS:
            return Why.RECONFIGURING(f"taint {taint.key}")
    if labels.get(_WORKLOAD, "").startswith("vm-"):
        return Why.FOR_VIRTUAL_MACHINES(f"{_WORKLOAD}={labels[_WORKLOAD]}")
    return None
