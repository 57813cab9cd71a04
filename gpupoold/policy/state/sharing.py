"""The signs that a free unit of a pool's resource is not a free GPU."""

import re
from collections.abc import Iterator
from functools import lru_cache

from gpupoold.api.names import vendor_of
from gpupoold.api.records import Labels, Node, Resources
from gpupoold.policy.cards import CARDS, most_partitions, named_card
from gpupoold.policy.instance_types import INSTANCE_TYPE, cards_of
from gpupoold.policy.reasons import Cause, Why

# By the domain of the annotation in which each registers a node's cards.
_REGISTRARS = {"hami.io": "HAMi", "4pd.io": "HAMi", "volcano.sh": "Volcano vGPU"}
# By how the names of their resources begin.
_LAYERS = {
    r"nvidia\.com/.*\.shared$": "time-slicing",
    r"nvidia\.com/gpu-[0-9]+gb$": "nos",
    r"(nvidia|amd)\.com/gpu(mem|cores)|hygon\.com/dcu(mem|cores)": "HAMi",
    r"volcano\.sh/vgpu-": "Volcano vGPU",
    r"volcano\.sh/gpu-": "Volcano GPU sharing",
    r"aliyun\.com/gpu-(mem|core)": "Alibaba cGPU",
    r"tke\.cloud\.tencent\.com/qgpu-": "Tencent qGPU",
    r"tencent\.com/vcuda-": "Tencent GPU Manager",
    r"elasticgpu\.(io|com)/": "Elastic GPU",
    r"(koordinator\.sh|kubernetes\.io)/gpu": "Koordinator",
    r"baidu\.com/.*cgpu": "Baidu cGPU",
    r"vke\.volcengine\.com/mgpu-": "Volcengine mGPU",
    r"gpu\.intel\.com/millicores": "Intel GPU Aware Scheduling",
    r"cambricon\.com/.*(smlu|vmlu)": "Cambricon sMLU",
    r"enflame\.com/(shared-|drs-|v)gcu": "Enflame vGCU",
    r"iluvatar\.ai/.*v(gpu|core|mem|cuda)": "Iluvatar vGPU",
    r"kunlunxin\.com/vxpu": "Kunlunxin vXPU",
    r"(metax-tech|mthreads)\.com/sgpu": "sGPU",
}
_CARD_COUNTS = (
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "karpenter.azure.com/sku-gpu-count",
    "cloud.google.com/gke-accelerator-count",
    "aliyun.accelerator/nvidia_count",
)
_VENDORS = {"nvidia.com", "amd.com", "gpu.intel.com"}
# Their device plugins offer each card or partition under only one of these names.
_DISJOINT = re.compile(
    r"nvidia\.com/(gpu|mig-.*(?<!\.shared))|amd\.com/(gpu|.px_nps[0-9])|gpu\.intel\.com/(i915|xe)"
)
_GPU_WORDS = re.compile(r"gpu|cuda|vram|^nvidia\.com/(mig-|grid)", re.IGNORECASE)
# A network is often named after the GPUs that it serves.
_OTHER_WORDS = re.compile(
    r"rdma|roce(?!ss)|gpudirect|network|(\b|_)v?nic|monitoring", re.IGNORECASE
)


def sharing_of(node: Node, resource: str) -> Cause | None:
    layers = (_layer(name, resource) for name in node.allocatable)
    if layer := _announced(node) or next(filter(None, layers), ""):
        return Why.GPUS_SHARED(layer)
    # Fewer than the labels count is a failed card, or a device plugin that restarts.
    offered = node.allocatable.get(resource, 0)
    for key, most in _counts(node.labels, resource):
        if offered > most:
            return Why.MORE_THAN_CARDS(offered, resource, f"{key}={node.labels[key]}")
    return None


def may_be_card(driver: str, resource: str) -> bool:
    """Whether a DRA driver's devices may be the cards that `resource` counts."""
    if _OTHER_WORDS.search(driver) or driver.startswith("compute-domain."):
        return False
    vendors = {vendor_of(driver), vendor_of(resource)}
    are_rivals = vendors <= set(map(vendor_of, _VENDORS))
    return len(vendors) == 1 or (bool(_GPU_WORDS.search(driver)) and not are_rivals)


