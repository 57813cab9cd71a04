"""aiohttp's side of a client's connection, with bounds on what that can hold and for how long.

Like `aiohttp_internals.py`, it uses aiohttp's private parts.
"""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from aiohttp import StreamReader, hdrs, web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.streams import EMPTY_PAYLOAD
from aiohttp.web_protocol import _ErrInfo

from gpupoold.net.bad_requests import MAX_HEADERS, TOO_LARGE, UNKNOWN_EXPECT, explain
from gpupoold.net.connections import Connections

HEADERS_TIMEOUT = 10.0
# A load balancer that reuses a connection just as we close it fails a request. So this is longer
# than theirs, of which Google's 600 s is the longest default.
KEEPALIVE_TIMEOUT = 620.0
_READ_AHEAD = 32 << 10  # aiohttp inflates a body this far, and twice more, before anyone reads it


class _Refused(Exception):
    """Its arguments are a status and a cause."""


class ServerProtocol(web.RequestHandler):
    def __init__(self, server: web.Server, connections: Connections, client: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(server, loop=loop, read_bufsize=_READ_AHEAD, **server._kwargs)
        self._connections = connections
        self._client = client
        self._wire: asyncio.Transport | None = None  # aiohttp forgets it before it has closed
        self._serving = False  # from a request's last header until its answer is written
        self._headers_due = False
        self._message: RawRequestMessage | _ErrInfo | None = None
        self._body: StreamReader = EMPTY_PAYLOAD
        self._headers_size = 0  # of the latest request, which aiohttp keeps until the next
        self._ahead = 0  # bytes that have come since: unfinished headers, or pipelined requests

    def expect_headers(self) -> None:
        if not self._headers_due:
            self._headers_due = True
            self._connections.mark_idle(self, HEADERS_TIMEOUT)

    def skip_turn(self) -> None:
        if (wire := self.transport) and not wire.is_closing() and wire.is_reading():
            wire.pause_reading()
            asyncio.get_running_loop().call_soon(_resume, wire)

    def abort(self) -> None:
        self._stop_parsing()
        if self._wire:
            self._wire.abort()
        else:  # the event loop has the socket, for a TLS handshake
            with suppress(OSError):
                self._client.shutdown(socket.SHUT_RDWR)

    def _stop_parsing(self) -> None:
        self._close = True
        self._parser = None  # which frees what it holds

    def connection_made(self, transport: Any) -> None:
        self._wire = transport
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._close or self._force_close:
            return
        body, was_idle = self._body, not self._serving
        before = _received(body)
        super().data_received(data)
        if gained := _received(body) - before:
            self._ahead = max(0, len(data) - gained) if body.is_eof() else 0
        else:
            self._ahead += len(data)
        self._review()
        if was_idle:
            self._connections.take_in(max(len(data), self._body.total_bytes))

    def _review(self) -> None:
        queue = self._messages
        if not self._serving:
            if not queue and self._ahead > MAX_HEADERS:
                queue.append(_refusal(*TOO_LARGE))
                if self._waiter and not self._waiter.done():
                    self._waiter.set_result(None)
            if queue:
                self._begin()
            elif self._ahead:
                self.expect_headers()
        if self._serving and (queue or self._ahead > MAX_HEADERS):
            self._limit_pipelining()
        self._connections.hold(self, self._headers_size + self._ahead)

    def _begin(self) -> None:
        message, body = self._messages[0]
        if not isinstance(message, _ErrInfo):
            self._headers_size = _size(message)
            ahead = self._ahead - self._headers_size - _received(body)
            self._ahead = max(0, ahead) if body.is_eof() else 0
            if self._headers_size > MAX_HEADERS:
                self._messages[0] = _refusal(*TOO_LARGE)
            elif message.headers.get(hdrs.EXPECT, "").lower() not in ("", "100-continue"):
                self._messages[0] = _refusal(*UNKNOWN_EXPECT)
        self._message, self._body = self._messages[0]
        self._serving, self._headers_due = True, False
        self._connections.mark_busy(self)
        self._close = isinstance(self._message, _ErrInfo)

    def _limit_pipelining(self) -> None:
        """Past the limit, the request in progress is the last. Clients send the others again."""
        queue = self._messages
        later = [message for message, _ in queue if message is not self._message]
        if not self._body.is_eof():
            if later or self._ahead > MAX_HEADERS:  # a broken chunk, or endless trailers
                self._body.set_exception(web.RequestPayloadError())
                self._close = True
        elif self._ahead > MAX_HEADERS or any(getattr(m, "compression", None) for m in later):
            self._close = True
        if self._close:
            for _ in later:
                queue.pop()

    async def start(self) -> None:
        try:
            await super().start()
        finally:  # the transport stays open until the client has read all that was written
            self._connections.mark_idle(self, KEEPALIVE_TIMEOUT)

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        self._connections.mark_idle(self, KEEPALIVE_TIMEOUT)
        # So a client with no key gets one request on a connection, and its body is not inflated.
        if self._close or 400 <= resp.status < 500 or not self._body.is_eof():
            self._stop_parsing()
            resp.force_close()
        if self.transport:  # a handler may have raised them, and the next answers would pile up
            self.transport.set_write_buffer_limits()
        result = await super().finish_response(request, resp, start_time)
        if self.transport and not self._close:
            self._serving, self._body = False, EMPTY_PAYLOAD
            self._review()
        return result

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, _Refused) and message is None:  # a handler has failed
            return super().handle_error(request, status, exc)
        status, cause = exc.args if isinstance(exc, _Refused) else explain(message or "")
        self._connections.warn("refused a request", cause, client=request.remote)
        return web.Response(status=status, text=f"{cause}\n")

    def log_exception(self, *args: Any, **options: Any) -> None:
        error = options.get("exc_info")
        # A body that cannot be decoded raises again when aiohttp reads on after the answer.
        if isinstance(error, web.RequestPayloadError | HttpProcessingError):
            return
        if self._connections.warn("a handler failed", type(error).__name__):
            super().log_exception(*args, **options)


def _resume(transport: asyncio.Transport) -> None:
    if not transport.is_closing():
        transport.resume_reading()


def _refusal(status: int, cause: str) -> tuple[_ErrInfo, StreamReader]:
    return _ErrInfo(status, _Refused(status, cause), cause), EMPTY_PAYLOAD


def _received(body: StreamReader) -> int:
    return 0 if body is EMPTY_PAYLOAD else body.total_raw_bytes


def _size(message: RawRequestMessage) -> int:
    """As it was sent, if with the usual spaces."""
    fields = sum([len(name) + len(value) + 4 for name, value in message.raw_headers])
    return len(message.method) + len(message.path) + len("  HTTP/1.1\r\n\r\n") + fields
