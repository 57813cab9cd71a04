"""Merges a workload with its profile, refuses contradictions, and applies the defaults."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from gpupoold.api.names import QoS
from gpupoold.api.resources.pod_template.merge import merge
from gpupoold.api.resources.workload import REVISED_FIELDS, InferenceProfile, WorkloadSpec
from gpupoold.api.schema.convert import Invalid, Problem, merge_patch, structure, unstructure
from gpupoold.api.start import Workload
from gpupoold.engines.choice import engine_of
from gpupoold.engines.names import served_names
from gpupoold.policy.specs.arguments import argument_contradictions
from gpupoold.policy.specs.engines import (
    engine_contradictions,
    for_engine_of,
    without_custom_defaults,
)
from gpupoold.policy.specs.isolation import isolation_contradictions
from gpupoold.policy.specs.templates import template_contradictions

_STARTUP_TIMEOUT = 20 * 60.0  # a cold node pulls the image and then the weights


def resolve(name: str, spec: WorkloadSpec, profiles: Mapping[str, InferenceProfile]) -> Workload:
    """Returns the workload as it will run. Raises `Invalid` with whatever is wrong with it."""
    merged = _with_profile(spec, profiles)
    problems = [Problem(f"spec.{field}", why) for field, why in _contradictions(merged)]
    if problems := problems + template_contradictions(merged):
        raise Invalid(problems)
    return Workload(
        name=name,
        spec=merged,
        revision=_revision(without_custom_defaults(merged)),
        model=merged.model or "",
        served_names=served_names(merged),
        replicas=1 if merged.replicas is None else merged.replicas,
        pool=merged.pool,
        qos=merged.qos or QoS.MEDIUM,
        startup_timeout=merged.startup_timeout or _STARTUP_TIMEOUT,
        enabled_replicas=merged.rollout.enabled_replicas if merged.rollout else None,
        profile=spec.profile,
    )


def resolve_share(
    name: str, spec: WorkloadSpec, profiles: Mapping[str, InferenceProfile]
) -> Workload:
    """The same for a control plane's workload, whose replicas may be below a profile's floor."""
    if not spec.replicas:
        return resolve(name, spec, profiles)
    stopped = resolve(name, attrs.evolve(spec, replicas=0), profiles)  # no floor forbids that
    return attrs.evolve(stopped, replicas=spec.replicas)


def _with_profile(spec: WorkloadSpec, profiles: Mapping[str, InferenceProfile]) -> WorkloadSpec:
    if not (name := spec.profile):
        return spec
    if (profile := profiles.get(name)) is None:
        raise _invalid("spec.profile", f"there is no InferenceProfile {name!r}")
    if profile.problem:
        raise _invalid("spec.profile", f"InferenceProfile {name!r} is invalid: {profile.problem}")
    shared = for_engine_of(spec, profile.spec)
    if spec.gpus and shared.allocations:
        raise _invalid(
            "spec.gpus",
            f"cannot be set beside the allocations of profile {name!r}, "
            "which tie each count to a VRAM floor; set spec.allocations",
        )
    recounted = spec.allocations or spec.gpus not in (None, shared.gpus)
    if recounted and shared.gpus and _has_vram(shared) and not _has_vram(spec):
        raise _invalid(
            "spec.resources.vram",
            f"is required, since profile {name!r} sizes it "
            f"for gpus: {shared.gpus} and this workload changes the count",
        )
    if spec.allocations:
        shared = attrs.evolve(shared, gpus=None)
    merged = merge_patch(unstructure(shared), unstructure(attrs.evolve(spec, profile=None)))
    if shared.pod_template and spec.pod_template:  # whose lists merge, where others are replaced
        merged["podTemplate"] = merge(shared.pod_template.data, spec.pod_template.data)
    try:
        return structure(merged, WorkloadSpec, where="spec")  # two valid halves can disagree
    except Invalid as error:
        *others, last = error.problems
        last = Problem(last.field, f"{last.message} (with profile {name!r})")
        raise Invalid([*others, last]) from None


def _invalid(field: str, message: str) -> Invalid:
    return Invalid([Problem(field, message)])


def _has_vram(spec: WorkloadSpec) -> bool:
    return bool(spec.resources and spec.resources.vram)


def _contradictions(spec: WorkloadSpec) -> Iterator[tuple[str, str]]:
    """Yields a field and a message for each fault that the schema cannot see."""
    if not spec.model:
        yield "model", "is required, here or in the profile"
    if spec.replicas is None and spec.autoscaling and (spec.autoscaling.min_replicas or 1) > 1:
        yield "autoscaling.minReplicas", "is above spec.replicas, which is 1 when unset"
    if (spec.vendor or "").lower() == "amd":
        for index, each in enumerate(spec.allocations or ()):
            if each.min_compute_capability:
                yield f"allocations[{index}].minComputeCapability", "AMD cards have none"
    for field, bounds in unstructure(spec.resources).items() if spec.resources else ():
        if not bounds:
            yield f"resources.{field}", "needs a request or a limit"
    yield from engine_contradictions(spec)
    yield from isolation_contradictions(spec)
    yield from argument_contradictions(spec, engine_of(spec).flags)


def _revision(spec: WorkloadSpec) -> str:
    """Hashes only what is set, so that a release can add a field and replace no borrower."""

    def plain(_instance: object, _field: object, value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    fields = attrs.asdict(spec, filter=lambda _, v: v not in (None, ()), value_serializer=plain)
    fields["pod_template"] = spec.pod_template and spec.pod_template.data
    # Spelling out a default changes nothing. Nor does `cpu: 0`, or an upgrade would replace pods.
    defaults = {"gpus": 1, "qos": QoS.MEDIUM, "engine": "vllm", "served_names": (spec.model,)}
    kept = {k: v for k in REVISED_FIELDS if (v := fields.get(k)) and v != defaults.get(k)}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:10]
