"""Reads the objects within a request, so that every error names its field."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from gpupoold.api import Json
from gpupoold.gateway.errors import RequestError, invalid
from gpupoold.gateway.protocols.base import field
from gpupoold.gateway.protocols.media import has_remote_media, remote_media

MAX_OBJECTS = 100_000  # in all of a request's lists, which bounds the work of translating it


@attrs.define
class Fields:
    values: Json
    _path: str = ""  # with its last dot
    _objects: Iterator[int] = attrs.field(factory=itertools.count)  # those read so far

    def get(self, name: str, kind: type) -> Any:
        return field(self.values, name, kind, self._path)

    def required(self, name: str, kind: type = str) -> Any:
        if (value := self.get(name, kind)) is None:
            raise self.invalid(name, "is required")
        return value

    def one_of(self, name: str, *choices: str, default: str | None = None) -> str:
        if (value := self.get(name, str) or default) not in choices:
            raise self.invalid(name, f"must be one of {', '.join(choices)}")
        return str(value)

    def object(self, name: str) -> "Fields":
        """An empty one if it is absent."""
        return Fields(self.get(name, dict) or {}, f"{self._path}{name}.", self._objects)

    def each(self, name: str) -> Iterator["Fields"]:
        for index, item in enumerate(self.get(name, list) or ()):
            if next(self._objects) == MAX_OBJECTS:
                raise self.invalid(name, f"takes the request past {MAX_OBJECTS} items in its lists")
            if type(item) is not dict:
                raise self.invalid(f"{name}[{index}]", "must be an object")
            yield Fields(item, f"{self._path}{name}[{index}].", self._objects)

    def content(self, name: str, text_type: str) -> Iterator["Fields"]:
        """A string stands for a list of one part."""
        if type(text := self.values.get(name)) is str:
            return iter([Fields({"type": text_type, "text": text})])
        if text is not None and type(text) is not list:
            raise self.invalid(name, "must be a string or a list")
        return self.each(name)

    def media_url(self, name: str, allow_remote: bool) -> str:
        url: str = self.required(name)
        if not allow_remote and has_remote_media({"url": url}, is_content=True):
            raise remote_media(self._path + name)
        return url

    def present(self, *names: str) -> Json:
        return {name: self.values[name] for name in names if self.values.get(name) is not None}

    def refuse(self, reasons: Mapping[str, str]) -> None:
        """Raises if any of these fields is set."""
        for name, reason in reasons.items():
            if self.values.get(name):
                raise self.invalid(name, f"is not supported: {reason}")

    def unsupported(self, name: str, reason: str) -> RequestError:
        """For a value that the API has, and chat has not."""
        return self.invalid(name, f"cannot be {self.required(name)[:64]!r}: {reason}")

    def invalid(self, name: str, cause: str) -> RequestError:
        return invalid(self._path + name, cause)
