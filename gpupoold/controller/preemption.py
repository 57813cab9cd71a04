"""The only part that deletes: reclaims for tenants, and sees every drain through."""

import asyncio
import time
from collections.abc import Callable, Iterable

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import GPUPool
from gpupoold.controller.informers import Cluster
from gpupoold.controller.metrics import Instruments
from gpupoold.controller.recorder import Recorder
from gpupoold.controller.timer_wheel import TimerWheel
from gpupoold.controller.writer import Writer
from gpupoold.kube.queue import WorkQueue
from gpupoold.policy.lending.availability import FORCE_AFTER, REST
from gpupoold.policy.reclaim.reclaimer import Reclaimer
from gpupoold.policy.state.ledger import Drain
from gpupoold.telemetry.traces import tracer

# A tenant may be waiting, so a silent connection is given up on early. But an admission webhook
# may take 30 s, so a delete that has used up its time gets twice as much.
_TIMEOUTS = (4, 32)


@attrs.define
class _Progress:
    began: float
    announced: bool = False
    accepted: float | None = None  # when its grace period was known to have started
    overdue: bool = False
    reprieved: bool = False
    forcing: bool = False
    forced: bool = False
    timeout: int = _TIMEOUTS[0]
    sending: asyncio.Lock = attrs.Factory(asyncio.Lock)


