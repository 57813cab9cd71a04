"""Builds manifests for the sandbox."""

from collections.abc import Mapping
from typing import Any

from gpupoold.api import Json, names
from gpupoold.api.schema.convert import merge_patch

H100 = "NVIDIA-H100-80GB-HBM3"
BEHAVIOUR = "SANDBOX_BEHAVIOUR"  # the variable that tells a simulated container how to behave
# MiB and compute capability, as GPU Feature Discovery reports them.
CARDS = {
    "Tesla-T4": (15360, "7.5"),
    "NVIDIA-A10": (23028, "8.6"),
    "NVIDIA-L4": (23034, "8.9"),
    "NVIDIA-L40S": (46068, "8.9"),
    "A100-SXM4-40GB": (40960, "8.0"),
    "NVIDIA-A100-SXM4-80GB": (81920, "8.0"),
    H100: (81559, "9.0"),
    "NVIDIA-H200": (143771, "9.0"),
    "NVIDIA-B200": (183359, "10.0"),
}


def _manifest(api_version: str, kind: str, metadata: Json, **fields: Any) -> Json:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def namespace(name: str) -> Json:
    return _manifest("v1", "Namespace", {"name": name})


def priority_class(name: str, value: int, *, preempts: bool = True) -> Json:
    policy = "PreemptLowerPriority" if preempts else "Never"
    api = "scheduling.k8s.io/v1"
    return _manifest(api, "PriorityClass", {"name": name}, value=value, preemptionPolicy=policy)


NEVER_PREEMPTS = priority_class("never-preempts", 0, preempts=False)


def node(
    name: str,
    gpus: int = 8,
    *,
    product: str = H100,
    resource: str = names.NVIDIA_GPU,
    labels: Mapping[str, str | None] = {},
    annotations: Mapping[str, str] = {},
    allocatable: Mapping[str, str] = {},
    **spec: Any,
) -> Json:
    """A ready node, labelled as GPU Feature Discovery does."""
    room = {"cpu": "128", "memory": "2Ti", "ephemeral-storage": "20Ti", "pods": "110"}
    facts = {"hostname": name, "os": "linux", "arch": "amd64"}
    own = {f"kubernetes.io/{fact}": value for fact, value in facts.items()}
    if gpus:
        room[resource] = str(gpus)
    if gpus and resource.startswith("nvidia.com/"):
        own |= _gpu_labels(product, gpus)
    room |= allocatable
    meta = {"name": name, "labels": merge_patch(own, labels), "annotations": dict(annotations)}
    ready = {"type": "Ready", "status": "True", "reason": "KubeletReady"}
    status = {"capacity": room, "allocatable": dict(room), "conditions": [ready]}
    return _manifest("v1", "Node", meta, spec=spec, status=status)


def _gpu_labels(product: str, count: int) -> dict[str, str]:
    facts = {"present": "true", "product": product, "count": count}
    facts |= {"replicas": 1, "sharing-strategy": "none"}
    if product in CARDS:
        memory, capability = CARDS[product]
        major, minor = capability.split(".")
        facts |= {"memory": memory, "compute.major": major, "compute.minor": minor}
    return {f"nvidia.com/gpu.{fact}": str(value) for fact, value in facts.items()}


def tenant(
    name: str,
    gpus: int = 1,
    *,
    namespace: str = "default",
    preempts: bool = True,
    resource: str = names.NVIDIA_GPU,
    requests: Mapping[str, str] = {},
    labels: Mapping[str, str] = {},
    annotations: Mapping[str, str] = {},
    behaviour: str = "",
    **spec: Any,
) -> Json:
    """A pod of someone else's. Other keywords are fields of its spec, such as `nodeName`."""
    limits = {resource: str(gpus)} if gpus else {}
    container = {
        "name": "main",
        "image": "trainer",
        "resources": {"limits": limits, "requests": {**limits, **requests}},
        "env": [{"name": BEHAVIOUR, "value": behaviour}] if behaviour else [],
    }
    defaults = {
        "containers": [container],
        "restartPolicy": "Never",
        "tolerations": [{"key": resource, "operator": "Exists"}],
        **({} if preempts else {"priorityClassName": NEVER_PREEMPTS["metadata"]["name"]}),
    }
    meta = {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations}
    return _manifest("v1", "Pod", merge_patch({}, meta), spec=merge_patch(defaults, spec))


def pool(name: str = "pool", *, namespace: str = names.DEFAULT_NAMESPACE, **spec: Any) -> Json:
    """Lends every NVIDIA GPU, with no cooldown. Keywords are merged into its spec."""
    defaults = {
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "preemption": {"cooldown": "0s"},
        "workloads": {"inference": True},
    }
    meta = {"name": name, "namespace": namespace}
    return _manifest(names.POOL_API, "GPUPool", meta, spec=merge_patch(defaults, spec))


def workload(name: str = "chat", replicas: int = 1, *, behaviour: str = "", **spec: Any) -> Json:
    """Serves the model `sandbox/NAME`. Keywords are merged into its spec."""
    defaults: Json = {"model": f"sandbox/{name}", "replicas": replicas}
    if behaviour:
        defaults["env"] = [{"name": BEHAVIOUR, "value": behaviour}]
    meta = {"name": name, "namespace": names.DEFAULT_NAMESPACE}
    spec = merge_patch(defaults, spec)
    return _manifest(names.WORKLOAD_API, "InferenceWorkload", meta, spec=spec)
