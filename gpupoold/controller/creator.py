"""Creates the borrowers that a plan has entered in the ledger."""

import asyncio
import time
from collections.abc import Callable

from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.start import Start
from gpupoold.borrower.record import as_borrower
from gpupoold.controller.informers import Cluster
from gpupoold.controller.metrics import Instruments
from gpupoold.controller.recorder import Recorder
from gpupoold.controller.writer import Writer, same_terms
from gpupoold.kube.client import TIMEOUT, ApiError, Fenced
from gpupoold.kube.queue import WorkQueue
from gpupoold.policy.lending.availability import lead_time
from gpupoold.telemetry.traces import tracer

# The server gives up on a create when we do. After this, a pod that is not there never will be.
_SETTLED = 2 * TIMEOUT
_REFUSED = (400, 403, 404, 413, 422)


class Lender:
    """Lasts for one term of leadership."""

    def __init__(
        self,
        cluster: Cluster,
        writer: Writer,
        recorder: Recorder,
        instruments: Instruments,
        is_lending: Callable[[str], bool],
        on_withdrawn: Callable[[str], None],
    ) -> None:
        self._cluster = cluster
        self._ledger = cluster.ledger
        self._writer = writer
        self._recorder = recorder
        self._instruments = instruments
        self._is_lending = is_lending
        self._on_withdrawn = on_withdrawn
        self._unsent: dict[str, dict[str, Start]] = {}  # by pool
        self._pools = WorkQueue("starts")
        self._unseen = WorkQueue("unseen-starts", longest_retry=5)
        self.queues = (self._pools, self._unseen)

    def start(self, starts: list[Start], wall: float) -> None:
        for start in starts:
            self._ledger.put_borrower(as_borrower(start, wall))
            self._unsent.setdefault(start.pool.uid, {})[start.name] = start
            self._pools.add(start.pool.uid)

    async def run(self) -> None:
        for borrower in self._ledger.borrowers():
            if not borrower.uid:  # from an earlier term
                self._unseen.add_after(borrower.name, _SETTLED)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._pools.run(self._send, workers=4))
            tasks.create_task(self._unseen.run(self._look_for))

    async def _send(self, uid: str) -> float | None:
        if not (starts := list(self._unsent.pop(uid, {}).values())):
            return None
        pause = None
        try:
            if await self._writer.is_current(starts[-1].pool):
                return max(await asyncio.gather(*map(self._create, starts)))
            for informer in self._cluster.custom:
                informer.relist()
        except ApiError as error:
            pause = error.retry_after or 1
        for start in starts:
            self._withdraw(start.name)
        return pause

    async def _create(self, start: Start) -> float:
        """Returns how long to leave the server alone."""
        borrower = as_borrower(start, time.time())
        try:
            with tracer.start_as_current_span("lend", attributes={"borrower": start.name}):
                await self._writer.create(start, lambda: self._still_right(start))
        except Fenced:
            self._withdraw(start.name)
        except ApiError as error:
            if error.status in _REFUSED:
                cause = f"the API server refused the pod: {error}"[:500]
                self._cluster.health.record_failure(borrower, cause, time.monotonic())
                self._recorder.record(borrower, "lend refused", "FailedCreate", cause, warning=True)
            if error.status in (*_REFUSED, 401, 429):
                self._withdraw(start.name)
            else:  # it may have been created, so it counts as lent until that is known
                self._unseen.add_after(start.name, _SETTLED)
            return 0 if error.status in _REFUSED else error.retry_after or 1
        else:
            self._instruments.starts.add(1, {"pool": start.pool.name})
            detail = f"{start.size.gpus} x {borrower.resource} for {borrower.model}"
            self._recorder.record(borrower, "lend", "Lent", detail)
            self._unseen.add_after(start.name, _SETTLED)
        return 0

    def _still_right(self, start: Start) -> bool:
        """Whether nothing since the plan has taken the start's room or put it past a limit."""
        cluster, pool = self._cluster, self._cluster.resources.get(start.pool.uid)
        lead = lead_time(start.pool.spec.preemption.grace_period, 0)
        return (
            start.name in self._ledger.live
            and self._is_lending(start.pool.name)
            and isinstance(pool, GPUPool)
            and same_terms(pool, start.pool)
            and (start.closes_at is None or time.time() < start.closes_at - lead)
            and all(informer.fresh for informer in cluster.required)
            and all(self._ledger.nodes[start.node].spare[r] >= 0 for r in start.size.shape.requests)
        )

    async def _look_for(self, name: str) -> None:
        if not self._is_unseen(name):
            return
        if not await self._writer.exists(name):
            self._withdraw(name)
        elif self._is_unseen(name):
            if self._cluster.pods.fresh:  # or so it seemed
                self._cluster.pods.relist()
            self._unseen.add_after(name, _SETTLED)

    def _is_unseen(self, name: str) -> bool:
        borrower = self._ledger.borrower(name)
        return borrower is not None and not borrower.uid

    def _withdraw(self, name: str) -> None:
        if self._is_unseen(name):
            self._ledger.drop_borrower(name)
            self._on_withdrawn(name)
