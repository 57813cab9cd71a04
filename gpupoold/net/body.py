"""Reads an HTTP body that someone else wrote, without letting it fill our memory."""

from collections.abc import Callable

from aiohttp import StreamReader


class BodyTooLarge(Exception):
    def __init__(self, partial: bytes = b"") -> None:
        self.partial = partial


async def read_capped(
    content: StreamReader,
    limit: int,
    declared: int | None = None,
    on_read: Callable[[int], None] = lambda _: None,
) -> bytes:
    """Raises BodyTooLarge past `limit` bytes, and before reading if the `declared` length is."""
    if (declared or 0) > limit:
        raise BodyTooLarge
    parts, size = [], 0
    while size <= limit and (part := await content.readany()):
        on_read(len(part))
        parts.append(part)
        size += len(part)
    if size > limit:
        raise BodyTooLarge(b"".join(parts))
    return b"".join(parts)
