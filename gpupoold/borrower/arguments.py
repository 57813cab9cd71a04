"""The engine's arguments."""

from gpupoold.api.records import Borrower
from gpupoold.api.start import Start
from gpupoold.engines import Engine


def engine_arguments(start: Start, planned: Borrower, engine: Engine) -> list[str]:
    spec = start.workload.spec
    known = engine.flags
    theirs = known.flags_in(spec.args)
    ours = {
        known.served_name_flag: planned.model,
        known.port_flag: engine.port,
        known.tensor_parallel_flag: known.tensor_parallel_only(theirs) and planned.gpus,
        known.memory_fraction_flag: start.size.memory_fraction,
    }
    flags = [f"{flag}={value}" for flag, value in ours.items() if value and flag not in theirs]
    return [planned.model, *flags, *(spec.args or ())]
