"""Checks one JSON value as the API server would, and says in plain words what is wrong with it."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gpupoold.api.schema.fields import Field, Rule

_EXPECTED = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a map",
}
_MAX_SHOWN = 60
_INT64 = 1 << 63


class Wrong(ValueError):
    """What is wrong with one member of the value being read, or with all of it."""

    def __init__(self, message: str, member: str = "") -> None:
        super().__init__(message)
        self.member = member


def shown(value: Any) -> str:
    """A user's value, short and on one line."""
    if isinstance(value, dict | list | tuple):
        return "a map" if isinstance(value, dict) else "a list"
    is_plain = isinstance(value, str) and value.isprintable()
    text = json.dumps(value, ensure_ascii=not is_plain, default=str)
    return text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "..."


def printable(text: str) -> str:
    """Others' text must not get to drive the terminal, or turn the text around it."""
    return "".join(each if each.isprintable() else " " for each in text)


def as_member(key: str) -> str:
    """A user's key, as a part of a field's path."""
    return shown(key).strip('"') or '""'


def of_kind(value: Any, kind: type) -> Any:
    """The value, if JSON's type for it is `kind`. Nothing is coerced but 2.0 to 2 and back."""
    if type(value) in (int, float) and kind in (int, float):
        if not abs(value) < _INT64:  # NaN too
            raise Wrong("is out of range")
        if kind is float or value == int(value):
            return kind(value)
    elif isinstance(value, kind) and not (kind is int and isinstance(value, bool)):
        return value
    if kind in (list, dict) and isinstance(value, str):  # it may be a secret in the wrong place
        raise Wrong(f"must be {_EXPECTED[kind]}, not a string")
    hint = ": put it in quotes" if kind is str and isinstance(value, int | float) else ""
    raise Wrong(f"must be {_EXPECTED[kind]}, not {shown(value)}{hint}")


def one_of(value: Any, choices: Iterable[Any]) -> Any:
    choices = list(choices)
    for choice in choices:
        if choice == value and isinstance(choice, type(value)):
            return choice
    raise Wrong(f"must be one of {', '.join(str(c) for c in choices if c)}, not {shown(value)}")


def in_unit(value: Any, field: Field) -> Any:
    """Reads a value that is written as text, such as a duration."""
    unit = field.unit
    assert unit
    if unit.or_integer and type(value) in (int, float) and value % 1 == 0:
        check_range(value, field)
        value = str(int(value))
    if not isinstance(value, str):
        raise Wrong(f"must be {field.expects}, not {shown(value)}")
    check_form(value, field)
    parsed = unit.parse(value)
    if isinstance(field.minimum, str) and parsed < unit.parse(field.minimum):
        raise Wrong(f"must be at least {field.minimum}, not {value}")
    if isinstance(field.maximum, str) and parsed > unit.parse(field.maximum):
        raise Wrong(f"must be at most {field.maximum}, not {value}")
    return parsed


def check_range(value: float, field: Field) -> None:
    if isinstance(field.minimum, int | float) and value < field.minimum:
        raise Wrong(f"must be at least {field.minimum}, not {shown(value)}")
    if isinstance(field.maximum, int | float) and value > field.maximum:
        raise Wrong(f"must be at most {field.maximum}, not {shown(value)}")


def check_form(value: str | list[Any] | dict[str, Any], field: Field) -> None:
    what = "characters" if isinstance(value, str) else "entries"
    if field.min_size is not None and len(value) < field.min_size:
        raise Wrong(f"must have at least {field.min_size} {what}" if value else "must not be empty")
    if field.max_size is not None and len(value) > field.max_size:
        raise Wrong(f"must have at most {field.max_size} {what}, not {len(value)}")
    if field.pattern and isinstance(value, str) and not re.fullmatch(field.pattern, value):
        instead = "" if field.secret else f", not {shown(value)}"
        raise Wrong(f"must be {field.expects or 'like ' + field.pattern}{instead}")


def check_unique(items: list[dict[str, Any]], member: str) -> None:
    for key, count in Counter(item.get(member) for item in items).items():
        if count > 1:
            raise Wrong(f"has the {member} {shown(key)} more than once")


def check_rules(value: Any, rules: Iterable[Rule]) -> None:
    if broken := [Wrong(rule.message, rule.field) for rule in rules if not rule.holds(value)]:
        raise ExceptionGroup("broken rules", broken)
