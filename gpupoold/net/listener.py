"""Accepts connections in place of the event loop, which knows no limit on their number.

uvloop also accepts only one in each turn of the loop. With a thousand streams a turn takes tens of
milliseconds, so only a few dozen new clients a second would get in.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext

from gpupoold.net.connections import GRACE, Connections
from gpupoold.net.server_protocol import ServerProtocol
from gpupoold.settings.address import Address

_BACKLOG = 4096
_ACCEPT_BATCH = 256
_REPLACE_BATCH = 16  # fewer, since a closed connection keeps its descriptor for a turn or two
_LAST_HANDSHAKES = 0.5  # seconds; a client that never finishes its own must not hold up the exit


class Listener:
    def __init__(
        self,
        connections: Connections,
        protocol: Callable[[socket.socket], ServerProtocol],
        tls: SSLContext | None,
    ) -> None:
        self._connections = connections
        self._protocol = protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._sockets: list[socket.socket] = []
        self._joining: set[asyncio.Task[None]] = set()

    async def start(self, address: Address) -> Address:
        binder = await self._loop.create_server(
            asyncio.Protocol, address.host or None, address.port, start_serving=False
        )
        self._sockets = [socket.fromfd(s.fileno(), s.family, s.type) for s in binder.sockets]
        binder.close()
        for listening in self._sockets:
            listening.setblocking(False)
            listening.listen(_BACKLOG)
            self._watch(listening)
        return Address(address.host, self._sockets[0].getsockname()[1])

    async def stop(self) -> None:
        while self._sockets:
            with self._sockets.pop() as listening:
                self._loop.remove_reader(listening.fileno())
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_HANDSHAKES):
                await asyncio.gather(*self._joining)

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _pause(self, listening: socket.socket) -> None:
        """New clients wait in the kernel's backlog meanwhile."""
        self._loop.remove_reader(listening.fileno())
        self._loop.call_later(GRACE, self._watch, listening)

    def _accept(self, listening: socket.socket) -> None:
        connections = self._connections
        try:
            if (room := connections.room()) > 0:
                for _ in range(min(room, _ACCEPT_BATCH)):
                    self._admit(listening.accept()[0])
                return
            connections.warn("closing idle connections", "the server has as many as it may")
            for _ in range(_REPLACE_BATCH):
                if not (idle := connections.longest_idle()):
                    self._pause(listening)
                    return
                self._admit(listening.accept()[0])
                connections.close(idle)
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:  # as when something else has taken the descriptors
            connections.warn("cannot accept a connection", str(error.strerror))
            if idle := connections.longest_idle():
                connections.close(idle)
            self._pause(listening)

    def _admit(self, client: socket.socket) -> None:
        protocol = self._protocol(client)
        self._connections.add(protocol)
        task = asyncio.create_task(self._join(client, protocol))
        self._joining.add(task)
        task.add_done_callback(self._joining.discard)

    async def _join(self, client: socket.socket, protocol: ServerProtocol) -> None:
        protocol.expect_headers()
        try:
            await self._loop.connect_accepted_socket(lambda: protocol, client, ssl=self._tls)
        except OSError:  # which includes a failed TLS handshake
            self._connections.close(protocol)
            client.close()
