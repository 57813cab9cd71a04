"""Judges the arguments and variables that a workload gives its engine.

What cannot work in a borrower's pod is refused, and what works at a cost is for `validate` to
name. No message quotes a value, which may be a token.
"""

import math
from collections.abc import Iterator, Sequence

from gpupoold.api.resources.pod_template.containers import GPU_VARIABLES
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.checks import shown
from gpupoold.borrower.sharing import MPS_VARIABLES
from gpupoold.engines.flags import ONE_NODE, Flags
from gpupoold.engines.names import adapter_names, base_names, is_in_object_store
from gpupoold.engines.parser import Parsed

RESERVED_ENV = {
    "POD_IP": "the probe and the preStop hook need it",
    **dict.fromkeys(GPU_VARIABLES, "it would hand the engine tenants' GPUs"),
}
_MOST_CARDS = 9999  # so that a message stays short


def argument_contradictions(spec: WorkloadSpec, engine: Flags) -> Iterator[tuple[str, str]]:
    parsed, reserved = engine.parser.parse(spec.args), dict(engine.reserved_flags)
    if spec.vram_limit:
        reserved |= dict.fromkeys(engine.memory_overrides, "it overrides spec.resources.vram.limit")
        reserved[engine.memory_fraction_flag] = "it follows spec.resources.vram.limit"
        if engine.kv_cache_flag:
            reserved[engine.kv_cache_flag] += "; set spec.resources.kvCache"
    if spec.autoscaling:
        reserved |= dict.fromkeys(engine.gauge_removers, "spec.autoscaling needs the load gauges")
    for flag, why in engine.harmful(parsed, reserved):
        which = " with this value" if flag in engine.harmless else ""
        yield "args", f"{flag} is not allowed{which}: {why}"
    yield from (("args", fault) for fault in _parallel_faults(spec, engine, parsed))
    yield from _name_faults(spec, engine)
    reserved = {**RESERVED_ENV, **engine.reserved_env}
    if spec.shares_card:
        reserved |= dict.fromkeys(MPS_VARIABLES, "it follows spec.isolation and spec.resources")
    for each in spec.env or ():
        if each.name in reserved and not engine.is_harmless(each.name, each.value):
            yield "env", f"{each.name} is not allowed: {reserved[each.name]}"


def argument_doubts(spec: WorkloadSpec, engine: Flags) -> Iterator[str]:
    """Of a spec that has no contradictions."""
    parsed = engine.parser.parse(spec.args)
    for flag, why in engine.harmful(parsed, engine.doubtful_flags):
        yield f"{flag}: {why}"
    if not spec.image:  # another version may have other flags
        yield from _misspellings(spec.args or (), parsed)
    if engine.other_parallel_sizes(parsed):
        sizes, most = _parallel_sizes(engine, parsed), max(_card_counts(spec))
        if math.prod(sizes.values()) < most:
            yield f"{_product(sizes)}, so some of a replica's {most} stay idle"
    if engine.adapters and None in adapter_names(spec, engine):
        yield f"{engine.adapters.flag}: an adapter has no usable name, so it is not served"


def _misspellings(args: Sequence[str], parsed: Parsed) -> Iterator[str]:
    for index in parsed.unknown:
        flag = shown(args[index].partition("=")[0])
        yield f"{flag} is no flag of the default image, or abbreviates several"
    for index in parsed.strays:  # of any other, `validate` tells without knowing the engine
        if index and not args[index].startswith("-") and "=" not in args[index - 1]:
            yield f"item {index} is a value that the flag before it does not take"


def _parallel_faults(spec: WorkloadSpec, engine: Flags, parsed: Parsed) -> Iterator[str]:
    sizes, counts = _parallel_sizes(engine, parsed), _card_counts(spec)
    tensor = engine.tensor_parallel_flag
    if unreadable := [flag for flag, size in sizes.items() if not size]:
        yield f"{unreadable[0]} must be a number of cards"
    elif list(sizes) == [tensor] and counts != {sizes[tensor]}:
        yield f"{tensor} differs from the number of cards, which it follows"
    elif math.prod(sizes.values()) > min(counts):
        yield f"{_product(sizes)}, but a replica has {min(counts)}"
    for part, whole in engine.local_sizes.items():
        if part in parsed.flags and _size(parsed.value(part)) != sizes.get(whole, 1):
            yield f"{part} differs from {whole}: {ONE_NODE}"


def _parallel_sizes(engine: Flags, parsed: Parsed) -> dict[str, int]:
    """Those that are given. Their product is the number of cards in use."""
    tensor = engine.tensor_parallel_flag
    given = {tensor: parsed.value(tensor)} if tensor in parsed.flags else {}
    return {flag: _size(n) for flag, n in (given | engine.other_parallel_sizes(parsed)).items()}


def _size(text: str) -> int:
    """0 if it is none."""
    try:
        return size if 0 < (size := int(text)) <= _MOST_CARDS else 0
    except ValueError:
        return 0


def _product(sizes: dict[str, int]) -> str:
    factors = " times ".join(f"{flag} {size}" for flag, size in sizes.items())
    return f"{factors} takes {math.prod(sizes.values())} cards"


def _card_counts(spec: WorkloadSpec) -> set[int]:
    return {each.gpus for each in spec.allocations or ()} or {spec.gpus or 1}


def _name_faults(spec: WorkloadSpec, engine: Flags) -> Iterator[tuple[str, str]]:
    first = next(iter(base_names(spec)), "")
    reserves_colon = engine.adapters and ":" in engine.adapters.asked_as
    if reserves_colon and ":" in first and not is_in_object_store(first):
        why = "has a colon, which this engine keeps for adapters; list another name first"
        yield "servedNames[0]" if spec.served_names else "model", why
