"""YAML as kubectl reads it.

PyYAML's own loaders differ from it: they make 1080 of `18:00`, a date of `2027-03-01`, and
strings of `y` and `1e3`. So only its parser is used, and plain scalars are typed here.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

_MAX_DEPTH = 64
_MAX_VALUES = 1_000_000  # with aliases expanded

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
_TYPED = {f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float", "null")}
_HINTS = {  # for common mistakes that PyYAML's messages do not name
    r"^ *\t": "indent with spaces, not tabs",
    "\xa0": "replace the no-break space near it",
    "^```": "remove the Markdown fence",
}


class Unreadable(ValueError):
    pass


def parse_documents(text: str, warn: Callable[[str], None]) -> list[Any]:
    try:
        documents = _Builder(text, warn).documents()
    except yaml.YAMLError as error:
        # Some JSON is not YAML, such as concatenated objects or escaped emoji.
        documents = _json_stream(text)
        if not documents:
            raise Unreadable(_explain(error, text)) from None
    return [document for document in documents if document is not None]


def _json_stream(text: str) -> list[Any]:
    documents, rest = [], text.strip()
    try:
        while rest.startswith("{"):
            document, end = json.JSONDecoder().raw_decode(rest)
            documents.append(document)
            rest = rest[end:].lstrip()
    except (ValueError, RecursionError):
        return []
    return [] if rest else documents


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


class _Builder:
    def __init__(self, text: str, warn: Callable[[str], None]) -> None:
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        self._events: Iterator[Any] = yaml.parse(text, loader)
        self._warn = warn
        self._anchors: dict[str, tuple[Any, int]] = {}  # the value, and how many it holds
        self._values = 0

    def documents(self) -> list[Any]:
        return [
            self._value(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]

    def _value(self, event: Any, depth: int) -> Any:
        before = self._values
        self._values += 1
        if depth > _MAX_DEPTH:
            raise _at(event, f"is nested more than {_MAX_DEPTH} deep")
        if self._values > _MAX_VALUES:
            raise _at(event, f"the file holds more than {_MAX_VALUES} values")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _at(event, "* begins an alias that has no anchor: put the value in quotes")
            value, size = self._anchors[event.anchor]
            self._values += size
            return value
        if isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._map(depth + 1)
        elif event.tag in _TYPED or (event.tag is None and not event.style):
            if _NOT_FINITE.fullmatch(event.value):
                raise _at(event, f"{event.value} is not a number that JSON can hold")
            value = _plain(event.value)
        else:
            value = event.value
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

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
                self._warn(f"line {event.start_mark.line + 1}: {key!r} is set again; the last wins")
            written.add(key)
            entries[key] = value
        return entries

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event


def _at(event: Any, message: str) -> Unreadable:
    return Unreadable(f"line {event.start_mark.line + 1}: {message}")
