"""Writes the response to one client, which may be slow."""

import asyncio
import time

from aiohttp import web

_MAX_UNSENT = 64 << 10
_POLL = 0.02
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Downstream:
    """Raises ConnectionError once the client has gone, or has read nothing for `timeout`."""

    def __init__(self, request: web.Request, stream: bool, timeout: float) -> None:
        if not request.transport:
            raise ConnectionResetError
        self.response = web.StreamResponse(
            headers=_STREAM_HEADERS if stream else {"Content-Type": "application/json"}
        )
        self.first_byte_at: float | None = None
        self.blocked = False
        self._chunking = False
        self._request = request
        self.transport = request.transport
        self._timeout = timeout
        # aiohttp's own wait for a slow reader does not survive being interrupted, and a move must
        # interrupt it. So we raise its limit out of reach, and `write` does the waiting.
        self.transport.set_write_buffer_limits(high=1 << 30)

    async def write(self, data: bytes) -> None:
        """Nothing is read upstream while this waits, so a slow client costs us no memory."""
        if first := self.first_byte_at is None:
            self.first_byte_at = time.monotonic()
            await self.response.prepare(self._request)
            self._chunking = self.response.headers.get("Transfer-Encoding") == "chunked"
        await self.response.write(data)
        if first:  # uvloop sends at the end of a turn, and the first token should wait for nothing
            await asyncio.sleep(0)
        if self.transport.get_write_buffer_size() > _MAX_UNSENT:
            await self._wait_for_reader()

    def is_clear(self) -> bool:
        """Whether a chunk may be written straight to the transport."""
        transport = self.transport
        return self._chunking and not (transport.is_closing() or transport.get_write_buffer_size())

    async def write_whole(self, parts: list[bytes]) -> None:
        self.response.content_length = sum(map(len, parts))
        for part in parts:
            await self.write(part)

    async def _wait_for_reader(self) -> None:
        self.blocked = True
        try:
            least, since = self.transport.get_write_buffer_size(), time.monotonic()
            while (unsent := self.transport.get_write_buffer_size()) > _MAX_UNSENT:
                if unsent < least:
                    least, since = unsent, time.monotonic()
                elif time.monotonic() - since > self._timeout:
                    self.transport.abort()
                    raise ConnectionResetError
                await asyncio.sleep(_POLL)
        finally:
            self.blocked = False
