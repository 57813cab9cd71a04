"""Tells what a node's GPUs are, from whichever labels it has and a table of cards."""

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated

import attrs

from gpupoold.api import names
from gpupoold.api.records import Labels, Node
from gpupoold.api.schema.fields import Bytes, Field
from gpupoold.api.start import Device
from gpupoold.policy.instance_types import INSTANCE_TYPE, cards_of

MIB = 1 << 20
_GIB = 1 << 30

_PRODUCTS = {"nvidia": "nvidia.com/gpu.product", "amd": "amd.com/gpu.product-name"}
_CAPABILITY = ("nvidia.com/gpu.compute.major", "nvidia.com/gpu.compute.minor")
_DRIVER = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")
_AMD_VRAM = "amd.com/gpu.vram"
_AMD_PARTITION = "amd.com/compute-memory-partition"
_CLOUD_VRAM = ("karpenter.k8s.aws/instance-gpu-memory", "eks.amazonaws.com/instance-gpu-memory")
_GKE_SLICE = "cloud.google.com/gke-gpu-partition-size"
# A value of one of these names a card through its aliases. The most exact come first.
_CLOUD_LABELS = (
    "cloud.google.com/gke-accelerator",
    INSTANCE_TYPE,
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
)
CARD_LABELS = *_PRODUCTS.values(), *_CLOUD_LABELS  # each of whose values stands for one card
_VENDORS = frozenset({"nvidia", "amd", "intel"})
_BRANDS = frozenset({"nvidia", "tesla", "amd", "instinct"})
_VERSION = r"([0-9]{1,3})(?:\.([0-9]{1,3}))?"
_SLICE = re.compile(r"mig-(?:([0-9])c\.)?([0-9])g\.([0-9]{1,4})gb", re.IGNORECASE)
_VGPU = re.compile(r"[ _-](?:([1-7])[ _-])?([0-9]{1,3})[ABCQ]$", re.IGNORECASE)  # slices, GiB
_AMD_PARTS = {"dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
# ECC and the driver take up to an eighth of a card's memory. With less than this, it is a part.
_WHOLE = 0.7


@attrs.frozen
class Card:
    """A row of the table. Its memory and capability stand in where no driver reports them."""

    product: Annotated[str, Field(pattern=".*[A-Za-z0-9].*", expects="a name such as NVIDIA-L4")]
    tflops: Annotated[float, Field(minimum=1)]  # FP16, dense
    vram: Bytes | None = None
    compute_capability: Annotated[
        str | None, Field(pattern=_VERSION, expects='a compute capability such as "8.9"')
    ] = None
    aliases: tuple[str, ...] = ()  # globs for the values of a cloud's labels
    mig_slices: Annotated[int, Field(minimum=1)] = 7


# The columns are product, TFLOPS, MiB, compute capability, MIG slices and aliases, which may go on
# in an indented line. A name that stands for cards of several sizes (a100) is the alias of the
# smallest, and of two rows with one alias the first counts. GeForce cards have their rate with FP32
# accumulation, a P4 its FP32 rate, and an MI250 that of one of its two dies, since each is a GPU.
_TABLE = """\
Tesla-P4                 5   7680  6.1 7  nvidia-tesla-p4
Tesla-P100              18  16280  6.0 7  nvidia-tesla-p100
Tesla-T4                65  15360  7.5 7  nvidia-tesla-t4 t4 g4dn.* standard_nc*_t4_v3
Tesla-V100             125  16160  7.0 7  nvidia-tesla-v100 v100 p3.*
NVIDIA-A10             125  23028  8.6 7  standard_nv*_a10_v5
NVIDIA-A10G             70  23028  8.6 7  a10g g5.*
NVIDIA-A30             165  24576    - 4
NVIDIA-A40             150  46068    - 7
NVIDIA-L4              121  23034  8.9 7  nvidia-l4 l4 g6.* gr6.* g6f.* gr6f.*
NVIDIA-L20             119  46068    - 7
NVIDIA-L40             181  46068    - 7
NVIDIA-L40S            365  46068  8.9 7  l40s g6e.*
NVIDIA-A100            312      -    - 7
NVIDIA-A100-SXM4-40GB  312  40960  8.0 7  nvidia-tesla-a100 a100 p4d.* standard_nd96asr_v4
NVIDIA-A100-SXM4-80GB  312  81920  8.0 7  nvidia-a100-80gb p4de.* standard_nd96amsr_a100_v4
NVIDIA-A100-80GB-PCIe  312  81920  8.0 7  standard_nc*ads_a100_v4
NVIDIA-A800            312      -    - 7
NVIDIA-H20             148      -    - 7
NVIDIA-H100            989      -    - 7
NVIDIA-H100-80GB-HBM3  989  81559  9.0 7  nvidia-h100-*80gb h100 p5.* standard_nd*_h100_v5
NVIDIA-H100-PCIe       756  81559    - 7
NVIDIA-H100-NVL        835  95830  9.0 7  standard_nc*s_h100_v5
NVIDIA-H800            989      -    - 7
NVIDIA-H800-PCIe       756      -    - 7
NVIDIA-H800-NVL        835      -    - 7
NVIDIA-H200            989 143771  9.0 7  nvidia-h200-141gb h200 p5e.* p5en.* standard_nd*_h200_v5
NVIDIA-H200-NVL        835 143771    - 7
NVIDIA-GH200           989      -    - 7
NVIDIA-B200           2250 183359 10.0 7  nvidia-b200 b200 p6-b200.*
NVIDIA-B300           2250 275040 10.3 7  b300 p6-b300.*
NVIDIA-GB200          2500 189471 10.0 7  nvidia-gb200 b200 p6e-gb200.* standard_nd*_gb200_v6
NVIDIA-GB300          2500 284208 10.3 7  nvidia-gb300
NVIDIA-RTX-A4000        76  16376    - 7
NVIDIA-RTX-A5000       111  24564    - 7
NVIDIA-RTX-A6000       154  49140    - 7
NVIDIA-RTX-6000-Ada    364  49140    - 7
NVIDIA-RTX-PRO-6000    503  97887    - 4
NVIDIA-RTX-PRO-6000-Blackwell-Max-Q           438  97887    - 4
NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition  500  97887 12.0 4
    nvidia-rtx-pro-6000 rtx-pro-server-6000 g7e.*
NVIDIA-RTX-3090         71  24576    - 7
NVIDIA-RTX-4090        165  24564    - 7
NVIDIA-RTX-4090-D      147  24564    - 7
NVIDIA-RTX-5090        209  32607    - 7
AMD-Instinct-MI210     181  65536    - 7
AMD-Instinct-MI250     181  65536    - 7
AMD-Instinct-MI250X    191  65536    - 7
AMD-Instinct-MI300A    980      -    - 7
AMD-Instinct-MI300X   1307 196592    - 7  standard_nd*_mi300x_v5
AMD-Instinct-MI325X   1307 262144    - 7
AMD-Instinct-MI350X   2300 294912    - 7
AMD-Instinct-MI355X   2500 294912    - 7
"""


def _card(row: str) -> Card:
    product, tflops, mebibytes, capability, slices, *aliases = row.split()
    vram = None if mebibytes == "-" else int(mebibytes) * MIB
    known = None if capability == "-" else capability
    return Card(product, int(tflops), vram, known, tuple(aliases), int(slices))


CARDS = tuple(map(_card, _TABLE.replace("\n ", " ").splitlines()))


def hardware(node: Node, resource: str) -> Hashable:
    """A key of all that sizing reads from a node, so that equal nodes are sized once."""
    if card := node.cards.get(resource):
        return resource, node.allocatable.get(resource, 0), card
    count = node.allocatable.get(resource, 0)
    return resource, count, driver_of(node), *map(node.labels.get, hardware_labels(resource))


def hardware_labels(resource: str) -> tuple[str, ...]:
    own = f"{resource}.product", f"{resource}.memory"
    parts = _GKE_SLICE, _AMD_PARTITION, *_CLOUD_VRAM
    return *own, *_PRODUCTS.values(), *_CAPABILITY, *_DRIVER, _AMD_VRAM, *parts, *_CLOUD_LABELS


def device_of(node: Node, resource: str, cards: Sequence[Card]) -> Device:
    if not (said := node.cards.get(resource)):
        return attrs.evolve(identify(node.labels, resource, cards), driver=driver_of(node))
    # A DRA driver tells what the vendors' labellers would, and the node's own labels may be absent.
    resource, mebibytes = f"{said.vendor}.com/gpu", str(said.memory // MIB)
    labels = {f"{resource}.product": said.product, f"{resource}.memory": mebibytes}
    labels |= {_AMD_VRAM: mebibytes, _AMD_PARTITION: said.partition}
    labels |= zip(_CAPABILITY, map(str, said.capability or ()), strict=False)
    device = identify(labels, resource, cards)
    return attrs.evolve(device, driver=said.driver, selector=said.selector)


def driver_of(node: Node) -> int | None:
    """The major version of NVIDIA's driver, from GPU Feature Discovery or GKE's device plugin."""
    said = *map(node.labels.get, _DRIVER), node.annotations.get(names.GKE_DRIVER)
    return next((int(each) for each in said if each and re.fullmatch("[0-9]{3,4}", each)), None)


def product_of(labels: Labels) -> str:
    """A node's card as GPU Feature Discovery would name it, or "" if no label tells."""
    for key in _PRODUCTS.values():
        if key in labels:
            return labels[key]
    card = _cloud_card(labels, CARDS)
    return card.product if card else ""


@lru_cache(maxsize=1024)
def words_of(name: str) -> tuple[str, ...]:
    """The words of a card's name, however it is spelled."""
    name = re.sub(r"rtx(?=[0-9]|a[0-9]|pro)", "rtx ", name.lower())
    words = re.findall(r"[a-z0-9.]+", name)
    # These cards leave the X out of the name that they report.
    return tuple(f"{word}x" if word in ("mi325", "mi350", "mi355") else word for word in words)


def is_model(product: str, model: str) -> bool:
    """Compares whole words, so `B200` is not `NVIDIA-GB200`, nor `L4` an `NVIDIA-L40S`."""
    wanted = _words(model)
    return bool(wanted) and wanted <= _words(product)


def is_vgpu(product: str) -> bool:
    return bool(_VGPU.search(product))


def most_partitions(labels: Labels, resource: str) -> int:
    """Into how many units of the resource the hardware may have split each card."""
    return 7 if _slice(labels, resource) else _amd_parts(labels, resource)


def parse_capability(text: str) -> tuple[int, int] | None:
    match = re.fullmatch(_VERSION, text)
    return (int(match[1]), int(match[2] or 0)) if match else None


def identify(labels: Labels, resource: str, cards: Sequence[Card]) -> Device:
    vendor = names.vendor_of(resource)
    product = labels.get(f"{resource}.product") or labels.get(_PRODUCTS.get(vendor, ""), "")
    capability = parse_capability(".".join(labels.get(key, "") for key in _CAPABILITY))
    if vendor in ("amd", "intel"):  # NVIDIA's labels are then of another card on the node
        capability = None
    card = named_card(product, cards) if product else _cloud_card(labels, cards, vendor)
    whole, assumed = card.vram if card else None, None
    if card and not product:
        product, assumed = card.product, whole
        capability = capability or parse_capability(card.compute_capability or "")
    vram = _vram(labels.get(_AMD_VRAM if vendor == "amd" else f"{resource}.memory", ""))
    slices = card.mig_slices if card else 7

    if mig := _slice(labels, resource):
        share, vram = int(mig[1] or mig[2]) / slices, _up_to(vram, int(mig[3]) * _GIB)
    elif (parts := _amd_parts(labels, resource)) > 1:
        share, vram = 1 / parts, _up_to(vram, whole and whole // parts)
    elif vgpu := _VGPU.search(product):
        size = max(1, int(vgpu[2])) * _GIB
        share, vram = _share(size, whole) if whole else 0, _up_to(vram, size)
        share = min(share, int(vgpu[1] or slices) / slices)
    else:
        share, vram = _unpartitioned(labels, vram or assumed, whole)

    # The settings may have a row for a vGPU profile itself.
    tflops = card.tflops * (1 if is_vgpu(card.product) else share) if card else None
    return Device(vendor, product, vram, capability, tflops or None, share, bool(mig))


def named_card(product: str, cards: Iterable[Card]) -> Card | None:
    """Picks the most exact row that the name fits. Settings come first, so they win a tie."""
    fitting = (card for card in cards if is_model(product, card.product))
    return max(fitting, key=lambda card: len(_words(card.product)), default=None)


def _unpartitioned(labels: Labels, vram: int | None, whole: int | None) -> tuple[float, int | None]:
    """The share and memory of what is named as a whole card, but may be a cloud's part of one."""
    share = min(1.0, cards_of(labels.get(INSTANCE_TYPE, "")) or 1)
    # AWS gives the memory of all cards together for some types, so this can only lower it.
    stated = [_vram(labels.get(key, "")) for key in _CLOUD_VRAM]
    by_type = int(whole * share) if whole and share < 1 else None
    bound = min(filter(None, stated), default=by_type)
    if vram and bound and bound < vram * _WHOLE:
        vram = bound
    if whole and (known := vram or bound):
        share = min(share, _share(known, whole))
    return share, vram


def _share(vram: int, whole: int) -> float:
    """A card is divided into equal parts, whose memory the labels round by up to 2%."""
    return 1.0 if vram >= whole * _WHOLE else 1 / math.ceil(0.98 * whole / vram)


def _up_to(vram: int | None, size: int | None) -> int | None:
    """A label that gives a part more memory than it can have describes the card before it."""
    return None if vram and size and vram * _WHOLE > size else vram


def _slice(labels: Labels, resource: str) -> re.Match[str] | None:
    product = labels.get(f"{resource}.product", "")
    return _SLICE.search(f"{resource} {product} mig-{labels.get(_GKE_SLICE, '')}")


def _amd_parts(labels: Labels, resource: str) -> int:
    domain, _, name = resource.partition("/")
    mode = labels.get(_AMD_PARTITION, "") if name == "gpu" else name  # such as cpx_nps4
    return _AMD_PARTS.get(mode[:3].lower(), 1) if domain == "amd.com" else 1


def _vram(text: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,9})(G?)", text)
    return (int(match[1]) * (_GIB if match[2] else MIB) or None) if match else None


def _cloud_card(labels: Labels, cards: Sequence[Card], vendor: str = "") -> Card | None:
    """None if the labels name different models, or a card of another vendor's."""
    values = filter(None, (labels.get(key, "").lower() for key in _CLOUD_LABELS))
    named = {value: card for value in values if (card := _aliased(value, cards))}
    if not (first := next(iter(named.values()), None)):
        return None
    agree = (
        _words(card.product) & _words(first.product) or _aliased(value, [first])
        for value, card in named.items()
    )
    if first in CARDS and not all(agree):  # a row from the settings may have any name
        return None
    makers = _VENDORS.intersection(words_of(first.product.replace("Tesla", "NVIDIA")))
    return None if vendor in _VENDORS and makers - {vendor} else first


def _aliased(value: str, cards: Iterable[Card]) -> Card | None:
    fitting = (
        card for card in cards for alias in card.aliases if fnmatchcase(value, alias.lower())
    )
    return next(fitting, None)


def _words(name: str) -> set[str]:
    return set(words_of(name)) - _BRANDS
