"""Reads an HTTP body that someone else wrote, without letting it fill our memory."""

import asyncio
import io
from collections.abc import Awaitable, Callable

from aiohttp import StreamReader


class BodyTooLarge(Exception):
    def __init__(self, partial: bytes = b"") -> None:
        self.partial = partial  # exactly as much as the limit allows, if any was read


async def next_turn(_: int) -> None:
    await asyncio.sleep(0)  # reading a compressed body need never wait for the network


async def read_capped(
    content: StreamReader,
    limit: int,
    declared: int | None = None,
    on_read: Callable[[int], Awaitable[None]] = next_turn,
) -> bytes:
    """Raises BodyTooLarge past `limit` bytes, and before reading if the `declared` length is."""
    if (declared or 0) > limit:
        raise BodyTooLarge
    with io.BytesIO() as body:  # a list of tiny parts would take twenty times their size
        while part := await content.readany():
            if body.tell() + len(part) > limit:
                body.write(part[: limit - body.tell()])
                raise BodyTooLarge(body.getvalue())
            await on_read(len(part))
            body.write(part)
        return body.getvalue()
