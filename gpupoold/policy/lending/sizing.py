"""Decides whether a workload can run on a kind of node, and on how many of its cards."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum

import attrs

from gpupoold.api.names import Isolation
from gpupoold.api.records import Node, RuntimeClass
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.workload import Allocation, Bounds, Resources, Tflops, WorkloadSpec
from gpupoold.api.start import Device, Size, Workload
from gpupoold.borrower.record import borrower_shape
from gpupoold.borrower.sharing import share_of, vram_needed
from gpupoold.engines.choice import engine_of
from gpupoold.policy.cards import (
    CARDS,
    MIB,
    Card,
    device_of,
    is_model,
    is_vgpu,
    parse_capability,
)
from gpupoold.policy.lending.images import image_objections
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.specs.templates import template_conflicts

MOST_MEMORY_FRACTION = 0.95  # the driver and the CUDA context need the rest
_OF_FREE_MEMORY = 0.85  # under MPS's limit, which is then what the engine finds free


@attrs.frozen
class Miss:
    """Why a workload cannot run on a kind of node."""

    cause: Cause
    distance: float  # status reports the nearest miss, as the easiest one to mend


class _Distance(IntEnum):
    """A node that fails only a later check is a nearer miss, and has a lower distance."""

    DRIVER = -4
    IMAGE = -2
    COUNT = 0
    VRAM = 2
    COMPUTE = 4
    CAPABILITY = 6
    UNKNOWN = 8
    KIND = 10


class Sizer:
    def __init__(
        self, cards: Iterable[Card] = (), runtime_classes: Mapping[str, RuntimeClass] = {}
    ) -> None:
        """`cards` extend the built-in table, and win over it."""
        self._cards = (*cards, *CARDS)
        self._runtime_classes = runtime_classes

    def size(self, workload: Workload, pool: GPUPool, node: Node) -> Size | Miss:
        spec, resource = workload.spec, pool.spec.resource
        device = device_of(node, resource, self._cards)
        count = node.allocatable.get(resource, 0)
        misses = []
        alternatives = spec.allocations or (Allocation(gpus=spec.gpus or 1),)
        for allocation in sorted(alternatives, key=lambda each: each.gpus):
            if miss := next(_misses(spec, pool.spec, allocation, device, count), None):
                misses.append(miss)
                continue
            if conflicts := template_conflicts(spec, pool.spec):
                return Miss(Why.TEMPLATE_CONFLICT(pool.name, conflicts[0]), -math.inf)
            share, compute_limit = share_of(spec, device) if spec.shares_card else (None, None)
            return Size(
                gpus=allocation.gpus,
                shape=borrower_shape(workload, pool, allocation.gpus, self._runtime_classes),
                rank=(allocation.gpus, *_card_rank(spec, device)),
                device=device,
                allocation=allocation if spec.allocations else None,
                memory_fraction=_memory_fraction(spec, device),
                share=share,
                compute_limit=compute_limit,
            )
        return min(misses, key=lambda each: each.distance)


def _misses(
    spec: WorkloadSpec, pool: PoolSpec, allocation: Allocation, device: Device, count: int
) -> Iterator[Miss]:
    yield from _isolation_misses(spec, pool, device)
    yield from _kind_misses(spec, device)
    yield from _capability_misses(allocation, device)
    yield from _compute_misses(spec.resources or Resources(), device)
    yield from _vram_misses(spec, allocation, device)
    gpus = allocation.gpus
    if device.sliced and gpus > 1:
        yield Miss(Why.ONE_SLICE_ONLY(gpus), _Distance.COUNT + 1)
    if count < gpus:
        yield Miss(Why.TOO_FEW_CARDS(gpus, count), _Distance.COUNT + 1 - count / gpus)
    for cause in image_objections(spec, pool, device):
        only_driver = cause.why is Why.DRIVER_TOO_OLD_FOR_IMAGE
        yield Miss(cause, _Distance.DRIVER if only_driver else _Distance.IMAGE)


def _isolation_misses(spec: WorkloadSpec, pool: PoolSpec, device: Device) -> Iterator[Miss]:
    if spec.isolation is Isolation.PARTITIONED and not device.sliced:
        yield Miss(Why.NEEDS_SLICE(), _Distance.KIND)
    if not (spec.isolation and spec.shares_card):
        return
    if not pool.device_class_name:
        yield Miss(Why.NEEDS_DRA(spec.isolation), _Distance.KIND + 1)
    if spec.isolation.uses_mps and device.vendor != "nvidia":
        yield Miss(Why.NEEDS_MPS(spec.isolation, device.vendor), _Distance.KIND)
    if device.sliced or device.share < 1:
        yield Miss(Why.NEEDS_WHOLE_CARD(spec.isolation), _Distance.KIND)
    if spec.isolation.uses_mps and isinstance(spec.compute, Tflops) and not device.tflops:
        yield Miss(Why.UNKNOWN_CARD(_request(spec.compute), device.product), _Distance.UNKNOWN)


def _kind_misses(spec: WorkloadSpec, device: Device) -> Iterator[Miss]:
    if spec.vendor and spec.vendor.lower() != device.vendor:
        yield Miss(Why.WRONG_VENDOR(spec.vendor, device.vendor), _Distance.KIND)
    if not spec.image and device.vendor not in engine_of(spec).images:
        yield Miss(Why.NO_IMAGE(device.vendor), _Distance.KIND)
    if spec.gpu_model and not device.product:
        yield _unlabelled(f"gpuModel {spec.gpu_model}", "product")
    if spec.gpu_model and not is_model(device.product, spec.gpu_model):
        yield Miss(Why.WRONG_GPU_MODEL(spec.gpu_model, device.product), _Distance.KIND - 1)
    # A model's name alone is a way to ask for its memory, which a part of it does not have.
    is_part = device.share < 1 and not device.sliced
    if spec.gpu_model and is_part and not (_states_size(spec) or is_vgpu(spec.gpu_model)):
        yield Miss(Why.PART_OF_CARD(spec.gpu_model), _Distance.KIND - 1)


def _capability_misses(allocation: Allocation, device: Device) -> Iterator[Miss]:
    wanted = allocation.min_compute_capability
    if not (floor := parse_capability(wanted or "")):
        return
    if device.capability is None:
        yield _unlabelled(f"compute capability {wanted}", "capability")
    elif device.capability < floor:
        major, minor = device.capability
        distance = _Distance.CAPABILITY + 1 / (1 + major + minor / 1000)
        yield Miss(Why.CARD_TOO_OLD(wanted, major, minor), distance)


def _compute_misses(resources: Resources, device: Device) -> Iterator[Miss]:
    if percent := _request(resources.compute_percent):
        if not device.share:
            yield _unlabelled(f"{percent:g}% of a card", "share of one")
        elif (share := 100 * device.share) < percent:
            yield Miss(Why.SLICE_TOO_SMALL(percent, share), _Distance.COMPUTE + 1 - share / percent)
    elif tflops := _request(resources.tflops):
        if not device.product:
            yield _unlabelled(f"{tflops:g} TFLOPS a card", "product")
        elif device.tflops is None:
            yield Miss(Why.UNKNOWN_CARD(tflops, device.product), _Distance.UNKNOWN)
        elif device.tflops < tflops:
            distance = _Distance.COMPUTE + 1 - device.tflops / tflops
            yield Miss(Why.CARD_TOO_SLOW(tflops, math.floor(device.tflops)), distance)


def _vram_misses(spec: WorkloadSpec, allocation: Allocation, device: Device) -> Iterator[Miss]:
    asked = _request((spec.resources or Resources()).vram)
    floor = max(allocation.min_vram or 0, asked, vram_needed(spec) if spec.isolation else 0)
    ceiling = allocation.max_vram
    least, most, vram = math.ceil(floor / MIB), (ceiling or 0) // MIB, device.vram
    if vram is None:
        if floor or ceiling:
            need = f"{least}Mi a card" if floor else f"at most {most}Mi a card"
            yield _unlabelled(need, "memory")
    elif vram < floor:
        yield Miss(Why.TOO_LITTLE_VRAM(least, vram // MIB), _Distance.VRAM + 1 - vram / floor)
    elif ceiling and vram > ceiling:
        yield Miss(Why.TOO_MUCH_VRAM(most, vram // MIB), _Distance.VRAM + 1 - ceiling / vram)


def _unlabelled(need: str, fact: str) -> Miss:
    return Miss(Why.UNLABELLED(need, fact), _Distance.UNKNOWN)


def _request(bounds: Bounds | None) -> float:
    if bounds and bounds.request is not None:
        return bounds.request
    return (bounds and bounds.limit) or 0


def _states_size(spec: WorkloadSpec) -> bool:
    return bool(spec.resources) or any(each.min_vram for each in spec.allocations or ())


def _card_rank(spec: WorkloadSpec, device: Device) -> tuple[float, float]:
    # Small cards are preferred only for a workload that says how much it needs.
    if not _states_size(spec):
        return 0, 0
    return device.vram or math.inf, device.tflops or math.inf


def _memory_fraction(spec: WorkloadSpec, device: Device) -> float | None:
    if not ((limit := spec.vram_limit) and device.vram):
        return None
    if spec.shares_card and engine_of(spec).sizes_by_free_memory:
        return _OF_FREE_MEMORY
    return min(max(1, 10_000 * limit // device.vram) / 10_000, MOST_MEMORY_FRACTION)
