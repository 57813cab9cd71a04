"""Times the requests in flight, and probes the health of an engine that has gone quiet."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import aiohttp
import structlog

from gpupoold.gateway.proxy.exchange import Exchange, ProxyContext
from gpupoold.gateway.routing.upstream import Upstream

log = structlog.get_logger(__name__)

_TICK = 0.25
_PROBE_TICKS = 4  # of idleness before a probe, and between probes


class StallMonitor:
    """Has one timer for all requests, since a timer for each read would cost more than the read."""

    def __init__(self, context: ProxyContext) -> None:
        self._context = context
        self._tick = min(_TICK, context.settings.stall_timeout / 8)
        self._exchanges: defaultdict[str, set[Exchange]] = defaultdict(set)  # by model
        self._probing: set[Upstream] = set()
        context.router.on_change = self._check

    @contextmanager
    def watching(self, exchange: Exchange) -> Iterator[None]:
        model = exchange.request.model
        self._exchanges[model].add(exchange)
        try:
            yield
        finally:
            self._exchanges[model].remove(exchange)
            if not self._exchanges[model]:
                del self._exchanges[model]

    def abort_all(self) -> None:
        for exchange in chain(*self._exchanges.values()):
            exchange.abort()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as probes:
            while True:
                await asyncio.sleep(self._tick)
                quiet = self._tick_all()
                for _, replica in self._context.router.replicas():
                    if (replica in quiet or not replica.reachable) and replica not in self._probing:
                        self._probing.add(replica)
                        probes.create_task(self._probe(replica))

    def _tick_all(self) -> set[Upstream]:
        """Returns those that are quiet. A variable in `run` would keep a request after its end."""
        quiet = set()
        for exchange in chain(*self._exchanges.values()):
            exchange.tick(self._tick)
            if (attempt := exchange.attempt) and attempt.idle >= _PROBE_TICKS * self._tick:
                quiet.add(attempt.upstream)
        return quiet

    def _check(self, model: str) -> None:
        for exchange in self._exchanges.get(model, ()):
            if exchange.attempt and exchange.attempt.upstream.evacuating:
                exchange.check()

    async def _probe(self, replica: Upstream) -> None:
        url = replica.url.removesuffix("/v1") + replica.health_path
        try:
            async with asyncio.timeout(self._context.settings.stall_timeout):
                async with self._context.session.get(url, allow_redirects=False) as response:
                    healthy = response.status < 500
        except (aiohttp.ClientError, OSError, ValueError):
            healthy = False
        if healthy != replica.reachable:
            log.info("an engine's health changed", target=replica.name, healthy=healthy)
            replica.reachable = healthy
            self._context.router.replica_changed(replica)
        await asyncio.sleep((_PROBE_TICKS - 1) * self._tick)
        self._probing.remove(replica)
