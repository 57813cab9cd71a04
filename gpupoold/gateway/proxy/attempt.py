"""One HTTP request to one upstream."""

import asyncio
import io
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
from yarl import URL

from gpupoold.gateway.errors import (
    MAX_ERROR,
    Busy,
    NoRoute,
    Unavailable,
    Unreachable,
    UpstreamError,
    engine_error,
    invalid,
)
from gpupoold.gateway.pacer import READ, Pacer, cost_of_copying
from gpupoold.gateway.protocols.base import cost_of_parsing
from gpupoold.gateway.protocols.encoded import Pieces
from gpupoold.gateway.protocols.sse import EventParser
from gpupoold.gateway.routing.upstream import Upstream, load_of
from gpupoold.net.aiohttp_internals import MAX_BURST, EventSink, intercept_events
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.net.client import FAILURES, cause_of
from gpupoold.settings.proxy import proxy_for

# A gateway serves a request with this header from its own replicas or not at all.
FALLBACK_HEADER = "X-Gpupoold-Fallback"

_BAD_REQUEST = (400, 413, 422)  # every upstream would say the same
# vLLM has only the routes that its model can serve. Its 404 for an unknown model is different.
_NO_ROUTE = b'{"detail":"Not Found"}'
SMALL = 16 << 10  # bytes of a stream that are read at once, and of an event that needs no worker
_COST_OF_A_LINE = 4
_LAST_BYTES = 0.1  # seconds for the end of a body after [DONE], which lets us reuse the connection
_SOCKET_READ = 256 << 10  # the most that one read or write of a socket moves


class Move(Exception):
    """The upstream is still answering, but the request should go to another."""


