"""YAML as kubectl reads it.

PyYAML's own loaders differ from it: they make 1080 of `18:00`, a date of `2027-03-01`, and
strings of `y` and `1e3`. So only its parser is used, and plain scalars are typed here.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

# These three are of the file with its aliases expanded.
_MAX_DEPTH = 64
_MAX_VALUES = 1_000_000
_MAX_CHARACTERS = 16 << 20
_MAX_ALIASED = 100_000  # values, so that a small file is always quick to read
_MAX_DIRECTIVES = 1000
_TOO_DEEP = f"is nested more than {_MAX_DEPTH} deep"
_TOO_MANY = f"the file holds more than {_MAX_VALUES} values"

_WORDS: dict[str, bool | None] = {
    spelling: value
    for words, value in (("y yes true on", True), ("n no false off", False), ("~ null", None))
    for word in words.split()
    for spelling in (word, word.capitalize(), word.upper())
} | {"": None}
_INTEGERS = (
    (re.compile(r"[-+]?0[0-7]{1,22}"), 8),
    (re.compile(r"[-+]?(0|[1-9][0-9]{0,19}|0[xX][0-9a-fA-F]{1,16}|0[oO][0-7]{1,22})"), 0),
    (re.compile(r"[-+]?0[bB][01]{1,64}"), 0),
)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_NEXT_OBJECT = re.compile(r"\s*(?=\{)")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TYPED = {f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float", "null")}
_HINTS = {  # for common mistakes that PyYAML's messages do not name
    r"^ *\t": "indent with spaces, not tabs",
    "\xa0": "replace the no-break space near it",
    "^```": "remove the Markdown fence",
}


class Unreadable(ValueError):
    pass


def parse_documents(text: str, warn: Callable[[str], None]) -> list[Any]:
    """Returns plain JSON values, small and shallow enough to walk or print with no further care."""
    if text.count("%TAG") > _MAX_DIRECTIVES:  # the parser compares each with all the others
        raise Unreadable(f"has more than {_MAX_DIRECTIVES} %TAG directives")
    try:
        documents = _Builder(text, warn).documents()
    except yaml.YAMLError as error:
        # Some JSON is not YAML, such as concatenated objects or escaped emoji.
        documents = _json_stream(text)
        if not documents:
            raise Unreadable(_explain(error, text)) from None
        _check_json(documents)
    return [document for document in documents if document is not None]


def _json_stream(text: str) -> list[Any]:
    documents, decoder, end = [], json.JSONDecoder(), 0
    try:
        while start := _NEXT_OBJECT.match(text, end):
            document, end = decoder.raw_decode(text, start.end())
            documents.append(document)
    except (ValueError, RecursionError):
        return []
    return [] if text[end:].strip() else documents


def _check_json(level: list[Any]) -> None:
    """Python's decoder takes more than the YAML reader does."""
    count = 0
    for _ in range(_MAX_DEPTH + 1):
        if (count := count + len(level)) > _MAX_VALUES:
            raise Unreadable(_TOO_MANY)
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict | list):
                below += (*value, *value.values()) if isinstance(value, dict) else value
            elif isinstance(value, float) and not math.isfinite(value):
                raise Unreadable(f"{value} is not a number that JSON can hold")
            elif isinstance(value, str) and _SURROGATE.search(value):
                raise Unreadable("a \\u escape is half of a surrogate pair")
        level = below
    if level:
        raise Unreadable(_TOO_DEEP)


def _explain(error: yaml.YAMLError, text: str) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        cause = " ".join(filter(None, (error.problem, error.context)))
        number = error.problem_mark.line
        nearby = "\n".join(text.split("\n")[max(number - 1, 0) : number + 1])
        hints = (f" ({hint})" for sign, hint in _HINTS.items() if re.search(sign, nearby, re.M))
        return f"line {number + 1}: not valid YAML: {cause}{next(hints, '')}"
    return f"not valid YAML: {str(error).splitlines()[0]}"


def _plain(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    digits = text if text.startswith("_") else text.replace("_", "")
    for pattern, base in _INTEGERS:
        if pattern.fullmatch(digits):
            return int(digits, base)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return number
    return text


class _Anchored(NamedTuple):
    """A value, and what each alias of it adds to the file."""

    value: Any
    values: int
    characters: int
    depth: int


class _Builder:
    def __init__(self, text: str, warn: Callable[[str], None]) -> None:
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        self._events: Iterator[Any] = yaml.parse(text, loader)
        self._warn = warn
        self._anchors: dict[str, _Anchored | None] = {}  # None while its value is being read
        self._values = self._aliased = self._characters = 0
        self._deepest = 0  # within the value being read

    def documents(self) -> list[Any]:
        return [
            self._value(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if not event.anchor:
            return self._written(event, depth)
        self._anchors[event.anchor] = None
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = depth
        value = self._written(event, depth)
        self._anchors[event.anchor] = _Anchored(
            value, self._values - values, self._characters - characters, self._deepest - depth
        )
        self._deepest = max(self._deepest, deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _at(event, "* begins an alias that has no anchor: put the value in quotes")
        if (anchored := self._anchors[event.anchor]) is None:
            raise _at(event, "an alias cannot be inside the value that it stands for")
        self._aliased += anchored.values
        if self._aliased > _MAX_ALIASED:
            raise _at(event, f"aliases stand for more than {_MAX_ALIASED} values")
        self._count(event, anchored.values, anchored.characters, depth + anchored.depth)
        return anchored.value

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > _MAX_DEPTH:
            raise _at(event, _TOO_DEEP)
        if self._values > _MAX_VALUES:
            raise _at(event, _TOO_MANY)
        if self._characters > _MAX_CHARACTERS:
            raise _at(event, f"the file expands to more than {_MAX_CHARACTERS >> 20} MiB")

    def _written(self, event: Any, depth: int) -> Any:
        # A tag counts too, since a %TAG directive lets a short one stand for a long one.
        self._count(event, 1, len(getattr(event, "value", "")) + len(event.tag or ""), depth)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        if isinstance(event, yaml.MappingStartEvent):
            return self._map(depth + 1)
        if event.tag in _TYPED or (event.tag is None and not event.style):
            if _NOT_FINITE.fullmatch(event.value):
                raise _at(event, f"{event.value} is not a number that JSON can hold")
            if ":\xa0" in event.value:
                self._warn(
                    str(_at(event, "a no-break space after a colon hides a key: replace it"))
                )
            return _plain(event.value)
        return event.value

    def _map(self, depth: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        written = set()
        for event in self._until(yaml.MappingEndEvent):
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if key is None or isinstance(key, dict | list):
                raise _at(event, "a key must be a word or a number (is this a template?)")
            if key == "<<" and not getattr(event, "style", None):
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise _at(event, "<< takes a map or a list of maps")
                    entries |= merged
                continue
            key = key if isinstance(key, str) else json.dumps(key)
            if key in written:
                self._warn(str(_at(event, f"{key[:64]!r} is set again; the last wins")))
            written.add(key)
            entries[key] = value
        return entries

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event


def _at(event: Any, message: str) -> Unreadable:
    return Unreadable(f"line {event.start_mark.line + 1}: {message}")
