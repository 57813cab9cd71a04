"""The ways in which a stream's events go behind aiohttp's back.

pyproject.toml caps aiohttp's version for the sake of this module, `server_protocol.py` and
`client.py`. Run their tests before raising the cap.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from aiohttp import ClientResponse, web

_CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,5})\r\ndata: ")
# Bytes of events that are taken at once, since no pacer sees them. They last a stream for some
# seconds, so that a gateway that has fallen behind catches up on the cheap path.
MAX_BURST = 64 << 10


class CoalescedResponse(web.StreamResponse):
    """Sends its headers along with its first bytes, which saves both ends a system call."""

    _send_headers_immediately = False


def write_chunk(transport: asyncio.Transport, data: bytes) -> None:
    """Adds to a chunked response. This relies on aiohttp's writer having no buffer of its own."""
    transport.write(b"%x\r\n%b\r\n" % (len(data), data))


class EventSink(Protocol):
    relay: Callable[[bytes], bytes | None]  # gets an event's data; None leaves it to aiohttp

    def ready(self) -> bool: ...

    def send(self, frames: bytes) -> None:
        """Gets all that `relay` has returned for one read."""

    def take(self, body: bytes) -> bytes:
        """Relays what it can of events that aiohttp has read, and returns the rest."""


def intercept_events(
    response: ClientResponse, sink: EventSink | None
) -> AbstractContextManager[None]:
    """Within the block, `sink` is offered server-sent events straight from the socket."""
    transport = response.connection.transport if response.connection else None
    if sink and transport and not transport.is_closing():
        return EventInterceptor(transport, sink)
    return nullcontext()


class EventInterceptor(asyncio.Protocol):
    """Stands in for aiohttp's protocol, whose readers cost more than all else that a token needs.

    It takes only whole HTTP chunks that hold one event each, so aiohttp's parser misses nothing
    that it needs. It steps aside at the first bytes that are anything else.
    """

    __slots__ = ("_in_place", "_protocol", "_sink", "_transport")

    def __init__(self, transport: asyncio.Transport, sink: EventSink) -> None:
        protocol = transport.get_protocol()
        assert isinstance(protocol, asyncio.Protocol)
        self._protocol = protocol
        self._transport = transport
        self._sink = sink
        self._in_place = False

    def __enter__(self) -> None:
        self._transport.set_protocol(self)
        self._in_place = True

    def __exit__(self, *_: object) -> None:
        self._step_aside()

    def data_received(self, data: bytes) -> None:
        sink, at, size, frames = self._sink, 0, len(data), []
        if sink.ready():
            while at < size and at < MAX_BURST and (head := _CHUNK_HEAD.match(data, at)):
                end = head.end(1) + int(head[1], 16)
                if data[end : end + 4] != b"\n\n\r\n":
                    break
                if (frame := sink.relay(data[head.end() : end])) is None:
                    break
                frames.append(frame)
                at = end + 4
            if frames:
                sink.send(b"".join(frames))
        if at < size:
            self._step_aside().data_received(data[at:])

    def eof_received(self) -> bool | None:
        return self._step_aside().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._step_aside().connection_lost(exc)

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def _step_aside(self) -> asyncio.Protocol:
        if self._in_place:  # only once, since another request may reuse the connection
            self._in_place = False
            self._transport.set_protocol(self._protocol)
        return self._protocol