class Attempt:
    def __init__(
        self, upstream: Upstream, size: int, shielded: bool, pacer: Pacer, is_batch: bool = False
    ) -> None:
        """A `shielded` attempt survives an interruption even before its reply has begun."""
        self.upstream = upstream
        self.shielded = shielded
        self.reply = io.BytesIO()  # if it is not streamed
        self.events: deque[bytes] = deque()  # each stays here until it has been dealt with
        self.idle = 0.0  # seconds, counted in ticks so that a pause of the gateway adds nothing
        self.worked = False  # the upstream has spent time on it
        self.accepted = False  # its reply is the one that the client gets
        self._pacer = pacer
        self._parser = EventParser()
        self._unparsed = b""
        self.bytes_read = 0
        self._load = 0 if is_batch else load_of(size)  # batch work steers no other request
        self._response: aiohttp.ClientResponse | None = None
        self._sending: asyncio.Task[None] | None = None
        self._timeout: asyncio.Timeout | None = None
        self._cause: Exception | None = None
        if is_batch:
            upstream.occupancy.batch[self.give_way] = None
        else:
            upstream.load += self._load
            upstream.last_used = time.monotonic()
            upstream.occupancy.interactive += 1

    @property
    def size(self) -> int:
        """About how many bytes of the reply it holds, with those that aiohttp has read ahead."""
        if not (response := self._response):
            return 0
        ahead = self._read_ahead + len(self._unparsed)
        transport = response.connection and response.connection.transport
        if transport and not (transport.is_closing() or transport.is_reading()):
            ahead += _SOCKET_READ  # aiohttp's parser may have stopped early in one
        return ahead + self.reply.tell() + self._parser.size + sum(map(len, self.events))

    @property
    def _read_ahead(self) -> int:
        return self._response.content.total_bytes - self.bytes_read if self._response else 0

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Raises what `interrupt` is given. No bytes are lost, so the attempt can go on later."""
        try:
            async with asyncio.timeout(None) as self._timeout:
                yield
        except TimeoutError:
            raise self._cause or UpstreamError("timed out") from None
        finally:
            self._timeout = self._cause = None

    def interrupt(self, cause: Exception) -> None:
        if self._timeout and not self._cause:
            self._cause = cause
            self._timeout.reschedule(0)

    def give_way(self) -> None:
        """Unless its reply has begun: that of a batch request is then complete."""
        if not self.accepted:
            self.interrupt(Move())

    async def send(
        self, session: aiohttp.ClientSession, route: str, body: Pieces, headers: dict[str, str]
    ) -> None:
        if self.shielded:
            self._sending = self._sending or asyncio.create_task(
                self._post(session, route, body, headers)
            )
            await asyncio.shield(self._sending)
        else:  # a task would delay the first token by some turns of the loop
            await self._post(session, route, body, headers)

    async def _post(
        self, session: aiohttp.ClientSession, route: str, body: Pieces, headers: dict[str, str]
    ) -> None:
        upstream = self.upstream
        headers = {**headers, "Accept-Encoding": "identity"}
        if not upstream.is_replica:
            headers[FALLBACK_HEADER] = "1"
        if key := upstream.key():
            headers["Authorization"] = f"Bearer {key}"
        url = upstream.url_of(route)
        proxy = None if upstream.is_replica else proxy_for(url)
        size = sum(map(len, body))
        headers["Content-Length"] = str(size)
        try:
            self._response = response = await session.post(
                url,
                data=b"".join(body) if size <= 2 * SMALL else _slices(body, self._pacer),
                headers=headers,
                allow_redirects=False,
                proxy=proxy,
                read_bufsize=SMALL,
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(cause_of(error)) from None
        except (aiohttp.ClientError, OSError):
            raise UpstreamError("the connection broke") from None
        except ValueError:
            raise Unreachable("cannot connect: its address is not valid") from None
        if (status := response.status) == 200:
            return
        if status in _BAD_REQUEST:
            raise engine_error(status, await self._error_body(response))
        if upstream.is_replica and status == 501:
            raise engine_error(400, await self._error_body(response))
        if upstream.is_replica and status == 404 and await self._error_body(response) == _NO_ROUTE:
            raise invalid("model", f"does not serve {URL(url).path}")
        if status in (404, 405) and not route.endswith("completions"):
            raise NoRoute(f"status {status}")
        failure = Busy if status in (429, 503) else UpstreamError if status >= 500 else Unavailable
        raise failure(f"status {status}")

    async def _error_body(self, response: aiohttp.ClientResponse) -> bytes:
        try:
            body = await read_capped(response.content, MAX_ERROR)
        except BodyTooLarge as error:
            body = error.partial
        except FAILURES:
            raise UpstreamError("the connection broke") from None
        await self._pacer.admit(len(body) // 4)  # for decoding it
        return body

    async def read(self, most: int = SMALL) -> bytes:
        """The next bytes of the body, or none at its end."""
        assert self._response
        try:
            data = await self._response.content.read(most)
        except FAILURES:
            raise UpstreamError("the connection broke") from None
        self.bytes_read += len(data)
        return data

    async def read_reply(self) -> bool:
        """Adds to `reply`, and returns whether there may be more."""
        size = self.reply.write(await self.read(_SOCKET_READ))
        self.idle, self.upstream.heard = 0, True
        await self._pacer.admit(READ if self._read_ahead else cost_of_copying(size))
        return bool(size)

    async def read_events(self, sink: EventSink | None = None) -> None:
        """Adds any to `events`. While this waits, `sink` may take earlier ones off the socket."""
        assert self._response
        sink = sink if self._parser.between_events and self.upstream.is_replica else None
        # Tokens may have come while this waited for its turn. If they waited too, more would come,
        # and the stream would never get back to the sink.
        if sink and self._read_ahead and not self._unparsed:
            self._unparsed = sink.take(await self.read(MAX_BURST))
        if not self._unparsed:
            with intercept_events(self._response, None if self._read_ahead else sink):
                self._unparsed = await self.read()
        if not self._unparsed:
            raise UpstreamError("the stream ended early")
        # This covers decoding the small events too, and the start of one that the parser holds.
        chunk = self._unparsed[:SMALL]
        cost = cost_of_parsing(chunk) + _COST_OF_A_LINE * chunk.count(b"\n")
        cost += min(self._parser.size, SMALL) // 2
        await self._pacer.admit(cost + (READ if self._read_ahead else 0))
        self._unparsed = self._unparsed[SMALL:]
        if events := self._parser.feed(chunk):
            self.idle, self.worked = 0, True
            self.events += events

    async def read_end(self) -> None:
        if self._response and not self._response.content.is_eof():
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_BYTES):
                    await self.read()

    def close(self) -> None:
        """Hangs up on an unfinished reply, which makes the engine drop the request."""
        occupancy = self.upstream.occupancy
        if self._load:
            occupancy.interactive -= 1
            occupancy.interactive_at = time.monotonic()
        else:
            occupancy.batch.pop(self.give_way, None)
        self.upstream.load -= self._load
        self._load = 0
        if self._sending and not self._sending.cancel() and not self._sending.cancelled():
            self._sending.exception()  # or asyncio logs that it was never retrieved
        if self._response:
            self._response.close()
        # Whatever still refers to this attempt, its buffers are not counted any more.
        self._response = self._sending = None
        self._parser, self.reply, self._unparsed = EventParser(), io.BytesIO(), b""
        self.events.clear()


async def _slices(body: Pieces, pacer: Pacer) -> AsyncIterator[memoryview]:
    """Given the whole body, aiohttp would copy it, and keep the copy until the engine took it."""
    while body:
        piece = memoryview(body.pop(0))
        for at in range(0, len(piece), _SOCKET_READ):
            await pacer.admit(cost_of_copying(len(part := piece[at : at + _SOCKET_READ])))
            yield part
