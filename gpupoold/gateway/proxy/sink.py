"""Takes most of a stream's tokens from socket to socket, without waking the request's task."""

import asyncio
from collections.abc import Callable

import attrs

from gpupoold.gateway.protocols.translation import Translation
from gpupoold.gateway.proxy.attempt import Attempt
from gpupoold.net.aiohttp_internals import write_chunk


@attrs.define
class Sink:
    """It runs for each token, where every call and every object that it touches counts."""

    relay: Callable[[bytes], bytes | None]
    _attempt: Attempt
    _client: asyncio.Transport
    _translation: Translation | None
    has_sent: bool = False  # since the last tick

    def ready(self) -> bool:
        """The task must see to a client that is slow or has gone, and to a move."""
        client = self._client
        blocked = client.get_write_buffer_size() or client.is_closing()
        return not (blocked or self._attempt.upstream.draining)

    def take(self, body: bytes) -> bytes:
        at, frames = 0, []
        while body.startswith(b"data: ", at) and (end := body.find(b"\n\n", at)) >= 0:
            if self._client.is_closing() or (frame := self.relay(body[at + 6 : end])) is None:
                break
            frames.append(frame)
            at = end + 2
        if frames:
            self.send(b"".join(frames))
        return body[at:]

    def send(self, frames: bytes) -> None:
        self._attempt.idle, self.has_sent = 0, True
        if out := self._translation.events(frames) if self._translation else frames:
            write_chunk(self._client, out)