class Preemption:
    """Lasts for one term of leadership."""

    def __init__(
        self,
        cluster: Cluster,
        reclaim: Reclaimer,
        writer: Writer,
        recorder: Recorder,
        instruments: Instruments,
        *,
        on_decision: Callable[[], None],
        on_drain: Callable[[Borrower, DrainReason], None],
    ) -> None:
        self._cluster = cluster
        self._ledger = cluster.ledger
        self._reclaim = reclaim
        self._writer = writer
        self._recorder = recorder
        self._instruments = instruments
        self._on_decision = on_decision
        self._on_drain = on_drain
        self._decisions = WorkQueue("reclaim", longest_retry=1)
        # A window that closes on thousands of borrowers must not stand in a tenant's way.
        self._urgent = WorkQueue("urgent-drains", longest_retry=1)
        self._routine = WorkQueue("drains", longest_retry=2)
        self.queues = (self._decisions, self._urgent, self._routine)
        self._wheel = TimerWheel()
        self._progress: dict[str, _Progress] = {}
        for name, drain in list(self._ledger.drains.items()):
            if drain.borrower.deleting:  # an earlier leader has told of it
                self._progress[name] = _Progress(time.monotonic(), announced=True)
                self._accepted(name)
            else:  # decided in an earlier term and never sent
                self._ledger.drop_borrower(name)
                self._ledger.put_borrower(drain.borrower)

    async def run(self) -> None:
        self.wake()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._decisions.run(self._decide))
            tasks.create_task(self._urgent.run(self._send, workers=16))
            tasks.create_task(self._routine.run(self._send, workers=8))
            tasks.create_task(self._wheel.run(self._deadline_passed))

    def wake(self) -> None:
        self._decisions.add("tenants")

    def is_reclaiming(self) -> bool:
        return self._urgent.working or self._reclaim.is_deciding()

    def drain(self, drains: Iterable[Drain]) -> None:
        for drain in drains:
            if self._ledger.begin_drain(drain):
                self._progress[drain.borrower.name] = _Progress(time.monotonic())
                self._queue_for(drain).add(drain.borrower.name)
                self.wake()

    def borrower_changed(self, borrower: Borrower, gone: bool) -> None:
        name = borrower.name
        if not (drain := self._ledger.drains.get(name)):
            return
        progress = self._progress.setdefault(name, _Progress(time.monotonic()))
        if borrower.deleting or gone:
            self._accepted(name)
        elif progress.accepted is None:  # it was drained before the watch had shown its UID
            self._queue_for(drain).add(name)
        if gone:
            self._forced(borrower, progress)
            self._instruments.drain_duration.record(time.monotonic() - progress.began)
            self.forget(name)

    def forget(self, name: str) -> None:
        self._progress.pop(name, None)
        self._wheel.cancel(name)
        self.wake()

    def overdue(self) -> float:
        """How far the oldest drain is past its grace period."""
        ends = (
            progress.began + self._ledger.drains[name].borrower.grace
            for name, progress in self._progress.items()
        )
        return max(0, time.monotonic() - min(ends, default=time.monotonic()))

    async def _decide(self, key: str) -> None:
        reclaim, version = self._reclaim, self._reclaim.version
        reclaim.watched_since = self._cluster.pods.watching_since
        drains = reclaim.step(time.monotonic())
        self.drain(drains)
        while reclaim.waits:
            self._instruments.tenant_wait.record(reclaim.waits.pop())
        while reclaim.awaited:
            self._urgent.add(reclaim.awaited.pop())
        if drains or reclaim.version != version:
            self._on_decision()
        self._decisions.add_after(key, reclaim.wake - time.monotonic())

    def _queue_for(self, drain: Drain) -> WorkQueue:
        urgent = drain.reason is DrainReason.TENANT_RECLAIM or not drain.borrower.bound
        return self._urgent if urgent else self._routine

    async def _send(self, name: str) -> None:
        if drain := self._ledger.drains.get(name):
            # Unbound borrowers go first, or they would beat the tenant to the room.
            neighbours = self._ledger.nodes[drain.borrower.node].draining.values()
            for first in [each.name for each in neighbours if not each.bound]:
                await self._delete(first)
            await self._delete(name)

    async def _delete(self, name: str) -> None:
        if not (progress := self._progress.get(name)):
            return
        async with progress.sending:
            drain = self._ledger.drains.get(name)
            if not drain or not drain.borrower.uid:
                return
            if progress.accepted is None:
                attributes = {"borrower": name, "reason": drain.reason or ""}
                with tracer.start_as_current_span("drain", attributes=attributes):
                    await self._request(drain.borrower, progress, force=False)
                self._accepted(name)
            elif progress.overdue:
                # The server is asked, since the watch may be what is late.
                if await self._writer.exists(name) and name in self._progress:
                    await self._escalate(drain.borrower, progress)
                progress.overdue = False

    async def _request(self, borrower: Borrower, progress: _Progress, *, force: bool) -> None:
        began, (least, most) = time.monotonic(), _TIMEOUTS
        try:
            await self._writer.delete(borrower, force=force, timeout=progress.timeout)
        finally:
            progress.timeout = min(max(least, round(2 * (time.monotonic() - began))), most)

    def _accepted(self, name: str) -> None:
        progress, drain = self._progress.get(name), self._ledger.drains.get(name)
        if not progress or not drain or progress.accepted is not None:
            return
        progress.accepted = time.monotonic()
        borrower = drain.borrower
        self._wheel.set(name, progress.accepted + borrower.grace + FORCE_AFTER)
        if drain.reason and not progress.announced:
            self._instruments.drains.add(1, {"pool": borrower.pool, "reason": drain.reason.value})
            warning = drain.reason is DrainReason.UNHEALTHY
            self._recorder.record(borrower, "drain", drain.reason, drain.detail, warning=warning)
            self._on_drain(borrower, drain.reason)

    def _deadline_passed(self, name: str) -> None:
        borrower, progress = self._ledger.drains[name].borrower, self._progress[name]
        assert progress.accepted is not None
        # Later than was thought if someone's earlier delete gave it a longer grace period.
        deadline = progress.accepted + borrower.grace + FORCE_AFTER
        if time.monotonic() < deadline:
            self._wheel.set(name, deadline)
        else:
            progress.overdue = True
            self._urgent.add(name)

    async def _escalate(self, borrower: Borrower, progress: _Progress) -> None:
        name, now = borrower.name, time.monotonic()
        pool = self._cluster.resources.get(borrower.pool_uid)
        if not progress.reprieved and self._cluster.pods.watching_since > now - FORCE_AFTER:
            # An outage may have kept the kubelet from saying that it is gone.
            progress.reprieved = True
            self._wheel.set(name, now + FORCE_AFTER)
        elif progress.forced or (
            isinstance(pool, GPUPool) and not pool.spec.preemption.force_delete
        ):
            self._ledger.give_up_on(name)
            self.wake()
            why = "a forced delete" if progress.forced else "its grace period; forceDelete is false"
            detail = f"still there after {why}"
            self._recorder.record(borrower, "drain stuck", "DrainStuck", detail, warning=True)
        else:
            # Before the delete, since the watch may show the GPUs as free before the reply comes.
            self._ledger.rest(borrower.node, now + REST)
            self._on_decision()
            progress.forcing = True
            await self._request(borrower, progress, force=True)
            self._forced(borrower, progress)
            if name in self._progress:  # a finalizer may keep it even now
                self._wheel.set(name, time.monotonic() + FORCE_AFTER)

    def _forced(self, borrower: Borrower, progress: _Progress) -> None:
        """Told by the reply or by the watch, whichever comes first: the reply may be lost."""
        if progress.forcing and not progress.forced:
            progress.forced = True
            self._instruments.forced_deletes.add(1, {"pool": borrower.pool})
            detail = "still there after its grace period; its process may yet hold the GPUs"
            self._recorder.record(borrower, "force-delete", "ForceDeleted", detail, warning=True)
