"""Decides whether a workload can run on a kind of node, and on how many of its cards."""

import math
from collections.abc import Iterable, Iterator
from enum import IntEnum

from gpupoold.api import names
from gpupoold.api.records import Node, Shape, Toleration
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import (
    Allocation,
    ComputePercent,
    Resources,
    Tflops,
    Vram,
    WorkloadSpec,
)
from gpupoold.api.start import Device, Miss, Size, Workload
from gpupoold.engines.vllm import IMAGES
from gpupoold.policy.cards import (
    CARDS,
    MIB,
    Card,
    identify,
    is_model,
    parse_capability,
)

# For each card. The smallest GPU machines of the clouds have this much left to give.
_CPU = 2000
_MEMORY = 12 << 30
_MOST_MEMORY_FRACTION = 0.95  # the driver and the CUDA context need the rest


class _Distance(IntEnum):
    """The later the test that a node fails, the nearer the miss."""

    COUNT = 0
    VRAM = 2
    COMPUTE = 4
    CAPABILITY = 6
    UNKNOWN = 8
    KIND = 10


class Sizer:
    def __init__(self, cards: Iterable[Card] = ()) -> None:
        """`cards` extend the built-in table, and win over it."""
        self._cards = (*cards, *CARDS)

    def size(self, workload: Workload, pool: GPUPool, node: Node) -> Size | Miss:
        spec, resource = workload.spec, pool.spec.resource_name
        device = identify(node.labels, resource, self._cards)
        count = node.allocatable.get(resource, 0)
        misses = []
        alternatives = spec.allocations or (Allocation(gpus=spec.gpus or 1),)
        for allocation in sorted(alternatives, key=lambda each: each.gpus):
            if miss := next(_misses(spec, allocation, device, count), None):
                misses.append(miss)
                continue
            return Size(
                gpus=allocation.gpus,
                shape=_shape(workload, pool, allocation.gpus),
                rank=(allocation.gpus, *_bulk(spec, device)),
                device=device,
                allocation=allocation if spec.allocations else None,
                memory_fraction=_memory_fraction(spec, device),
            )
        return min(misses, key=lambda each: each.distance)


def _misses(
    spec: WorkloadSpec, allocation: Allocation, device: Device, count: int
) -> Iterator[Miss]:
    yield from _kind_misses(spec, device)
    yield from _capability_misses(allocation, device)
    yield from _compute_misses(spec.resources or Resources(), device)
    yield from _vram_misses(spec.resources or Resources(), allocation, device)
    gpus = allocation.gpus
    if device.sliced and gpus > 1:
        yield Miss(f"needs {gpus} cards; an engine can use only one MIG slice", _Distance.COUNT + 1)
    if count < gpus:
        message = f"needs {gpus} cards on one node; the node with the most has {count}"
        yield Miss(message, _Distance.COUNT + 1 - count / gpus)


def _kind_misses(spec: WorkloadSpec, device: Device) -> Iterator[Miss]:
    if spec.vendor and spec.vendor.lower() != device.vendor:
        yield Miss(
            f"needs vendor {spec.vendor}; the idle cards are {device.vendor}", _Distance.KIND
        )
    if not spec.image and device.vendor not in IMAGES:
        yield Miss(f"needs spec.image to run on {device.vendor} cards", _Distance.KIND)
    if spec.gpu_model and not device.product:
        yield _unlabelled(f"gpuModel {spec.gpu_model}", "product")
    if spec.gpu_model and not is_model(device.product, spec.gpu_model):
        message = f"needs gpuModel {spec.gpu_model}; an idle card is {device.product}"
        yield Miss(message, _Distance.KIND - 1)