def uncounted(requests: Resources, resource: str) -> str:
    """A resource through which a pod may hold cards that `resource` shows as free."""
    return _uncounted(tuple(requests), resource)


# By pod and not by name: one node's pods can make up more names than any cache holds.
@lru_cache(maxsize=1024)
def _uncounted(requests: tuple[str, ...], resource: str) -> str:
    for name in requests:
        if "/" not in name or name == resource:
            continue
        # Beside a plain request, a name that only sounds like a GPU is for something else.
        if _layer(name, resource) or (resource not in requests and _may_overlap(name, resource)):
            return name
    return ""


def _announced(node: Node) -> str:
    """Unlike a layer's resources, its labels and annotations stay while its plugin restarts."""
    labels = node.labels
    for key in ("nvidia.com/gpu.sharing-strategy", "cloud.google.com/gke-gpu-sharing-strategy"):
        if (strategy := labels.get(key, "none")) not in ("", "none"):
            return "MPS" if strategy == "mps" else "time-slicing"
    for key in node.annotations:
        if registrar := _REGISTRARS.get(key.partition("/")[0]):
            return registrar
    if labels.get("ack.node.gpu.schedule") in ("cgpu", "core_mem", "share", "mps"):
        return "Alibaba cGPU"
    if labels.get("nos.nebuly.com/gpu-partitioning"):
        return "nos"
    # Each MIG profile has labels and resources of its own, named like those of whole cards.
    replicated = any(
        (key.endswith(".replicas") and value not in ("", "0", "1"))
        or (key.endswith(".product") and value.endswith("-SHARED"))
        for key, value in labels.items()
        if key.startswith("nvidia.com/")
    )
    return "time-slicing" if replicated else ""


@lru_cache(maxsize=1024)
def _layer(name: str, resource: str) -> str:
    if _are_other_cards(name, resource):
        return ""
    return next((layer for names, layer in _LAYERS.items() if re.match(names, name.lower())), "")


def _may_overlap(name: str, resource: str) -> bool:
    if _OTHER_WORDS.search(name) or _are_other_cards(name, resource):
        return False
    domain, _, kind = name.partition("/")
    # KubeVirt, and a device plugin that renames, call a resource after the card's model.
    is_card = domain in _VENDORS and named_card(kind, CARDS)
    return bool(is_card or _GPU_WORDS.search(name) or name.startswith(resource))


def _are_other_cards(name: str, resource: str) -> bool:
    domains = {each.partition("/")[0] for each in (name, resource)}
    is_other_vendor = len(domains & _VENDORS) == 2
    return is_other_vendor or all(map(_DISJOINT.fullmatch, (name, resource)))


def _counts(labels: Labels, resource: str) -> Iterator[tuple[str, int]]:
    """Each label that bounds how many of the resource there can be, and its bound."""
    own = "gpu.intel.com/device.count" if resource.startswith("gpu.intel.") else f"{resource}.count"
    keys = [own]
    if resource in ("nvidia.com/gpu", "amd.com/gpu"):
        keys += _CARD_COUNTS
    if resource == "amd.com/gpu":
        keys.append(f"beta.amd.com/gpu.vram.{labels.get('amd.com/gpu.vram')}")
    counts = {key: int(text) for key in keys if (text := labels.get(key, "")).isdecimal()}
    if not counts and len(keys) > 1 and (cards := cards_of(labels.get(INSTANCE_TYPE, ""))):
        counts[INSTANCE_TYPE] = int(cards)
    # GPU Feature Discovery counts slices if it knows of them. All others count cards.
    counts_slices = "/mig-" in resource or "-MIG-" in labels.get(f"{resource}.product", "")
    for key, count in counts.items():
        each = 1 if key == own and counts_slices else most_partitions(labels, resource)
        yield key, max(1, count) * each  # a part of a card is counted as 0
