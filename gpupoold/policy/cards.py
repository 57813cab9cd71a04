"""Tells what a node's GPUs are, from whichever labels it has and a table of cards."""

import re
from collections.abc import Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated

import attrs

from gpupoold.api.records import Labels, Node
from gpupoold.api.schema.fields import Bytes, Field
from gpupoold.api.start import Device

MIB = 1 << 20

_PRODUCTS = {"nvidia": "nvidia.com/gpu.product", "amd": "amd.com/gpu.product-name"}
_CAPABILITY = ("nvidia.com/gpu.compute.major", "nvidia.com/gpu.compute.minor")
_AMD_VRAM = "amd.com/gpu.vram"
_GKE_SLICE = "cloud.google.com/gke-gpu-partition-size"
# A value of one of these names a card through its aliases. The most exact come first.
_CLOUD_LABELS = (
    "cloud.google.com/gke-accelerator",
    "node.kubernetes.io/instance-type",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
)
_BRANDS = frozenset({"nvidia", "tesla", "amd", "instinct"})
_VERSION = r"([0-9]{1,3})(?:\.([0-9]{1,3}))?"
_SLICE = re.compile(r"mig-(?:([0-9])c\.)?([0-9])g\.[0-9]+gb", re.IGNORECASE)


@attrs.frozen
class Card:
    """A row of the table. Its memory and capability stand in only where no driver reports them."""

    product: Annotated[str, Field(pattern=".*[A-Za-z0-9].*", expects="a name such as NVIDIA-L4")]
    tflops: Annotated[float, Field(minimum=1)]  # FP16, dense
    vram: Bytes | None = None
    compute_capability: Annotated[
        str | None, Field(pattern=_VERSION, expects='a compute capability such as "8.9"')
    ] = None
    aliases: tuple[str, ...] = ()  # globs for the values of a cloud's labels
    mig_slices: Annotated[int, Field(minimum=1)] = 7


# The columns are product, TFLOPS, MiB, compute capability, MIG slices and aliases.
# A name that stands for cards of several sizes (a100) is the alias of the smallest.
_TABLE = """\
Tesla-T4                65  15360  7.5 7  nvidia-tesla-t4 t4 g4dn.* standard_nc*_t4_v3
Tesla-V100             125  16160  7.0 7  nvidia-tesla-v100 v100 p3.*
NVIDIA-A10             125  23028  8.6 7
NVIDIA-A10G             70  23028  8.6 7  a10g g5.*
NVIDIA-A30             165      -    - 4
NVIDIA-A40             150      -    - 7
NVIDIA-L4              121  23034  8.9 7  nvidia-l4 l4 g6.* gr6.*
NVIDIA-L40             181      -    - 7
NVIDIA-L40S            365  46068  8.9 7  l40s g6e.*
NVIDIA-A100            312      -    - 7
NVIDIA-A100-SXM4-40GB  312  40960  8.0 7  nvidia-tesla-a100 a100 p4d.* standard_nd96asr_v4
NVIDIA-A100-SXM4-80GB  312  81920  8.0 7  nvidia-a100-80gb p4de.* standard_nd96amsr_a100_v4
NVIDIA-A100-80GB-PCIe  312  81920  8.0 7  standard_nc*ads_a100_v4
NVIDIA-H100            989      -    - 7
NVIDIA-H100-80GB-HBM3  989  81559  9.0 7  nvidia-h100-*80gb h100 p5.* standard_nd*_h100_v5
NVIDIA-H100-PCIe       756      -    - 7
NVIDIA-H100-NVL        835  95830  9.0 7  standard_nc*ads_h100_v5
NVIDIA-H200            989 143771  9.0 7  nvidia-h200-141gb h200 p5e.* p5en.* standard_nd*_h200_v5
NVIDIA-H200-NVL        835      -    - 7
NVIDIA-B200           2250 183359 10.0 7  nvidia-b200 b200 p6-b200.*
NVIDIA-GB200          2500      -    - 7
AMD-Instinct-MI210     181      -    - 7
AMD-Instinct-MI300X   1307 196592    - 7  standard_nd*_mi300x_v5
AMD-Instinct-MI325X   1307      -    - 7
"""


def _card(row: str) -> Card:
    product, tflops, mebibytes, capability, slices, *aliases = row.split()
    vram = None if mebibytes == "-" else int(mebibytes) * MIB
    known = None if capability == "-" else capability
    return Card(product, int(tflops), vram, known, tuple(aliases), int(slices))


CARDS = tuple(map(_card, _TABLE.splitlines()))


def hardware(node: Node, resource: str) -> Hashable:
    """A key of all that sizing reads from a node, so that equal nodes are sized once."""
    own = f"{resource}.product", f"{resource}.memory"
    labels = *own, *_PRODUCTS.values(), *_CAPABILITY, _AMD_VRAM, _GKE_SLICE, *_CLOUD_LABELS
    return resource, node.allocatable.get(resource, 0), *map(node.labels.get, labels)


def product_of(labels: Labels) -> str:
    """A node's card as GPU Feature Discovery would name it, or "" if no label tells."""
    for key in _PRODUCTS.values():
        if key in labels:
            return labels[key]
    card = _cloud_card(labels, CARDS)
    return card.product if card else ""


def is_model(product: str, model: str) -> bool:
    """Compares whole words, so `B200` is not `NVIDIA-GB200`, nor `L4` an `NVIDIA-L40S`."""
    wanted = _words(model)
    return bool(wanted) and wanted <= _words(product)


def parse_capability(text: str) -> tuple[int, int] | None:
    match = re.fullmatch(_VERSION, text)
    return (int(match[1]), int(match[2] or 0)) if match else None


def identify(labels: Labels, resource: str, cards: Sequence[Card]) -> Device:
    vendor = resource.partition("/")[0].split(".")[-2:][0]
    product = labels.get(f"{resource}.product") or labels.get(_PRODUCTS.get(vendor, ""), "")
    vram = _reported_vram(labels, resource)
    capability = parse_capability(".".join(labels.get(key, "") for key in _CAPABILITY))
    partition = _SLICE.search(f"{resource} {product} mig-{labels.get(_GKE_SLICE, '')}")
    if product:
        card = _named_card(product, cards)
    elif card := _cloud_card(labels, cards):
        product = card.product
        capability = capability or parse_capability(card.compute_capability or "")
        vram = vram or (None if partition else card.vram)
    share = 1.0
    if partition:
        share = int(partition[1] or partition[2]) / (card.mig_slices if card else 7)
    tflops = card.tflops * share if card else None
    return Device(vendor, product, vram, capability, tflops, share, bool(partition))


def _reported_vram(labels: Labels, resource: str) -> int | None:
    text = labels.get(_AMD_VRAM if resource.startswith("amd.com/") else f"{resource}.memory", "")
    match = re.fullmatch(r"([0-9]{1,9})(G?)", text)
    return (int(match[1]) * (1024 * MIB if match[2] else MIB) or None) if match else None


def _named_card(product: str, cards: Iterable[Card]) -> Card | None:
    """Picks the most exact row that the name fits. Settings come first, so they win a tie."""
    fitting = (card for card in cards if is_model(product, card.product))
    return max(fitting, key=lambda card: len(_words(card.product)), default=None)


def _cloud_card(labels: Labels, cards: Sequence[Card]) -> Card | None:
    for key in _CLOUD_LABELS:
        if value := labels.get(key, "").lower():
            for card in cards:
                if any(fnmatchcase(value, alias.lower()) for alias in card.aliases):
                    return card
    return None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9.]+", name.lower())) - _BRANDS
