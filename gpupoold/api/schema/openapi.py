"""The OpenAPI schema of a type, in the structural form that a CRD needs."""

import enum
import typing
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, Literal

import attrs

from gpupoold.api import Json
from gpupoold.api.schema.fields import Field, Rule, Strict, at_most, members, unwrap

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}
_KEEP = {"x-kubernetes-preserve-unknown-fields": True}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


def schema_of(annotation: Any) -> Json:
    base, field = unwrap(annotation)
    shape = _shape(base, field)
    size = _SIZES.get(shape.get("type", "string"))
    rules = (*getattr(base, "RULES", ()), *(field.rules or ()))
    validations = [*_unit_bounds(field), *(_validation(rule) for rule in rules if rule.cel)]
    schema = {
        "description": field.description,
        **shape,
        "minimum": None if isinstance(field.minimum, str) else field.minimum,
        "maximum": None if isinstance(field.maximum, str) else field.maximum,
        f"min{size}": field.min_size,
        f"max{size}": field.max_size,
        "pattern": field.pattern and f"^({field.pattern})$",
        "x-kubernetes-list-type": field.unique and "map",
        "x-kubernetes-list-map-keys": field.unique and [field.unique],
        "x-kubernetes-validations": validations or None,
    }
    return {key: value for key, value in schema.items() if value is not None}


def _shape(base: Any, field: Field) -> Json:
    origin, arguments = typing.get_origin(base), typing.get_args(base)
    if field.unit and field.unit.or_integer:
        either = [{"type": "integer"}, {"type": "string"}]
        return {"anyOf": either, "x-kubernetes-int-or-string": True}
    if field.unit:
        return {"type": "string"}
    if base is Any:
        return dict(_KEEP)
    if base in _SCALARS:
        return {"type": _SCALARS[base]}
    if origin is Literal:
        return {"type": "string", "enum": list(arguments)}
    if origin in (tuple, list):
        return {"type": "array", "items": schema_of(arguments[0])}
    if origin in (dict, Mapping):
        return {"type": "object", "additionalProperties": schema_of(arguments[1])}
    if attrs.has(base):
        known = {member.name: schema_of(member.type) for member in members(base)}
        refused = getattr(base, "REFUSED", {}).items()
        return {
            "type": "object",
            "required": [member.name for member in members(base) if member.required] or None,
            "properties": known | {k: _refusal(*why) for k, why in refused if k not in known},
            **(_KEEP if issubclass(base, Strict) else {}),
        }
    if issubclass(base, enum.StrEnum):
        return {"type": "string", "enum": [str(choice) for choice in base]}
    raise TypeError(f"{base} has no schema")


def _refusal(kind: str, message: str) -> Json:
    inside: Json = {"object": _KEEP, "array": {"items": {"type": "object", **_KEEP}}}
    inside["strings"] = {"type": "array", "items": {"type": "string"}}
    return {
        "description": f"It {message}.",
        "type": kind,
        **deepcopy(inside.get(kind, {})),
        "x-kubernetes-validations": [{"rule": "false", "message": message}],
    }


def _unit_bounds(field: Field) -> Iterator[Json]:
    if field.unit and isinstance(field.minimum, str):
        rule = at_most(field.unit.cel, repr(field.minimum), "self")
        yield {"rule": rule, "message": f"must be at least {field.minimum}"}
    if field.unit and isinstance(field.maximum, str):
        rule = at_most(field.unit.cel, "self", repr(field.maximum))
        yield {"rule": rule, "message": f"must be at most {field.maximum}"}


def _validation(rule: Rule) -> Json:
    blame = {"fieldPath": f".{rule.field}"} if rule.field else {}
    return {"rule": rule.cel, "message": rule.message, **blame}
