"""Which nodes a pool selects."""

from collections.abc import Iterator

from gpupoold.api.names import vendor_of
from gpupoold.api.records import Node, Requirement
from gpupoold.api.resources.pool import PoolSpec
from gpupoold.policy.cards import product_of, words_of

PRODUCT = "nvidia.com/gpu.product"
PRODUCT_KEYS = PRODUCT, "amd.com/gpu.product-name"  # whose values match by words


def requirements(spec: PoolSpec) -> Iterator[Requirement]:
    yield from (Requirement(key, "In", (value,)) for key, value in spec.node_selector.items())
    yield from spec.node_expressions


def unmet(spec: PoolSpec, node: Node) -> Requirement | None:
    """The first thing that the pool asks of a node's labels and this node lacks."""
    return next((each for each in requirements(spec) if not meets(each, node)), None)


def meets(asked: Requirement, node: Node) -> bool:
    if asked.operator in ("Exists", "DoesNotExist"):
        found = label_of(node, asked.key) is not None
    elif asked.key in PRODUCT_KEYS:
        product = label_of(node, asked.key) or ""
        found = any(_is_product(product, name) for name in asked.values)
    else:
        found = node.labels.get(asked.key) in asked.values
    return found == (asked.operator in ("In", "Exists"))


def label_of(node: Node, key: str) -> str | None:
    """Other labels, or a DRA driver's word, stand in for a missing product."""
    found = (product_of(node.labels) or None) if key == PRODUCT else node.labels.get(key)
    if found is None and key in PRODUCT_KEYS:
        cards = (each for each in node.cards.values() if each.vendor == vendor_of(key))
        return next((each.product for each in cards), None)
    return found


def _is_product(product: str, name: str) -> bool:
    """Whole words, in order: B200 names NVIDIA-B200, but not NVIDIA-GB200."""
    wanted, words = " ".join(words_of(name)), " ".join(words_of(product))
    return bool(wanted) and f" {wanted} " in f" {words} "
