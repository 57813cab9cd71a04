"""One request to one upstream."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import aiohttp

from gpupoold.gateway.ask import Route
from gpupoold.gateway.errors import Broken, Refusal, Unavailable, Unreachable, invalid
from gpupoold.gateway.events import EventParser
from gpupoold.gateway.tap import Sink, Tap
from gpupoold.gateway.targets import Target
from gpupoold.settings.proxy import proxy_for

# Marks a request to a fallback. A gateway serves such a request itself or not at all.
FALLBACK_HEADER = "X-Gpupoold-Fallback"

_ABOUT_THE_REQUEST = (400, 413, 422)  # every upstream would say the same
# vLLM has only the routes that its model can serve. Its 404 for another model reads otherwise.
_NO_ROUTE = b'{"detail":"Not Found"}'
_MAX_ERROR = 64 << 10
_BYTES_PER_WORK = 16 << 10  # a prompt of this size weighs as much as one more request


class Leave(Exception):
    """The upstream is still answering, but the request should move."""


class Leg:
    def __init__(self, target: Target, size: int, resumable: bool) -> None:
        """A `resumable` leg outlives an interruption even before its reply has begun."""
        self.target = target
        self.resumable = resumable
        self.parts: list[bytes] = []  # so far, of a reply that is not streamed
        self.silence = 0.0  # added to by the watchdog's ticks, which a pause of ours cannot inflate
        self.worked = False  # the upstream has spent time on it
        self.accepted = False  # its events are the ones that the client is given
        self.closed = False
        self._parser = EventParser()
        self._work = 1 + size // _BYTES_PER_WORK
        self._response: aiohttp.ClientResponse | None = None
        self._opening: asyncio.Task[None] | None = None
        self._alarm: asyncio.Timeout | None = None
        self._cause: Exception | None = None
        target.work += self._work

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """An interruption loses no bytes, so the leg can be taken up again."""
        self._cause = None
        try:
            async with asyncio.timeout(None) as self._alarm:
                yield
        except TimeoutError:
            raise self._cause or Broken("timed out") from None
        finally:
            self._alarm = None

    def interrupt(self, cause: Exception) -> None:
        if self._alarm and not self._cause:
            self._cause = cause
            self._alarm.reschedule(0)

    async def open(self, session: aiohttp.ClientSession, route: Route, body: bytes) -> None:
        if self.resumable:
            self._opening = self._opening or asyncio.create_task(self._post(session, route, body))
            await asyncio.shield(self._opening)
        else:  # a task would cost the first token some turns of the loop
            await self._post(session, route, body)

    async def _post(self, session: aiohttp.ClientSession, route: Route, body: bytes) -> None:
        """None of the client's headers go along, so neither does its key."""
        target = self.target
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if not target.is_replica:
            headers[FALLBACK_HEADER] = "1"
        if key := target.key():
            headers["Authorization"] = f"Bearer {key}"
        base, mark, query = target.url.partition("?")
        url = f"{base.rstrip('/')}/{route}{mark}{query}"
        proxy = None if target.is_replica else proxy_for(url)
        try:
            response = await session.post(
                url, data=body, headers=headers, allow_redirects=False, proxy=proxy
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(f"cannot connect: {error}") from None
        except (aiohttp.ClientError, OSError):
            raise Broken("the connection broke") from None
        self._response = response
        if (status := response.status) == 200:
            return
        if status in _ABOUT_THE_REQUEST:
            raise Refusal.relayed(status, await self._error())
        if target.is_replica and status == 501:
            raise Refusal.relayed(400, await self._error())
        if target.is_replica and status == 404 and await self._error() == _NO_ROUTE:
            raise invalid("model", f"does not serve /v1/{route}")
        raise (Broken if status >= 500 and status != 503 else Unavailable)(f"status {status}")

    async def _error(self) -> bytes:
        said = b""
        while len(said) < _MAX_ERROR and (more := await self.read()):
            said += more
        return said

    async def read(self) -> bytes:
        """Empty at the end of the body."""
        assert self._response
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, RuntimeError):
            raise Broken("the connection broke") from None

    async def events(self, sink: Sink | None = None) -> list[bytes]:
        """The next ones. Those that `sink` takes in the meantime come before them."""
        while True:
            with self._tap(sink):
                chunk = await self.read()
            if not chunk:
                raise Broken("the stream ended early")
            if events := self._parser.feed(chunk):
                self.silence, self.worked = 0, True
                return events

    def _tap(self, sink: Sink | None) -> AbstractContextManager[None]:
        connection = self._response.connection if self._response else None
        transport = connection.transport if connection else None
        clear = self.target.is_replica and self._parser.between_events
        if sink and clear and transport and not transport.is_closing():
            return Tap(transport, sink)
        return nullcontext()

    def close(self) -> None:
        """Hangs up on a reply that is not finished, which makes the engine drop the request."""
        if not self.closed:
            self.closed = True
            self.target.work -= self._work
            if self._opening and not self._opening.cancel() and not self._opening.cancelled():
                self._opening.exception()  # or asyncio would log it as overlooked
            if self._response:
                self._response.close()
