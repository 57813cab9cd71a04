"""Builds manifests for a cluster whose GPUs are handed out through DRA, as by NVIDIA's driver."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from gpupoold.api import Json, names
from gpupoold.sandbox.objects import CARDS, H100

DRIVER = CLASS = "gpu.nvidia.com"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
_MOST_GPUS = 8  # for which there is a template
_IN_A_SLICE = 128


def _manifest(kind: str, name: str, spec: Json, **metadata: str) -> Json:
    meta = {"name": name, **metadata}
    return {"apiVersion": names.DRA_API, "kind": kind, "metadata": meta, "spec": spec}


def selectors(*expressions: str) -> list[Json]:
    return [{"cel": {"expression": each}} for each in expressions]


def device_class(name: str = CLASS, kind: str = "gpu", **spec: Any) -> Json:
    test = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == '{kind}'"
    return _manifest("DeviceClass", name, {"selectors": selectors(test), **spec})


def gpu(node: str, index: int, product: str = H100, **fields: Any) -> Json:
    """Each two cards share a PCIe root."""
    mebibytes, capability = CARDS[product]
    attributes = {
        "type": {"string": "gpu"},
        "uuid": {"string": f"GPU-{node}-{index}"},
        "productName": {"string": product.replace("-", " ")},
        "cudaComputeCapability": {"version": f"{capability}.0"},
        "driverVersion": {"version": "580.82.7"},
        PCIE_ROOT: {"string": f"pci0000:{index // 2:02}"},
    }
    capacity = {"memory": {"value": f"{mebibytes}Mi"}}
    return {"name": f"gpu-{index}", "attributes": attributes, "capacity": capacity, **fields}


def resource_slice(node: str, devices: Iterable[Json], driver: str = DRIVER, **spec: Any) -> Json:
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": [*devices], **spec}
    return _manifest("ResourceSlice", f"{node}-{driver}", spec)


def request(count: int = 1, *expressions: str, name: str = "gpus", **fields: Any) -> Json:
    exactly = {"deviceClassName": CLASS, "selectors": selectors(*expressions), **fields}
    return {"name": name, "exactly": {"count": count, **exactly} if count else exactly}


def claim(name: str, *requests: Json, constraints: Iterable[Json] = ()) -> Json:
    spec = {"devices": {"requests": [*requests], "constraints": [*constraints]}}
    return _manifest("ResourceClaim", name, spec, namespace="default")


def template(name: str, *requests: Json, constraints: Iterable[Json] = ()) -> Json:
    spec = claim(name, *requests, constraints=constraints)["spec"]
    return _manifest("ResourceClaimTemplate", name, {"spec": spec}, namespace="default")


def installation() -> list[Json]:
    """The class, and the templates that `with_claims` refers to."""
    counts = range(1, _MOST_GPUS + 1)
    return [device_class(), *(template(f"gpus-{count}", request(count)) for count in counts)]


def with_claims(*manifests: Json) -> Iterator[Json]:
    """The same nodes, pools and pods, with devices and claims in place of nvidia.com/gpu."""
    for each in map(deepcopy, manifests):
        if each["kind"] == "Node":
            yield from _node(each)
            continue
        if each["kind"] == "GPUPool":
            each["spec"]["deviceClassName"] = CLASS
        for spec in _pod_specs(each):
            _claim_for(spec)
        yield each


def _node(node: Json) -> Iterator[Json]:
    name, labels = node["metadata"]["name"], node["metadata"]["labels"]
    count = int(node["status"]["capacity"].pop(names.NVIDIA_GPU, 0))
    node["status"]["allocatable"].pop(names.NVIDIA_GPU, None)
    product = labels.get("nvidia.com/gpu.product", H100)
    node["metadata"]["labels"] = {k: v for k, v in labels.items() if "nvidia.com/" not in k}
    yield node
    if 0 < count <= _IN_A_SLICE:
        yield resource_slice(name, (gpu(name, index, product) for index in range(count)))


def _pod_specs(part: object) -> Iterator[Json]:
    if isinstance(part, dict) and isinstance(part.get("containers"), list):
        yield part
    elif isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            yield from _pod_specs(each)


def _claim_for(spec: Json) -> None:
    resources = spec["containers"][0]["resources"]
    resources.get("requests", {}).pop(names.NVIDIA_GPU, None)
    if count := resources.get("limits", {}).pop(names.NVIDIA_GPU, None):
        resources["claims"] = [{"name": "gpus"}]
        spec["resourceClaims"] = [{"name": "gpus", "resourceClaimTemplateName": f"gpus-{count}"}]
