"""Writes the response to one client, which may be slow."""

import asyncio
import time

from aiohttp import web

from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.net.aiohttp_internals import CoalescedResponse

_MAX_UNSENT = 64 << 10
_SLICE = 128 << 10  # the transport keeps all of one write until the last of it is sent
_POLL = 0.02
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Downstream:
    """Raises ConnectionError once the client has gone, or has read nothing for `timeout`."""

    def __init__(
        self, http: web.Request, request: InferenceRequest, headers: dict[str, str], timeout: float
    ) -> None:
        if not http.transport:
            raise ConnectionResetError
        own = _STREAM_HEADERS if request.stream else {"Content-Type": request.reply_type}
        self.response = CoalescedResponse(headers=own | headers)
        self.first_byte_at: float | None = None
        self.blocked = False
        self._chunking = False
        self._queued = bytearray()  # here, so that an interrupted write loses nothing
        self._request = http
        self.transport = http.transport
        self._timeout = timeout
        # aiohttp's own wait for a slow reader does not survive being interrupted, and a move must
        # interrupt it. So we raise its limit out of reach, and `write` does the waiting.
        self.transport.set_write_buffer_limits(high=1 << 30)

    @property
    def size(self) -> int:
        """The bytes that the client has not taken yet."""
        return len(self._queued) + self.transport.get_write_buffer_size()

    async def write(self, data: bytes) -> None:
        """Nothing more is taken from the upstream while this waits for a slow client."""
        if len(data) <= _SLICE and not self._queued:
            if data:
                await self._write(data)
            return
        self._queued += data
        del data  # or it would be held twice while the client reads
        while self._queued:
            part = bytes(self._queued[:_SLICE])
            del self._queued[:_SLICE]
            await self._write(part)

    async def _write(self, data: bytes) -> None:
        if self.first_byte_at is None:
            self.first_byte_at = time.monotonic()
            await self.response.prepare(self._request)
            self._chunking = self.response.headers.get("Transfer-Encoding") == "chunked"
        await self.response.write(data)
        if len(data) == _SLICE:  # a long reply must not take a whole turn, however fast it is read
            await asyncio.sleep(0)
        if self.transport.get_write_buffer_size() > _MAX_UNSENT:
            await self._wait_for_reader(_MAX_UNSENT)

    @property
    def takes_chunks(self) -> bool:
        """Whether they may be written straight to the transport."""
        return self._chunking and not self._queued

    async def write_whole(self, reply: bytes) -> None:
        self.response.content_length = len(reply)
        for at in range(0, len(reply), _SLICE):
            await self._write(reply[at : at + _SLICE])

    async def finish(self) -> None:
        """Returns when nothing is left unsent, since only a request in flight is counted."""
        await self.response.write_eof()
        if self.transport.get_write_buffer_size():
            await self._wait_for_reader(0)

    async def _wait_for_reader(self, most_unsent: int) -> None:
        await asyncio.sleep(0)  # for uvloop to send what it can
        self.blocked = True
        try:
            least, since = self.transport.get_write_buffer_size(), time.monotonic()
            while (unsent := self.transport.get_write_buffer_size()) > most_unsent:
                if unsent < least:
                    least, since = unsent, time.monotonic()
                elif time.monotonic() - since > self._timeout:
                    self.transport.abort()
                    raise ConnectionResetError
                await asyncio.sleep(_POLL)
        finally:
            self.blocked = False
