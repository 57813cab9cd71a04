"""Merges a workload with its profile, refuses contradictions, and applies the defaults."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from gpupoold.api.names import QoS
from gpupoold.api.resources.workload import InferenceProfile, Resources, WorkloadSpec
from gpupoold.api.schema.convert import Invalid, structure, unstructure
from gpupoold.api.start import Workload
from gpupoold.engines.vllm import TENSOR_PARALLEL, engine_flags, splits_itself

_STARTUP_TIMEOUT = 20 * 60.0  # a cold node pulls the image and then the weights
# What a running borrower cannot change. Unset fields are left out, so a release can add one.
_REVISED = (
    *("model", "qos", "image", "args", "env", "cpu", "memory"),
    *("gpus", "allocations", "resources", "gpu_model", "vendor"),
)
_KEYLESS = "the gateway and the probe send no key; give the gateway the keys"
_OUR_FLAGS = {
    "--model": "set spec.model",
    "--served-model-name": "clients ask for spec.model",
    "--port": "the engine must listen on 8000",
    "--uds": "the engine must listen on 8000",
    "--api-key": _KEYLESS,
}
_OUR_VARIABLES = {
    "POD_IP": "the probe and the preStop hook need it",
    "VLLM_API_KEY": _KEYLESS,
    "NVIDIA_VISIBLE_DEVICES": "it would hand the engine tenants' GPUs",
}


def resolve(
    name: str, spec: WorkloadSpec, profiles: Mapping[str, InferenceProfile]
) -> Workload | str:
    """The workload as it will run, or what is wrong with it."""
    merged = _with_profile(spec, profiles)
    if isinstance(merged, str):
        return merged
    if problems := "; ".join(_contradictions(merged)):
        return problems
    return Workload(
        name=name,
        spec=merged,
        revision=_revision(merged),
        model=merged.model or "",
        replicas=1 if merged.replicas is None else merged.replicas,
        pool=merged.pool,
        qos=merged.qos or QoS.MEDIUM,
        startup_timeout=merged.startup_timeout or _STARTUP_TIMEOUT,
        enabled_replicas=merged.rollout.enabled_replicas if merged.rollout else None,
        profile=spec.profile,
    )


def _with_profile(
    spec: WorkloadSpec, profiles: Mapping[str, InferenceProfile]
) -> WorkloadSpec | str:
    if not spec.profile:
        return spec
    if (profile := profiles.get(spec.profile)) is None:
        return f"spec.profile: there is no InferenceProfile {spec.profile!r}"
    if profile.problem:
        return f"spec.profile: InferenceProfile {spec.profile!r} is invalid: {profile.problem}"
    shared = profile.spec
    if spec.gpus and shared.allocations:
        return (
            f"spec.gpus: cannot be set beside the allocations of profile {spec.profile!r}, "
            "which tie each count to a VRAM floor; set spec.allocations"
        )
    recounted = spec.allocations or spec.gpus not in (None, shared.gpus)
    if recounted and shared.gpus and _has_vram(shared) and not _has_vram(spec):
        return (
            f"spec.resources.vram: is required, since profile {spec.profile!r} sizes it "
            f"for gpus: {shared.gpus} and this workload changes the count"
        )
    if spec.allocations:
        shared = attrs.evolve(shared, gpus=None)
    merged = _merge(unstructure(shared), unstructure(attrs.evolve(spec, profile=None)))
    try:
        return structure(merged, WorkloadSpec, where="spec")  # two valid halves can disagree
    except Invalid as error:
        return f"{error} (with profile {spec.profile!r})"


def _has_vram(spec: WorkloadSpec) -> bool:
    return bool(spec.resources and spec.resources.vram)


def _merge(under: Any, over: Any) -> Any:
    """Maps are merged, and anything else is replaced."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merge(under.get(key), value) for key, value in over.items()}


def _contradictions(spec: WorkloadSpec) -> Iterator[str]:
    """Those that the schema does not know of."""
    if not spec.model:
        yield "spec.model: is required, here or in the profile"
    if spec.replicas is None and spec.autoscaling and (spec.autoscaling.min_replicas or 1) > 1:
        yield "spec.autoscaling.minReplicas: is above spec.replicas, which is 1 when unset"
    if (spec.vendor or "").lower() == "amd":
        for index, each in enumerate(spec.allocations or ()):
            if each.min_compute_capability:
                yield f"spec.allocations[{index}].minComputeCapability: AMD cards have none"
    for field, bounds in unstructure(spec.resources or Resources()).items():
        if not bounds:
            yield f"spec.resources.{field}: needs a request or a limit"
    yield from _engine_contradictions(spec)


def _engine_contradictions(spec: WorkloadSpec) -> Iterator[str]:
    ours = dict(_OUR_FLAGS)
    if spec.resources and spec.resources.vram and spec.resources.vram.limit:
        ours["--gpu-memory-utilization"] = "it follows spec.resources.vram.limit"
    flags = engine_flags(spec)
    for flag in ours:
        if flag in flags:
            yield f"spec.args: {flag} is not allowed: {ours[flag]}"
    counts = {each.gpus for each in spec.allocations or ()} or {spec.gpus or 1}
    asked = flags.get(TENSOR_PARALLEL)
    if asked is not None and not splits_itself(spec) and {str(n) for n in counts} != {asked}:
        yield f"spec.args: {TENSOR_PARALLEL} differs from the number of cards, which it follows"
    for variable in spec.env or ():
        if why := _OUR_VARIABLES.get(variable.name):
            yield f"spec.env: {variable.name} is not allowed: {why}"


def _revision(spec: WorkloadSpec) -> str:
    def is_set(_: object, value: Any) -> bool:
        return value not in (None, ())

    def plain(_instance: object, _field: object, value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    fields = attrs.asdict(spec, filter=is_set, value_serializer=plain)
    # Spelling out a default of the contract changes nothing.
    defaults = {"gpus": 1, "qos": QoS.MEDIUM}
    kept = {k: v for k in _REVISED if (v := fields.get(k)) and v != defaults.get(k)}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:10]
