"""Decides whether a workload can run on a kind of node, and on how many of its cards."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum

import attrs

from gpupoold.api.records import Node, RuntimeClass
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.workload import Allocation, Bounds, Resources, WorkloadSpec
from gpupoold.api.start import Device, Size, Workload
from gpupoold.borrower.record import borrower_shape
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

_MOST_MEMORY_FRACTION = 0.95  # the driver and the CUDA context need the rest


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
            return Size(
                gpus=allocation.gpus,
                shape=borrower_shape(workload, pool, allocation.gpus, self._runtime_classes),
                rank=(allocation.gpus, *_card_rank(spec, device)),
                device=device,
                allocation=allocation if spec.allocations else None,
                memory_fraction=_memory_fraction(spec, device),
            )
        return min(misses, key=lambda each: each.distance)


def _misses(
    spec: WorkloadSpec, pool: PoolSpec, allocation: Allocation, device: Device, count: int
) -> Iterator[Miss]:
    yield from _kind_misses(spec, device)
    yield from _capability_misses(allocation, device)
    yield from _compute_misses(spec.resources or Resources(), device)
    yield from _vram_misses(spec.resources or Resources(), allocation, device)
    gpus = allocation.gpus
    if device.sliced and gpus > 1:
        yield Miss(Why.ONE_SLICE_ONLY(gpus), _Distance.COUNT + 1)
    if count < gpus:
        yield Miss(Why.TOO_FEW_CARDS(gpus, count), _Distance.COUNT + 1 - count / gpus)
    for cause in image_objections(spec, pool, device):
        only_driver = cause.why is Why.DRIVER_TOO_OLD_FOR_IMAGE
        yield Miss(cause, _Distance.DRIVER if only_driver else _Distance.IMAGE)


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


def _vram_misses(resources: Resources, allocation: Allocation, device: Device) -> Iterator[Miss]:
    floor, ceiling = max(allocation.min_vram or 0, _request(resources.vram)), allocation.max_vram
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
    limit = spec.resources.vram.limit if spec.resources and spec.resources.vram else None
    if not limit or not device.vram:
        return None
    return min(max(1, 10_000 * limit // device.vram) / 10_000, _MOST_MEMORY_FRACTION)
