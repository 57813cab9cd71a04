"""Refuses arguments and variables with which the engine cannot work in a borrower's pod."""

from collections.abc import Iterator

from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.engines.flags import Flags

_RESERVED_ENV = {
    "POD_IP": "the probe and the preStop hook need it",
    "NVIDIA_VISIBLE_DEVICES": "it would hand the engine tenants' GPUs",
}


def argument_contradictions(spec: WorkloadSpec, engine: Flags) -> Iterator[tuple[str, str]]:
    flags, reserved = engine.flags_in(spec.args), dict(engine.reserved_flags)
    if spec.resources and spec.resources.vram and spec.resources.vram.limit:
        reserved[engine.memory_fraction_flag] = "it follows spec.resources.vram.limit"
    for flag, why in reserved.items():
        if flag in flags:
            yield "args", f"{flag} is not allowed: {why}"
    counts = {str(each.gpus) for each in spec.allocations or ()} or {str(spec.gpus or 1)}
    flag = engine.tensor_parallel_flag
    if flag in flags and engine.tensor_parallel_only(flags) and counts != {flags[flag]}:
        yield "args", f"{flag} differs from the number of cards, which it follows"
    reserved = {**_RESERVED_ENV, **engine.reserved_env}
    for each in spec.env or ():
        if each.name in reserved:
            yield "env", f"{each.name} is not allowed: {reserved[each.name]}"
