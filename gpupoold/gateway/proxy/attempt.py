"""One HTTP request to one upstream."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from gpupoold.gateway.errors import Unavailable, Unreachable, UpstreamError, engine_error, invalid
from gpupoold.gateway.protocols.sse import EventParser
from gpupoold.gateway.routing.upstream import Upstream
from gpupoold.net.aiohttp_internals import EventSink, intercept_events
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.settings.proxy import proxy_for

# A gateway serves a request with this header from its own replicas or not at all.
FALLBACK_HEADER = "X-Gpupoold-Fallback"

_BAD_REQUEST = (400, 413, 422)  # every upstream would say the same
# vLLM has only the routes that its model can serve. Its 404 for an unknown model is different.
_NO_ROUTE = b'{"detail":"Not Found"}'
_MAX_ERROR = 64 << 10
_BYTES_PER_LOAD = 16 << 10  # a prompt of this size weighs as much as one more request
_READ_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, RuntimeError)


class Move(Exception):
    """The upstream is still answering, but the request should go to another."""


class Attempt:
    def __init__(self, upstream: Upstream, size: int, shielded: bool) -> None:
        """A `shielded` attempt survives an interruption even before its reply has begun."""
        self.upstream = upstream
        self.shielded = shielded
        self.parts: list[bytes] = []  # of a reply that is not streamed
        self.idle = 0.0  # seconds, counted in ticks so that a pause of the gateway adds nothing
        self.worked = False  # the upstream has spent time on it
        self.accepted = False  # its reply is the one that the client gets
        self._parser = EventParser()
        self._load = 1 + size // _BYTES_PER_LOAD
        self._response: aiohttp.ClientResponse | None = None
        self._sending: asyncio.Task[None] | None = None
        self._timeout: asyncio.Timeout | None = None
        self._cause: Exception | None = None
        upstream.load += self._load
        upstream.last_used = time.monotonic()

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Raises what `interrupt` is given. No bytes are lost, so the attempt can go on later."""
        self._cause = None
        try:
            async with asyncio.timeout(None) as self._timeout:
                yield
        except TimeoutError:
            raise self._cause or UpstreamError("timed out") from None
        finally:
            self._timeout = None

    def interrupt(self, cause: Exception) -> None:
        if self._timeout and not self._cause:
            self._cause = cause
            self._timeout.reschedule(0)

    async def send(self, session: aiohttp.ClientSession, route: str, body: bytes) -> None:
        if self.shielded:
            self._sending = self._sending or asyncio.create_task(self._post(session, route, body))
            await asyncio.shield(self._sending)
        else:  # a task would delay the first token by some turns of the loop
            await self._post(session, route, body)

    async def _post(self, session: aiohttp.ClientSession, route: str, body: bytes) -> None:
        """None of the client's headers are forwarded, so neither is its key."""
        upstream = self.upstream
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if not upstream.is_replica:
            headers[FALLBACK_HEADER] = "1"
        if key := upstream.key():
            headers["Authorization"] = f"Bearer {key}"
        base, mark, query = upstream.url.partition("?")
        url = f"{base.rstrip('/')}/{route}{mark}{query}"
        proxy = None if upstream.is_replica else proxy_for(url)
        try:
            self._response = response = await session.post(
                url, data=body, headers=headers, allow_redirects=False, proxy=proxy
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(f"cannot connect: {error}") from None
        except (aiohttp.ClientError, OSError):
            raise UpstreamError("the connection broke") from None
        if (status := response.status) == 200:
            return
        if status in _BAD_REQUEST:
            raise engine_error(status, await _error_body(response))
        if upstream.is_replica and status == 501:
            raise engine_error(400, await _error_body(response))
        if upstream.is_replica and status == 404 and await _error_body(response) == _NO_ROUTE:
            raise invalid("model", f"does not serve /v1/{route}")
        failure = UpstreamError if status >= 500 and status != 503 else Unavailable
        raise failure(f"status {status}")

    async def read(self) -> bytes:
        """The next bytes of the body, or none at its end."""
        assert self._response
        try:
            return await self._response.content.readany()
        except _READ_ERRORS:
            raise UpstreamError("the connection broke") from None

    async def events(self, sink: EventSink | None = None) -> list[bytes]:
        """The next events. While this waits, `sink` may take earlier ones off the socket."""
        assert self._response
        while True:
            direct = self.upstream.is_replica and self._parser.between_events
            with intercept_events(self._response, sink if direct else None):
                chunk = await self.read()
            if not chunk:
                raise UpstreamError("the stream ended early")
            if events := self._parser.feed(chunk):
                self.idle, self.worked = 0, True
                return events

    def close(self) -> None:
        """Hangs up on an unfinished reply, which makes the engine drop the request."""
        self.upstream.load -= self._load
        self._load = 0
        if self._sending and not self._sending.cancel() and not self._sending.cancelled():
            self._sending.exception()  # or asyncio logs that it was never retrieved
        if self._response:
            self._response.close()


async def _error_body(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await read_capped(response.content, _MAX_ERROR)
    except BodyTooLarge as error:
        return error.partial
    except _READ_ERRORS:
        raise UpstreamError("the connection broke") from None
