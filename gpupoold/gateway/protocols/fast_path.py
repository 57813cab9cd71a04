"""Rewrites vLLM's commonest event, a piece of text, without decoding its JSON.

Within a stream such events differ only in their text and their token count. Any other event, or
one that is spelled any other way, takes the general path in `stream.py`.
"""

import re
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

_MAX_SIZE = 4096
# A field that we read could come again as null, and the later one would count.
_NULLS = rb'(?:,"(?!(?:content|text|delta|index|usage|(?:prompt|completion)_tokens)")\w+":null)*'
_TEXT = rb'"([^"\\\x00-\x1f]+)"'
_COUNT = rb"(?:0|[1-9]\d{0,8})"
_REST = re.compile(
    rb'("choices":\[\{"index":0,(?:"delta":\{"content":%b%b\}|"text":%b)%b\}\])'
    rb'(?:,"usage":\{"prompt_tokens":%b,"total_tokens":%b,"completion_tokens":(%b)%b'
    rb'(?:,"completion_tokens_details":\{"reasoning_tokens":%b\})?\})?(%b)\}'
    % (_TEXT, _NULLS, _TEXT, _NULLS, _COUNT, _COUNT, _COUNT, _NULLS, _COUNT, _NULLS)
)


@attrs.frozen
class FastPath:
    _head: bytes  # all that precedes the choices, as the engine writes it
    _tail: bytes  # the null fields that end the event
    _frame_head: bytes  # both, as the client gets them

    @classmethod
    def from_event(cls, data: bytes, rewritten: Mapping[str, Any]) -> "FastPath | None":
        """Takes an event that the general path has read, and the fields that it made of it."""
        at = data.find(b'"choices":')
        others = {key: value for key, value in rewritten.items() if key != "choices"}
        if len(data) > _MAX_SIZE or not (others and (match := _REST.fullmatch(data, at))):
            return None
        head = msgspec.json.encode(others)[:-1].replace(b"\n", b" ")
        return cls(data[:at], match[5], b"data: %b," % head)

    def read(self, data: bytes) -> tuple[str, int | None, bytes] | None:
        """The text, the engine's count of tokens so far, and the client's frame."""
        if len(data) > _MAX_SIZE:
            return None
        if data.startswith(self._head) and (match := _REST.fullmatch(data, len(self._head))):
            choices, content, text, count, tail = match.groups()
            if tail != self._tail:
                return None
            try:
                decoded = (content or text).decode()
            except UnicodeDecodeError:
                return None
            return decoded, int(count) if count else None, self._frame_head + choices + b"}\n\n"
        return None
