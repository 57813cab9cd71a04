"""Hashes ever longer starts of a prompt, so that requests that share one can be told."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any
from zlib import crc32

from gpupoold.api import Json
from gpupoold.gateway.protocols.encoded import encode

# From the shortest start to the longest. Each has its length above its checksum's bits. Unlike
# Python's hash, a checksum is the same in every process. A collision costs only a cache miss.
Prefix = tuple[int, ...]
CHECKSUM_BITS = 32

_LEAST = 64  # bytes: about one of vLLM's blocks, and it caches only whole ones
_MOST = 256 << 10
_MOST_ITEMS = 64  # messages, and parts of one
_STEP = 128
_SYSTEM_ROLES = ("system", "developer")


def _cuts() -> Iterator[int]:
    """An eighth apart, so that a long prompt needs few."""
    cut = _STEP
    while cut < _MOST:
        yield cut
        cut += max(_STEP, cut // 8)


_CUTS = tuple(_cuts())


def prefix_of(body: Json) -> Prefix:
    """Takes any JSON. A chat's shortest start already reaches past its system prompt."""
    system, turns = _texts(body)
    named, text = _text(body.get("prompt_cache_key")), memoryview(b"".join(turns))
    if not named and len(system) + len(text) < _LEAST:
        return ()
    checksum = crc32(named, crc32(_text(body.get("cache_salt"))))
    prefix = [checksum] if named else []
    checksum, start = crc32(system, checksum), 0
    # The first turn's end is a cut too, or a short one would be hashed along with its answer.
    ends = {len(turns[0]) if turns else 0, len(text)}
    for cut in sorted(ends.union(takewhile(len(text).__gt__, _CUTS))):
        checksum, start = crc32(text[start:cut], checksum), cut
        prefix.append(cut << CHECKSUM_BITS | checksum)
    return tuple(prefix)


def _texts(body: Json) -> tuple[bytes, list[bytes]]:
    """What comes before the user's first message, and each message from there on."""
    if not isinstance(messages := body.get("messages"), list):
        return b"", [_text(body.get("prompt"))]
    system: list[bytes] = []
    turns: list[bytes] = []
    room = _MOST
    for message in messages[:_MOST_ITEMS]:
        if not isinstance(message, dict):
            break
        text = _text(message.get("content"))
        if not turns and message.get("role") in _SYSTEM_ROLES:
            system.append(text)
        else:
            turns.append(text[:room])
            if (room := room - len(text)) <= 0:
                break
    return b"".join(system), turns


def _text(content: Any) -> bytes:
    """The same for a string as for one text part, since clients change between the two."""
    if isinstance(content, str):
        return content[:_MOST].encode()
    if not (content and isinstance(content, list)):
        return b""
    if isinstance(content[0], int):  # token ids
        return encode(content[: _MOST // 8])[:-1]
    return b"".join(map(_part, content[:_MOST_ITEMS]))


def _part(part: Any) -> bytes:
    text = part.get("text") if isinstance(part, dict) else part
    return _text(text) if isinstance(text, str) else encode(part)[:_MOST]
