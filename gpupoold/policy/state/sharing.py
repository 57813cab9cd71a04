"""The signs that pods share a node's cards, so that a free replica is not a free GPU."""

from gpupoold.api.records import Node


def sharing_of(node: Node) -> str:
    """The technique by which pods share the node's cards, if they do."""
    labels = node.labels
    for key in ("nvidia.com/gpu.sharing-strategy", "cloud.google.com/gke-gpu-sharing-strategy"):
        if (strategy := labels.get(key, "none")) not in ("", "none"):
            return "MPS" if strategy == "mps" else "time-slicing"
    if "hami.io/node-nvidia-register" in node.annotations:
        return "HAMi"
    if "volcano.sh/vgpu-number" in node.allocatable:
        return "Volcano vGPU"
    # Each MIG profile has labels and resources of its own, named like those of whole cards.
    replicated = any(
        (key.endswith(".replicas") and value not in ("", "0", "1"))
        or (key.endswith(".product") and value.endswith("-SHARED"))
        for key, value in labels.items()
        if key.startswith("nvidia.com/")
    )
    renamed = any(r.startswith("nvidia.com/") and r.endswith(".shared") for r in node.allocatable)
    return "time-slicing" if replicated or renamed else ""
