"""What is valid in workloads' sizes, isolation and QoS, and yet wastes cards or misleads."""

from collections.abc import Collection, Iterator, Mapping

from gpupoold.api.names import Isolation, QoS
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import Problem
from gpupoold.api.start import Workload
from gpupoold.policy.cards import CARD_LABELS
from gpupoold.policy.reasons import Why

_PERCENT = "spec.resources.computePercent"
_USE_TFLOPS = "a percentage is another amount on each; use tflops, or set gpuModel"


def advise_sizes(spec: WorkloadSpec) -> Iterator[Problem]:
    vram = spec.resources.vram if spec.resources else None
    if vram and vram.limit and vram.request is not None and vram.request < vram.limit:
        effect = (
            "so the limit decides how many replicas fit"
            if spec.isolation
            else "and on a card between the two it gets less than the limit"
        )
        why = f"is above its request, but an engine takes all its memory at its start, {effect}"
        yield Problem("spec.resources.vram.limit", f"{why}: make them equal")
    if spec.isolation is Isolation.SHARED and spec.compute and spec.compute.limit is not None:
        yield Problem("spec.isolation", "is shared, so the compute limit is not enforced; use soft")


def advise_pools(spec: WorkloadSpec, pools: Collection[GPUPool]) -> Iterator[Problem]:
    """`pools` are those that it could run in, as far as they are known."""
    if spec.shares_card and pools and not any(each.spec.device_class_name for each in pools):
        yield Problem("spec.isolation", f"can place no replica: {Why.NEEDS_DRA(spec.isolation)}")
    yield from _percent_over_pools(spec, pools)


def percent_over_cards(spec: WorkloadSpec, products: Collection[str]) -> Iterator[Problem]:
    """`products` are the cards on which it can run."""
    if len(products) > 1 and spec.resources and spec.resources.compute_percent:
        some = " and ".join(sorted(products)[:2])
        yield Problem(_PERCENT, f"applies to cards as different as {some}: {_USE_TFLOPS}")


def _percent_over_pools(spec: WorkloadSpec, pools: Collection[GPUPool]) -> Iterator[Problem]:
    """The same without a cluster, by what the pools select."""
    if spec.gpu_model or not (spec.resources and spec.resources.compute_percent):
        return
    products = {pool.name: _selected_card(pool) for pool in pools}
    if mixed := next((name for name, product in products.items() if not product), None):
        yield Problem(_PERCENT, f"applies to any card that pool {mixed} selects: {_USE_TFLOPS}")
    else:
        yield from percent_over_cards(spec, set(products.values()))


def _selected_card(pool: GPUPool) -> str:
    listed = (each for each in pool.spec.node_expressions if each.operator == "In")
    labels = {each.key: each.values[0] for each in listed if len(each.values) == 1}
    labels |= pool.spec.node_selector
    return next((labels[key] for key in CARD_LABELS if key in labels), "")


def advise_together(workloads: Collection[Workload]) -> Mapping[str, list[Problem]]:
    """By name, of all the workloads of one namespace."""
    found = {each.name: list[Problem]() for each in workloads}
    first = {(each.pool, each.spec.isolation): each for each in reversed(list(workloads))}
    sharing = [each for each in first.values() if each.spec.shares_card]
    for each in (each for each in workloads if each.spec.shares_card):
        rivals = (other for other in sharing if other.spec.isolation != each.spec.isolation)
        if other := next((r for r in rivals if len({r.pool, each.pool} - {None}) < 2), None):
            mixed = f"is {each.spec.isolation}, and {other.name} is {other.spec.isolation}"
            effect = "a card serves one mode at a time, so mixed modes leave cards half used"
            found[each.name].append(Problem("spec.isolation", f"{mixed} in one pool: {effect}"))
    if len(found) > 1 and all(each.qos is QoS.CRITICAL for each in workloads):
        for problems in found.values():
            why = "is critical in every workload, so none comes before another"
            problems.append(Problem("spec.qos", why))
    return found
