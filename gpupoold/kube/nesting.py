"""Decodes JSON that is nested more deeply than Python can follow.

The API server stores 10,000 levels, and anyone who can write an object can put them in its
`managedFields`. One such pod would make every list and watch of pods unreadable.
"""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

_DEEPEST = 100  # far below any field that is read
_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+"?)*+(?:([\[{])|([\]}])|\Z)')


def decode_shallow(data: bytes | bytearray, wire: type[T]) -> T:
    """If it has to, reads the lists and maps past a depth of 100 as empty."""
    try:
        return msgspec.json.decode(data, type=wire)
    except RecursionError:
        kept, start, depth = [], 0, 0
        for match in _BRACKET.finditer(data):
            if match[1] and (depth := depth + 1) == _DEEPEST:
                kept.append(data[start : match.end()])
                start = len(data)
            elif match[2] and (depth := depth - 1) == _DEEPEST - 1:
                start = match.end() - 1
        return msgspec.json.decode(b"".join([*kept, data[start:]]), type=wire)
