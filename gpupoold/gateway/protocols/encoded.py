"""Edits JSON that stays encoded, so that a retry or a move costs the same for any body."""

import re
from collections.abc import Iterable, Mapping

import attrs
import msgspec

from gpupoold.api import Json

Pieces = list[bytes | memoryview]  # joined, they are one JSON value
_FALSY = re.compile(rb'|null|false|-?0(?:\.0)?|""|\[\s*+\]|\{\s*+\}')
encode = msgspec.json.Encoder().encode


@attrs.frozen
class EncodedObject:
    fields: Mapping[str, bytes]  # those that may change
    _others: bytes

    @classmethod
    def of(cls, value: Json, changing: Iterable[str]) -> "EncodedObject":
        """Takes the `changing` fields out of `value`."""
        fields = {name: encode(value.pop(name)) for name in changing if name in value}
        return cls(fields, encode(value))

    @property
    def size(self) -> int:
        return len(self._others) + sum(map(len, self.fields.values()))

    def pieces(self, changes: Mapping[str, Pieces]) -> Pieces:
        pieces: Pieces = [memoryview(self._others)[:-1]]
        comma = b"" if self._others == b"{}" else b","
        for name in {**self.fields, **changes}:
            pieces.append(b'%b"%b":' % (comma, name.encode()))
            pieces += changes.get(name) or [self.fields[name]]
            comma = b","
        return [*pieces, b"}"]


def extend_last_string(value: bytes, text: str, then: bytes = b"") -> Pieces:
    """Adds `text` to the last string within `value`, and puts `then` straight after that."""
    end, view = value.rindex(b'"'), memoryview(value)
    return [view[:end], memoryview(encode(text))[1:], then, view[end + 1 :]]


def is_truthy(value: bytes | msgspec.Raw) -> bool:
    """An empty `value` stands for a field that is absent."""
    return not _FALSY.fullmatch(value)
