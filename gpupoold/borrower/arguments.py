"""The engine's arguments."""

from collections.abc import Iterator

from gpupoold.api.records import Borrower
from gpupoold.api.start import Start
from gpupoold.borrower.sharing import kv_cache_of
from gpupoold.borrower.traits import takes_priority
from gpupoold.engines import Engine
from gpupoold.engines.names import engine_names, is_in_object_store


def engine_arguments(start: Start, planned: Borrower, engine: Engine) -> list[str]:
    spec, known = start.workload.spec, engine.flags
    theirs = known.parser.parse(spec.args)
    ours: dict[str, object] = {
        known.model_flag: planned.model,
        known.served_name_flag: engine_names(spec),
        known.port_flag: engine.port,  # it ends the list of names
        **known.always,
        known.tensor_parallel_flag: not known.other_parallel_sizes(theirs) and planned.gpus,
        known.memory_fraction_flag: start.size.memory_fraction,
        known.kv_cache_flag: kv_cache_of(spec),
    }
    # Ours would override the format that a file gives.
    if is_in_object_store(planned.model) and "--config" not in theirs.flags:
        ours |= known.for_object_store
    if takes_priority(spec):
        ours |= known.for_priority
    if known.adapters:
        ours[known.adapters.enabling_flag] = any(theirs.flags.get(known.adapters.flag, ()))
    arguments = [] if known.model_flag else [planned.model]
    for flag, value in ours.items():
        if flag and value and flag not in theirs.flags:
            arguments += _spelt(flag, value)
    return [*arguments, *(spec.args or ())]


def _spelt(flag: str, value: object) -> Iterator[str]:
    match value:
        case True:
            yield flag
        case (first, second, *rest):
            yield from map(str, (flag, first, second, *rest))
        case (only,) | only:
            yield f"{flag}={only}"
