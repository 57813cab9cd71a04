"""What a replica on a shared card is packed by, and the settings that hold it to that."""

import math

from gpupoold.api import Json
from gpupoold.api.names import Isolation
from gpupoold.api.records import Share
from gpupoold.api.resources.workload import Tflops, WorkloadSpec
from gpupoold.api.start import Device, Start
from gpupoold.engines.choice import engine_of

_MIB = 1 << 20
_OVERHEAD = 1024 * _MIB  # the CUDA context and the libraries, which no engine's setting covers
_MPS_MEMORY, _MPS_THREADS = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
MPS_VARIABLES = _MPS_MEMORY, _MPS_THREADS, "CUDA_MPS_PIPE_DIRECTORY"


def vram_needed(spec: WorkloadSpec) -> int:
    return (spec.vram_limit or 0) + _OVERHEAD * spec.shares_card


def kv_cache_of(spec: WorkloadSpec) -> int | None:
    """In bytes, if the engine is told. Left to measure it, vLLM would count neighbours' memory."""
    if spec.resources and spec.resources.kv_cache:
        return spec.resources.kv_cache
    if spec.shares_card and spec.vram_limit and engine_of(spec).flags.kv_cache_flag:
        return math.ceil(spec.vram_limit / 3 / _MIB) * _MIB
    return None


def share_of(spec: WorkloadSpec, device: Device) -> tuple[Share, int | None]:
    """With the percent of the card's compute at which MPS caps it. The card must suit the spec."""
    assert spec.isolation and device.vram
    vram, card = math.ceil(vram_needed(spec) / _MIB), device.vram // _MIB
    request = limit = None
    if spec.isolation.uses_mps and (bounds := spec.compute):
        whole = (device.tflops if isinstance(bounds, Tflops) else None) or 100
        request, limit = (
            None if each is None else min(100, math.ceil(100 * each / whole))
            for each in (bounds.request, bounds.limit)
        )
    if spec.isolation is Isolation.HARD:
        request = limit = limit or request or max(1, 100 * vram // card)
    packed = (limit or 0) if request is None else request
    return Share("", spec.isolation, vram, card, packed), limit


def limit_variables(start: Start) -> dict[str, str]:
    spec, size, variables = start.workload.spec, start.size, {}
    if not (spec.isolation and size.share):
        return {}
    if spec.isolation.uses_mps:  # its limit covers the CUDA context too
        variables[_MPS_MEMORY] = f"0={size.share.vram}M"
    elif kv_cache_of(spec) and not spec.image:  # an older PyTorch refuses the option
        # Told the size of its KV cache, vLLM itself checks no limit.
        variables["PYTORCH_CUDA_ALLOC_CONF"] = f"per_process_memory_fraction:{size.memory_fraction}"
    if size.compute_limit:
        variables[_MPS_THREADS] = str(size.compute_limit)
    return variables


def claim_config(spec: WorkloadSpec) -> list[Json]:
    """For NVIDIA's DRA driver. With none, the card's processes take turns."""
    if not (spec.isolation and spec.isolation.uses_mps):
        return []
    # Without multiUser, a pod of another UID would wait until all others had gone. Releases that
    # lack the field refuse the claim, which is as well: they leave the card in the compute mode
    # EXCLUSIVE_PROCESS for the next tenant.
    sharing = {"strategy": "MPS", "mpsConfig": {"multiUser": True}}
    config = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing}
    return [{"opaque": {"driver": "gpu.nvidia.com", "parameters": config}}]
