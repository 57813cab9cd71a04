"""Declares what a field may hold, once for both the CRDs and gpupoold's own checks.

A class writes a field as `Annotated[int, "What it is for.", Field(minimum=0)]`, and relations
between its fields in a class variable `RULES`.
"""

import re
import types
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from typing import Annotated, Any, ClassVar

import attrs

from gpupoold.settings.units import format_duration, parse_duration, parse_quantity

_ACRONYMS = {"api": "API", "gpus": "GPUs", "vram": "VRAM"}


@attrs.frozen
class Rule:
    """A condition on a JSON value, in Python for gpupoold and in CEL for the API server."""

    message: str
    holds: Callable[[Any], bool]
    cel: str = ""  # empty: the API server cannot tell
    field: str = ""  # the member to blame, if not the value itself


@attrs.frozen
class Unit:
    """A value that is written as text."""

    parse: Callable[[str], Any]
    format: Callable[[Any], str]
    cel: str = ""  # the CEL function that parses it
    or_integer: bool = False  # it may also be written as a bare whole number


@attrs.frozen(eq=False)
class Field:
    """Where `Annotated` types are nested, the outer one's settings win."""

    description: str | None = None
    unit: Unit | None = None
    minimum: float | str | None = None  # a string is in the field's unit
    maximum: float | str | None = None
    min_size: int | None = None  # in characters, items or entries
    max_size: int | None = None
    pattern: str | None = None  # for the whole text, in the syntax that Python and Go share
    expects: str | None = None  # the pattern in words
    unique: str | None = None  # the member in which a list's items must differ
    secret: bool | None = None  # a string that errors must not quote
    rules: tuple[Rule, ...] | None = None


class Strict:
    """A class whose unknown fields are never ignored. The API server keeps them, where it would
    otherwise prune them in silence, so that the operator can refuse them."""

    # Fields that people will try, each with its JSON type and the reason against it.
    REFUSED: ClassVar[Mapping[str, tuple[str, str]]] = {}


@attrs.frozen
class Member:
    attribute: str
    name: str  # in JSON
    type: Any
    required: bool


def unwrap(annotation: Any) -> tuple[Any, Field]:
    """Returns the type inside `Annotated` and `| None`, and its merged `Field`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        base, field = unwrap(arguments[0])
        for outer in arguments[1:]:
            if isinstance(outer, str):
                field = attrs.evolve(field, description=outer)
            elif isinstance(outer, Field):
                given = attrs.asdict(outer, recurse=False, filter=lambda _, v: v is not None)
                field = attrs.evolve(field, **given)
        return base, field
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (types.NoneType,):
        return unwrap(arguments[0])
    return annotation, Field()


@cache
def members(cls: type) -> tuple[Member, ...]:
    return tuple(
        Member(field.name, camel_case(field.name), field.type, field.default is attrs.NOTHING)
        for field in attrs.fields(attrs.resolve_types(cls))
        if field.init
    )


def marked(cls: type, mark: Enum) -> tuple[str, ...]:
    """Lists the attributes annotated with `mark`. Each must have exactly one mark of that enum."""
    marks = {
        each.attribute: [m for m in typing.get_args(each.type) if type(m) is type(mark)]
        for each in members(cls)
    }
    if wrong := [name for name, found in marks.items() if len(found) != 1]:
        raise TypeError(f"{cls.__name__}.{wrong[0]} must declare one {type(mark).__name__}")
    return tuple(name for name, found in marks.items() if mark in found)


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(_ACRONYMS.get(word, word.capitalize()) for word in rest)


def exclusive(first: str, second: str) -> Rule:
    return Rule(
        f"cannot be set together with {second}",
        lambda self: first not in self or second not in self,
        f"!has(self.{first}) || !has(self.{second})",
        first,
    )


def one_of(*names: str) -> Rule:
    given = ", ".join(f"has(self.{name})" for name in names)
    return Rule(
        f"must have exactly one of {', '.join(names)}",
        lambda self: sum(name in self for name in names) == 1,
        f"[{given}].exists_one(given, given)",
    )


def needs(given: str, needed: str) -> Rule:
    return Rule(
        f"is required when {given} is set",
        lambda self: given not in self or needed in self,
        f"!has(self.{given}) || has(self.{needed})",
        needed,
    )


def ordered(low: str, high: str, annotation: Any) -> Rule:
    """`low` may not exceed `high`. Both are of the given type."""
    unit = unwrap(annotation)[1].unit
    parse, function = (unit.parse, unit.cel) if unit else (int, "")
    return Rule(
        f"must not exceed {high}",
        lambda self: (
            low not in self or high not in self or parse(str(self[low])) <= parse(str(self[high]))
        ),
        f"!has(self.{low}) || !has(self.{high}) || "
        + at_most(function, f"self.{low}", f"self.{high}"),
        low,
    )


def at_most(function: str, low: str, high: str) -> str:
    """CEL for `low <= high`, once `function` has parsed both."""
    if function == "quantity":
        return f"!quantity({low}).isGreaterThan(quantity({high}))"
    return f"{function}({low}) <= {function}({high})"


def format_bytes(amount: int) -> str:
    """Uses the largest binary unit that divides it."""
    for power, suffix in ((4, "Ti"), (3, "Gi"), (2, "Mi"), (1, "Ki")):
        if amount and amount % 1024**power == 0:
            return f"{amount // 1024**power}{suffix}"
    return str(amount)


_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
LABEL_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LABEL_KEY = f"({DNS_NAME}/)?{LABEL_WORD}"

Duration = Annotated[  # seconds
    float,
    Field(
        unit=Unit(parse_duration, format_duration, "duration"),
        pattern=f"0|({_NUMBER}(ns|us|µs|ms|s|m|h))+",
        expects="a duration such as 30s or 1m30s",
        max_size=32,
    ),
]
Bytes = Annotated[
    int,
    Field(
        unit=Unit(parse_quantity, format_bytes, "quantity"),
        pattern=f"{_NUMBER}([KMGTP]i|[kMGTP])?",
        expects="a size such as 16Gi or 43400Mi",
        max_size=32,
        minimum="1Mi",  # less than this is a forgotten unit
        maximum="1024Ti",
    ),
]
Millicores = Annotated[
    int,
    Field(
        unit=Unit(lambda text: parse_quantity(text, 1000), "{}m".format, or_integer=True),
        pattern=r"[0-9]{1,4}(\.[0-9]{1,3})?|[0-9]{1,7}m",
        expects='a number of cores such as 4, 500m or "1.5"',
        minimum=0,
        maximum=9999,
    ),
]
ObjectName = Annotated[
    str,
    Field(pattern=DNS_NAME, expects="a name of lower-case letters, digits, - and .", max_size=253),
]
ShortName = Annotated[ObjectName, Field(max_size=63)]  # one that also serves as a label's value
LabelValue = Annotated[
    str,
    Field(
        pattern=f"({LABEL_WORD})?", expects="a label value: up to 63 letters, digits, -, _ and ."
    ),
]
LABEL_KEYS = Rule(
    "every key must be like zone or nvidia.com/gpu.product",
    lambda self: all(len(key) <= 317 and re.fullmatch(LABEL_KEY, key) for key in self),
    f"self.all(key, size(key) <= 317 && key.matches(r'^{LABEL_KEY}$'))",
)
Labels = Annotated[Mapping[str, LabelValue], Field(rules=(LABEL_KEYS,))]
Namespace = Annotated[
    str,
    Field(
        pattern=f"({_DNS_LABEL})?",
        expects="a name of lower-case letters, digits and -",
        max_size=63,
    ),
]
