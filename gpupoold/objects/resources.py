"""Turns gpupoold's own resources into records. A bad spec is a `problem`, never an exception."""

from contextlib import suppress
from typing import Any, TypeVar

import attrs

from gpupoold.api import Json
from gpupoold.api.resources.crds import POOL, PROFILE, WORKLOAD, Kind
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.workload import InferenceProfile, InferenceWorkload
from gpupoold.api.schema.convert import Invalid, structure
from gpupoold.api.schema.fields import members, unwrap
from gpupoold.kube.wire import Meta, Wire
from gpupoold.objects.pauses import read_pause

R = TypeVar("R", GPUPool, InferenceWorkload, InferenceProfile)

_SELECTION = "nodeSelector", "nodeExpressions", "precedence", "resourceName", "deviceClassName"


class CustomObject(Wire):
    metadata: Meta
    spec: Any = None
    status: Any = None


def read_pool(wire: CustomObject) -> GPUPool:
    meta = wire.metadata
    pool = _read(
        GPUPool,
        POOL,
        wire,
        created=meta.created,
        pause=read_pause(meta),
        deleting=meta.deletion_timestamp is not None,
    )
    if pool.problem and _valid_but_for_template(wire):
        return attrs.evolve(pool, only_template_invalid=True)
    return attrs.evolve(pool, selection_invalid=bool(pool.problem) and not _selects(wire.spec))


def _valid_but_for_template(wire: CustomObject) -> bool:
    if not (isinstance(wire.spec, dict) and "podTemplate" in wire.spec):
        return False
    rest = CustomObject(wire.metadata, wire.spec | {"podTemplate": None})
    return not _read(GPUPool, POOL, rest).problem


def _selects(spec: Any) -> bool:
    """Whether an invalid spec still says which nodes it is for."""
    if isinstance(spec, dict):
        with suppress(Invalid):
            structure({name: spec.get(name) for name in _SELECTION}, PoolSpec)
            return True
    return False


def read_workload(wire: CustomObject) -> InferenceWorkload:
    return _read(InferenceWorkload, WORKLOAD, wire)


def read_profile(wire: CustomObject) -> InferenceProfile:
    return _read(InferenceProfile, PROFILE, wire)


def _read(record: type[R], kind: Kind, wire: CustomObject, **more: Any) -> R:
    meta, problem = wire.metadata, ""
    try:
        structure(meta.name, kind.name_type, where="metadata.name")
        spec = structure(wire.spec, kind.spec, where="spec")
    except Invalid as error:
        spec, problem = _salvage(wire.spec, unwrap(kind.spec)[0]), str(error)
    return record(
        name=meta.name,
        namespace=meta.namespace,
        uid=meta.uid,
        generation=meta.generation,
        spec=spec,
        problem=problem,
        status=_sound_fields(wire.status, kind.status),
        **more,
    )


def _sound_fields(status: Any, cls: type | None) -> Json:
    """Others may write a status too, and decisions read it back."""
    sound = {}
    for member in members(cls) if cls and isinstance(status, dict) else ():
        if member.name in status:
            with suppress(Invalid):
                structure(status[member.name], member.type, ignore_unknown=True)
                sound[member.name] = status[member.name]
    return sound


def _salvage(data: Any, cls: type) -> Any:
    """Keeps the valid fields, since an invalid pool must still know its nodes to drain them."""
    valid = {}
    for member in members(cls):
        if isinstance(data, dict) and member.name in data:
            with suppress(Invalid):
                value = structure(data[member.name], member.type, ignore_unknown=True)
                valid[member.attribute] = value
    return cls(**valid)
