"""Which nodes a pool selects."""

from gpupoold.api.records import Labels, Node
from gpupoold.policy.cards import product_of, words_of

PRODUCT = "nvidia.com/gpu.product"


def selects(selector: Labels, node: Node) -> bool:
    return all(
        _is_product(node, wanted) if key == PRODUCT else node.labels.get(key) == wanted
        for key, wanted in selector.items()
    )


def _is_product(node: Node, name: str) -> bool:
    """Whole words, in order: B200 names NVIDIA-B200, but not NVIDIA-GB200."""
    product = product_of(node.labels)  # a cloud's own labels stand in for a missing one
    wanted, words = " ".join(words_of(name)), " ".join(words_of(product))
    return bool(wanted) and f" {wanted} " in f" {words} "
