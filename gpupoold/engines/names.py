"""The names by which clients ask for a workload's model and its LoRA adapters."""

import re
from collections.abc import Iterator
from contextlib import suppress

from gpupoold.api.resources.workload import CREDENTIALS, WorkloadSpec
from gpupoold.engines.choice import engine_of
from gpupoold.engines.flags import Flags
from gpupoold.engines.parser import Takes

_MAX_NAME = 253


def is_in_object_store(model: str) -> bool:
    return model.lower().startswith(("s3://", "gs://", "az://"))


def base_names(spec: WorkloadSpec) -> tuple[str, ...]:
    return tuple(dict.fromkeys(spec.served_names or filter(None, [spec.model])))


def engine_names(spec: WorkloadSpec) -> tuple[str, ...]:
    """Those of the model's names that the engine is told."""
    flags, names = engine_of(spec).flags, base_names(spec)
    meaning = flags.parser.meaning(flags.served_name_flag)
    takes_one = spec.engine == "custom" or (meaning and meaning.takes is Takes.ONE)
    return names[:1] if takes_one else names


def served_names(spec: WorkloadSpec) -> dict[str, str]:
    """Each name that clients ask for, the model's first, and what to ask the engine for."""
    flags, told = engine_of(spec).flags, engine_names(spec)
    names = {name: name if name in told else told[0] for name in base_names(spec)}
    if names and flags.adapters:
        for adapter in filter(None, adapter_names(spec, flags)):
            names[adapter] = flags.adapters.asked_as.format(model=told[0], adapter=adapter)
    return names


def adapter_names(spec: WorkloadSpec, flags: Flags) -> Iterator[str | None]:
    """None for each adapter that has no name fit for annotations, status and metrics."""
    if not (adapters := flags.adapters):
        return
    for value in filter(None, flags.parser.parse(spec.args).flags.get(adapters.flag, ())):
        name = None
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            name = adapters.name_of(value)
        yield name if isinstance(name, str) and _is_usable(name) else None


def _is_usable(name: str) -> bool:
    secret = re.search(rf"{CREDENTIALS}|://.*\?", name)  # a name may be the adapter's URL
    return 0 < len(name) <= _MAX_NAME and name.isprintable() and not secret
