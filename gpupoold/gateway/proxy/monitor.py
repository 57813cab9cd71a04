"""Times the requests in flight, and checks on an engine that has gone quiet."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import chain

import aiohttp
import structlog

from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.proxy.exchange import Exchange, ProxyContext
from gpupoold.gateway.proxy.hangs import CLOSE, HangCheck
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
        self._checks: dict[Upstream, tuple[HangCheck, asyncio.Task[None]]] = {}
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
                self._tick_all(probes)

    def _tick_all(self, probes: asyncio.TaskGroup) -> None:
        quiet, now = self._tick_exchanges(), time.monotonic()
        self._end_checks(quiet)
        for replica in {replica for _, replica in self._context.router.replicas()}:
            # A connection of ours would hold up the drain of one that has hung.
            leaving = replica.draining and replica.hung
            unsure = replica in quiet or not (replica.reachable or leaving)
            if unsure and replica not in self._probing:
                self._probing.add(replica)
                probes.create_task(self._probe(replica))
            failed = replica.suspect_until > now and not replica.draining
            if replica.heard:
                replica.heard, replica.suspect_until = False, 0
            elif (replica in quiet or failed) and replica not in self._checks:
                check = HangCheck(self._context, replica, quiet.get(replica, ()))
                self._checks[replica] = check, probes.create_task(check.run())

    def _tick_exchanges(self) -> dict[Upstream, list[InferenceRequest]]:
        """Returns the requests that have gone quiet."""
        quiet = defaultdict(list)
        for exchange in chain(*self._exchanges.values()):
            attempt = exchange.attempt
            if attempt and attempt.worked and not (attempt.idle or exchange.downstream.blocked):
                attempt.upstream.heard = True
            exchange.tick(self._tick)
            if attempt and attempt.idle >= _PROBE_TICKS * self._tick:
                quiet[attempt.upstream].append(exchange.request)
        return quiet

    def _end_checks(self, quiet: Container[Upstream]) -> None:
        for replica, (check, task) in list(self._checks.items()):
            if task.done():
                del self._checks[replica]
            elif replica.heard:
                task.cancel()
                check.clear()
            elif replica.draining and replica not in quiet:
                task.cancel()
            elif replica.draining:
                check.hang_up()

    def _check(self, model: str) -> None:
        for exchange in self._exchanges.get(model, ()):
            if exchange.attempt and exchange.attempt.upstream.evacuating:
                exchange.check()

    async def _probe(self, replica: Upstream) -> None:
        url = replica.url.removesuffix("/v1") + replica.health_path
        try:
            async with asyncio.timeout(self._context.settings.stall_timeout):
                async with self._context.session.get(
                    url, headers=CLOSE, allow_redirects=False
                ) as response:
                    healthy = response.status < 500
        except (aiohttp.ClientError, OSError, ValueError):
            healthy = False
        if healthy != replica.reachable:
            log.info("an engine's health changed", target=replica.name, healthy=healthy)
            replica.reachable = healthy
            self._context.router.replica_changed(replica)
        await asyncio.sleep((_PROBE_TICKS - 1) * self._tick)
        self._probing.remove(replica)
