"""Creates the borrowers that a plan has started, and tells the core how each create ended."""

import asyncio
import re
import time

from gpupoold.api.start import Start
from gpupoold.controller.env_sources import SourceRefused
from gpupoold.controller.informers import Act, Informers
from gpupoold.controller.writer import ClaimFailed, Writer
from gpupoold.kube.client import TIMEOUT, ApiError, Fenced
from gpupoold.kube.queue import WorkQueue
from gpupoold.policy.core import Core
from gpupoold.telemetry.traces import tracer

# The server gives up on a create when we do. After this, a pod that is not there never will be.
_SETTLED = 2 * TIMEOUT
_REFUSED = (400, 403, 404, 413, 422)
# Admission comes before storage, so these are refusals whatever their status, which is often 500.
_BY_WEBHOOK = re.compile(r'(Internal error occurred: )?(failed calling|admission) webhook "')


class Creator:
    def __init__(self, core: Core, informers: Informers, writer: Writer, act: Act) -> None:
        self._core = core
        self._informers = informers
        self._writer = writer
        self._act = act
        self._unsent: dict[str, list[Start]] = {}  # by pool
        self._pools = WorkQueue("starts")
        self._unseen = WorkQueue("unseen-starts", longest_retry=5)
        self.queues = (self._pools, self._unseen)

    def add(self, start: Start) -> None:
        self._unsent.setdefault(start.pool.uid, []).append(start)
        self._pools.add(start.pool.uid)

    async def run(self) -> None:
        for borrower in self._core.ledger.borrowers():
            if not borrower.uid:  # it was started when this process last led
                self._unseen.add_after(borrower.name, _SETTLED)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._pools.run(self._send, workers=4))
            tasks.create_task(self._unseen.run(self._look_for))

    async def _send(self, pool: str) -> float | None:
        if not (starts := self._unsent.pop(pool, [])):
            return None
        pause = None
        try:
            if await self._writer.is_current(starts[-1].pool):
                return max(await asyncio.gather(*map(self._create, starts)))
            for informer in self._informers.custom:
                informer.relist()
        except ApiError as error:
            pause = error.retry_after or 1
            self._core.create_failed(starts[-1], str(error), time.time())
        for start in starts:
            self._act(self._core.not_created(start.name))
        return pause

    async def _create(self, start: Start) -> float:
        """Returns how long to leave the server alone."""
        core = self._core
        try:
            with tracer.start_as_current_span("lend", attributes={"borrower": start.name}):
                await self._writer.create(start, lambda: core.may_create(start, time.time()))
        except Fenced:
            self._act(core.not_created(start.name))
        except ClaimFailed as error:
            self._act(core.claim_failed(start.name, str(error), time.monotonic()))
            self._unseen.add_after(start.name, _SETTLED)
        except ApiError as error:
            if error.status in _REFUSED or _BY_WEBHOOK.match(str(error)):
                now, sent = time.monotonic(), not isinstance(error, SourceRefused)
                self._act(core.create_refused(start, str(error), now, time.time(), sent=sent))
                return 0
            core.create_failed(start, str(error), time.time())
            if error.status in (401, 429):
                self._act(core.not_created(start.name))
            else:  # it may have been created
                self._unseen.add_after(start.name, _SETTLED)
                self._act([])
            return error.retry_after or 1
        else:
            self._act(core.created(start, time.time()))
            self._unseen.add_after(start.name, _SETTLED)
        return 0

    async def _look_for(self, name: str) -> None:
        """Finds out what became of a start that the watch has not shown."""
        ledger, pods = self._core.ledger, self._informers.pods
        if not ledger.is_unseen(name):
            return
        if not await self._writer.exists(name):
            self._act(self._core.not_created(name))
        elif ledger.is_unseen(name):
            if pods.fresh:  # the watch looks healthy, but has missed this pod
                pods.relist()
            self._unseen.add_after(name, _SETTLED)
