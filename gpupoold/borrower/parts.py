"""Pieces of a pod's spec that several containers need."""

from gpupoold.api import Json


def no_gpu() -> Json:
    """An image built for CUDA sees every GPU unless it asks for some, or has this variable."""
    return {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


def confined(*capabilities: str) -> Json:
    kept = {"add": list(capabilities)} if capabilities else {}
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"], **kept}}


def literal(text: str) -> str:
    """Escapes `$`, or the kubelet would expand `$(HF_TOKEN)` to the token."""
    return text.replace("$", "$$")


def quantity(size: int) -> str:
    return str(size) if size % (1 << 20) else f"{size >> 20}Mi"


def mount(spec: Json, name: str, path: str, source: Json) -> None:
    spec["volumes"].append({"name": name, **source})
    spec["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})
