"""Refuses settings that do not belong with a workload's engine."""

from collections.abc import Iterator

import attrs

from gpupoold.api.resources.custom_engine import DEFAULT_HEALTH_PATH, DEFAULT_PORT
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import Invalid, Problem

_DEFAULTS = {
    "port": DEFAULT_PORT,
    "health_path": DEFAULT_HEALTH_PATH,
    "continues": False,
    "pre_stop_sleep": 0,
}


def for_engine_of(spec: WorkloadSpec, shared: WorkloadSpec) -> WorkloadSpec:
    """A profile's spec as it applies to a workload, which may name another engine."""
    theirs = shared.engine or ("custom" if shared.custom_engine else "vllm")
    if spec.engine in (None, theirs):
        return shared
    why = f"is required, since profile {spec.profile!r} sets it for engine {theirs}"
    if problems := [
        Problem(f"spec.{field}", f"{why} and this workload runs {spec.engine}")
        for field in ("image", "args")
        if getattr(shared, field) and getattr(spec, field) is None
    ]:
        raise Invalid(problems)
    return attrs.evolve(shared, custom_engine=None)


def engine_contradictions(spec: WorkloadSpec) -> Iterator[tuple[str, str]]:
    custom = spec.custom_engine
    if spec.engine != "custom":
        if custom:
            yield "customEngine", "needs engine: custom"
        return
    if not spec.image:
        yield "image", "is required with engine: custom"
    if not (custom and custom.command and custom.command[0]):
        yield "customEngine.command", "is required with engine: custom"
    if spec.autoscaling and not (custom and custom.load_metrics):
        yield "autoscaling", "needs customEngine.loadMetrics, by which it measures the load"


def without_custom_defaults(spec: WorkloadSpec) -> WorkloadSpec:
    """So that spelling one out replaces no borrower."""
    if not (custom := spec.custom_engine):
        return spec
    unset = {name: None for name, value in _DEFAULTS.items() if getattr(custom, name) == value}
    return attrs.evolve(spec, custom_engine=attrs.evolve(custom, **unset))
