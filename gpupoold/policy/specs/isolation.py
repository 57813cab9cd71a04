"""Refuses settings that do not go with a workload's isolation, or with the size of its KV cache."""

from collections.abc import Iterator

from gpupoold.api.names import Isolation
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.borrower.sharing import MPS_VARIABLES
from gpupoold.borrower.template import engine_template
from gpupoold.engines.choice import engine_of


def isolation_contradictions(spec: WorkloadSpec) -> Iterator[tuple[str, str]]:
    yield from _kv_cache_faults(spec)
    if not (mode := spec.isolation):
        return
    counts = {f"allocations[{n}].gpus": each.gpus for n, each in enumerate(spec.allocations or ())}
    for field, gpus in (counts or {"gpus": spec.gpus or 1}).items():
        if gpus > 1:
            yield field, f"must be 1 with isolation {mode}, which gives a part of one card"
    if (spec.vendor or "nvidia").lower() != "nvidia" and mode is not Isolation.SHARED:
        yield "vendor", f"must be NVIDIA with isolation {mode}; only shared works on other cards"
    if not spec.shares_card:
        return
    if not spec.vram_limit:
        yield "resources.vram", f"is required with isolation {mode}: cards are packed by its limit"
    if mode is Isolation.SHARED and engine_of(spec).sizes_by_free_memory:
        why = "which sizes its memory by what its neighbours have left; use soft or hard"
        yield "isolation", f"cannot be shared with engine {spec.engine}, {why}"
    if mode.uses_mps and spec.compute and spec.compute.limit == 0:
        yield "resources.tflops.limit", f"must be above 0 with isolation {mode}, which enforces it"
    for each in engine_template(spec.pod_template.data if spec.pod_template else {}).get("env", ()):
        if each["name"] in MPS_VARIABLES:
            why = "it follows spec.isolation and spec.resources"
            yield "podTemplate", f"the variable {each['name']} is not allowed: {why}"


def _kv_cache_faults(spec: WorkloadSpec) -> Iterator[tuple[str, str]]:
    if not (size := spec.resources and spec.resources.kv_cache):
        return
    if not engine_of(spec).flags.kv_cache_flag:
        yield "resources.kvCache", f"is only for vLLM, not for engine {spec.engine}"
    elif not spec.vram_limit:
        yield "resources.kvCache", "needs resources.vram.limit, of which it is a part"
    elif size >= spec.vram_limit:
        yield "resources.kvCache", "must be below the VRAM limit, which also holds the weights"
