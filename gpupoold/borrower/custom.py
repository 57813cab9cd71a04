"""What differs in the container of a custom engine, whose image may hold only the server."""

import math
import re

import attrs

from gpupoold.api import Json
from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import Cache
from gpupoold.api.start import Start
from gpupoold.borrower.parts import literal
from gpupoold.engines import Engine
from gpupoold.engines.custom import VARIABLES
from gpupoold.engines.names import base_names

_MEMORY_FRACTION = 0.9
_OTHER_DOLLAR = re.compile(rf"\$(?!\((?:{'|'.join(VARIABLES)})\))")


def custom_variables(start: Start, planned: Borrower, engine: Engine) -> dict[str, Json]:
    fraction = start.size.memory_fraction or _MEMORY_FRACTION
    name = base_names(start.workload.spec)[0]
    values = planned.model, name, engine.port, planned.gpus, fraction
    named = zip(VARIABLES, values, strict=True)
    return {name: {"value": literal(str(value))} for name, value in named}


def custom_command(start: Start, engine: Engine) -> Json:
    """The kubelet expands our variables, and no others, such as `$(HF_TOKEN)`."""
    words = {"command": engine.command, "args": start.workload.spec.args or ()}
    return {key: [_OTHER_DOLLAR.sub("$$", word) for word in each] for key, each in words.items()}


def custom_lifecycle(start: Start, longest: float) -> Json:
    """Nothing in the image can tell when it is idle, so a wait would be paid by every reclaim.

    The gateway needs none to move a request, and Kubernetes 1.29 refuses a hook that sleeps.
    """
    custom = start.workload.spec.custom_engine
    if not (custom and custom.pre_stop_sleep):
        return {}
    return {"preStop": {"sleep": {"seconds": math.ceil(min(custom.pre_stop_sleep, longest))}}}


def without_cache(start: Start) -> Start:
    """What keeps the cache within its limits runs on the image's Python."""
    spec = attrs.evolve(start.pool.spec, cache=Cache())
    return attrs.evolve(start, pool=attrs.evolve(start.pool, spec=spec))
