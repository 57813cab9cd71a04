"""Carries a batch request, which gets one attempt on a replica that has room to spare.

It never waits, moves or goes to a fallback. Whoever sent it has it on disk, and sends it again.
"""

import asyncio
import time

from gpupoold.engines.gauges import read_queue
from gpupoold.gateway.errors import (
    ENGINE_BUSY,
    Busy,
    NoRoute,
    RequestError,
    Unavailable,
    Unreachable,
    UpstreamError,
    invalid,
    no_spare_capacity,
)
from gpupoold.gateway.proxy.attempt import Attempt, Move
from gpupoold.gateway.proxy.exchange import Exchange, ProxyContext
from gpupoold.gateway.proxy.hangs import read_metrics
from gpupoold.gateway.proxy.timeouts import first_token_timeout, give_up_timeout
from gpupoold.gateway.routing.upstream import Upstream

_BETWEEN_READINGS = 0.25
_READING_TIMEOUT = 2.0


class BatchExchange(Exchange):
    async def _try_upstreams(self) -> bool:
        context, router = self._context, self._context.router
        if not (replica := router.pick_spare(self.request, context.settings.batch_limit)):
            if any(each.in_service for each in router.replicas_of(self.request.model)):
                raise no_spare_capacity()
            return False
        self.attempt = attempt = Attempt(replica, 0, False, context.pacer, is_batch=True)
        try:
            async with attempt.interruptible():
                await self._send(attempt)
                await self._collect(attempt)
        except Move:
            raise no_spare_capacity() from None
        except NoRoute:
            raise invalid("model", f"does not serve /v1/{self.request.protocol.route}") from None
        except Busy:
            raise RequestError(503, ENGINE_BUSY, "The engine is busy.", retry_after=1) from None
        except UpstreamError as error:
            # It may be this request's own fault, which must not keep others from the replica.
            if isinstance(error, Unavailable) and not isinstance(error, Unreachable):
                message = f"The engine refused the request with {error}."
                raise RequestError(502, "engine_failed", message) from None
            self._retries.failed(attempt, error)
            return False
        replica.occupancy.ended += 1
        return True

    def check(self) -> None:
        if not (attempt := self.attempt):
            return
        replica, stall = attempt.upstream, self._context.settings.stall_timeout
        patience = give_up_timeout(replica, first_token_timeout(self.request, stall), stall, False)
        if replica.hung or attempt.idle >= patience:
            attempt.interrupt(UpstreamError("it went silent"))
        elif replica.draining or self._aborted:  # the owner does not wait for batch work
            attempt.give_way()


async def watch_occupancy(context: ProxyContext) -> None:
    """Reads the gauges of the replicas for whose models there is batch work."""
    router, readers = context.router, dict[Upstream, asyncio.Task[None]]()
    async with asyncio.TaskGroup() as tasks:
        while True:
            await asyncio.sleep(_BETWEEN_READINGS)
            replicas = (r for model in router.backlogs.models() for r in router.replicas_of(model))
            wanted = {each for each in replicas if each.in_service}
            for replica in readers.keys() - wanted:
                readers.pop(replica).cancel()
                replica.occupancy.observe(0, 0)
            for replica in wanted - readers.keys():
                readers[replica] = tasks.create_task(_follow(context, replica))


async def _follow(context: ProxyContext, replica: Upstream) -> None:
    while True:
        due, page = time.monotonic() + _BETWEEN_READINGS, None
        if replica.load_gauges:
            page = await read_metrics(context.session, replica, _READING_TIMEOUT)
        replica.occupancy.observe(*read_queue(page or b"", replica.load_gauges) or (0, 0))
        await asyncio.sleep(due - time.monotonic())
