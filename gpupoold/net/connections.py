"""One server's connections: how many there may be, and which to close when they hold too much."""

import asyncio
import resource
import time
from collections import Counter, OrderedDict
from typing import Any, Protocol

import structlog

log = structlog.get_logger(__name__)

MAX_HELD = 64 << 20  # bytes of headers and of pipelined requests, over all connections
MAX_INTAKE = 16 << 20  # bytes that idle connections may bring in one turn of the loop
GRACE = 0.025  # seconds in which a connection does not give way, so that its request can be read
_LOG_INTERVAL = 60.0


class Connection(Protocol):
    def skip_turn(self) -> None: ...
    def abort(self) -> None: ...


class Connections:
    """A connection is *idle* while no handler works for it. Only idle ones give way to others."""

    def __init__(self, server: str, most: int, share: float) -> None:
        """There may be `most`, or that `share` of the process's descriptors if it is fewer."""
        self._server = server
        self._most = most
        self._share = share
        self._held: dict[Connection, int] = {}
        self._total = 0
        self._intake = 0
        self._idle = OrderedDict[Connection, tuple[float, asyncio.TimerHandle]]()  # oldest first
        self._quiet_until: dict[str, float] = {}
        self._unlogged = Counter[str]()

    def room(self) -> int:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return min(self._most, int(descriptors * self._share)) - len(self._held)

    def add(self, connection: Connection) -> None:
        self._held[connection] = 0

    def remove(self, connection: Connection) -> None:
        self.mark_busy(connection)
        self._total -= self._held.pop(connection, 0)

    def mark_idle(self, connection: Connection, timeout: float) -> None:
        """It is closed unless it is marked again within `timeout`."""
        self.mark_busy(connection)
        if connection in self._held:
            timer = asyncio.get_running_loop().call_later(timeout, self.close, connection)
            self._idle[connection] = time.monotonic(), timer

    def mark_busy(self, connection: Connection) -> None:
        if idle := self._idle.pop(connection, None):
            idle[1].cancel()

    def hold(self, connection: Connection, size: int) -> None:
        """Records how many bytes it holds. If too few others are idle, it is closed itself."""
        self._total += size - self._held[connection]
        self._held[connection] = size
        while self._total > MAX_HELD:
            self.warn("closing idle connections", f"headers take over {MAX_HELD >> 20} MiB")
            self.close(next(iter(self._idle), connection))

    def take_in(self, size: int) -> None:
        """Past `MAX_INTAKE` the others wait, so that handlers can refuse what has been read."""
        if not self._intake:
            asyncio.get_running_loop().call_soon(setattr, self, "_intake", 0)
        self._intake += size
        if self._intake - size <= MAX_INTAKE < self._intake:
            for connection in self._idle:
                connection.skip_turn()

    def longest_idle(self) -> Connection | None:
        for connection, (since, _) in self._idle.items():
            return connection if time.monotonic() - since >= GRACE else None
        return None

    def close(self, connection: Connection) -> None:
        self.remove(connection)
        connection.abort()

    def warn(self, event: str, cause: str, **fields: Any) -> bool:
        """Logs each cause once a minute at most, since clients with no key can repeat it."""
        self._unlogged[cause] += 1
        now = time.monotonic()
        if due := now >= self._quiet_until.get(cause, now):
            self._quiet_until[cause] = now + _LOG_INTERVAL
            count = self._unlogged.pop(cause)
            log.warning(event, server=self._server, cause=cause, count=count, **fields)
        return due