def _capability_misses(allocation: Allocation, device: Device) -> Iterator[Miss]:
    if not (floor := parse_capability(allocation.min_compute_capability or "")):
        return
    need = f"compute capability {allocation.min_compute_capability}"
    if device.capability is None:
        yield _unlabelled(need, "capability")
    elif device.capability < floor:
        major, minor = device.capability
        message = f"needs {need}; the newest idle card has {major}.{minor}"
        yield Miss(message, _Distance.CAPABILITY + 1 / (1 + major + minor / 1000))


def _compute_misses(resources: Resources, device: Device) -> Iterator[Miss]:
    if percent := _request(resources.compute_percent):
        if (share := 100 * device.share) < percent:
            message = f"needs {percent:g}% of a card; the largest idle slice has {share:.0f}%"
            yield Miss(message, _Distance.COMPUTE + 1 - share / percent)
    elif tflops := _request(resources.tflops):
        need = f"{tflops:g} TFLOPS a card"
        if not device.product:
            yield _unlabelled(need, "product")
        elif device.tflops is None:
            message = (
                f"needs {need}; {device.product} is not in the table: add it to operator.cards"
            )
            yield Miss(message, _Distance.UNKNOWN)
        elif device.tflops < tflops:
            message = f"needs {need}; the fastest idle card has {math.floor(device.tflops)}"
            yield Miss(message, _Distance.COMPUTE + 1 - device.tflops / tflops)


def _vram_misses(resources: Resources, allocation: Allocation, device: Device) -> Iterator[Miss]:
    floor, ceiling = max(allocation.min_vram or 0, _request(resources.vram)), allocation.max_vram
    at_least, at_most = f"{math.ceil(floor / MIB)}Mi a card", f"at most {(ceiling or 0) // MIB}Mi"
    if device.vram is None:
        if floor or ceiling:
            yield _unlabelled(at_least if floor else f"{at_most} a card", "memory")
    elif device.vram < floor:
        message = f"needs {at_least}; the largest idle card has {device.vram // MIB}Mi"
        yield Miss(message, _Distance.VRAM + 1 - device.vram / floor)
    elif ceiling and device.vram > ceiling:
        message = f"needs {at_most} a card; an idle card has {device.vram // MIB}Mi"
        yield Miss(message, _Distance.VRAM + 1 - ceiling / device.vram)


def _unlabelled(need: str, fact: str) -> Miss:
    return Miss(f"needs {need}; no label of the idle nodes gives their {fact}", _Distance.UNKNOWN)


def _request(bounds: Tflops | ComputePercent | Vram | None) -> float:
    return (bounds.request or bounds.limit or 0) if bounds else 0


def _bulk(spec: WorkloadSpec, device: Device) -> tuple[float, float]:
    # The smallest card is the best only for a workload that has said what is too small.
    if not spec.resources and not any(each.min_vram for each in spec.allocations or ()):
        return 0, 0
    return device.vram or math.inf, device.tflops or math.inf


def _memory_fraction(spec: WorkloadSpec, device: Device) -> float | None:
    limit = spec.resources.vram.limit if spec.resources and spec.resources.vram else None
    if not limit or not device.vram:
        return None
    return min(max(1, 10_000 * limit // device.vram) / 10_000, _MOST_MEMORY_FRACTION)


def _shape(workload: Workload, pool: GPUPool, gpus: int) -> Shape:
    spec, resource = workload.spec, pool.spec.resource_name
    return Shape(
        requests={
            "pods": 1,
            "cpu": spec.cpu or _CPU * gpus,
            "memory": spec.memory or _MEMORY * gpus,
            resource: gpus,
        },
        namespace=pool.namespace,
        labels={
            names.MANAGED_BY: names.MANAGER,
            names.POOL_LABEL: pool.name,
            names.WORKLOAD_LABEL: workload.name,
            "tensor-fusion.ai/enabled": "false",  # or its webhook would rewrite the GPU request
        },
        tolerations=(
            Toleration(resource, "Exists"),
            *(Toleration(t.key, t.operator, t.value, t.effect) for t in pool.spec.tolerations),
        ),
    )
