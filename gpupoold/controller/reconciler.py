"""Plans lending for the whole cluster from its present state, whatever woke it."""

import asyncio
import itertools
import math
import secrets
import time
from typing import Any

from gpupoold.api.names import DrainReason
from gpupoold.controller.creator import Lender
from gpupoold.controller.informers import Cluster
from gpupoold.controller.metrics import Instruments
from gpupoold.controller.outlook import Outlook
from gpupoold.controller.preemption import Preemption
from gpupoold.controller.remote.syncer import Remote
from gpupoold.controller.status_writer import StatusKeeper
from gpupoold.kube.queue import WorkQueue
from gpupoold.policy.lending.availability import REST
from gpupoold.policy.lending.limits import plan_departures
from gpupoold.policy.lending.planner import plan_lending
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reclaim.reclaimer import Reclaimer
from gpupoold.policy.state.ledger import Drain
from gpupoold.telemetry.traces import tracer

_KEY = "cluster"
_NODES_AT_ONCE = 50  # about a millisecond of surveying
_LONGEST_SLEEP = 30.0
_CLOCK_CHECK = 5.0  # with a schedule: the wall clock may jump, and no event says so
# A plan holds the event loop, so planning gets about a twentieth of it and reclaim the rest.
# For as long again as that pause, a plan gives way to a reclaim that is under way.
_PAUSE_FACTOR = 20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


def _pause_after(began: float) -> float:
    return min((time.monotonic() - began) * _PAUSE_FACTOR, _LONGEST_PAUSE)


class Reconciler:
    """Lasts for one term of leadership."""

    def __init__(
        self,
        cluster: Cluster,
        outlook: Outlook,
        sizer: Sizer,
        reclaim: Reclaimer,
        preemption: Preemption,
        lender: Lender,
        status: StatusKeeper,
        instruments: Instruments,
        remote: Remote | None,
    ) -> None:
        self.queue = WorkQueue("lending", longest_retry=5)
        self.unplaced: dict[str, str] = {}
        self._cluster = cluster
        self._outlook = outlook
        self._sizer = sizer
        self._reclaim = reclaim
        self._preemption = preemption
        self._lender = lender
        self._status = status
        self._instruments = instruments
        self._remote = remote
        self._suffixes = (secrets.token_hex(4) for _ in itertools.count())
        self._planned: tuple[int, int] | None = None
        self._wake = 0.0
        self._patience = 0.0
        self._put_off_until = math.inf

    def wake(self) -> None:
        self._planned = None
        self.queue.add(_KEY)

    def nudge(self) -> None:
        """After a tenant's event. Most change nothing about GPUs, and are not planned for."""
        self.queue.add(_KEY)

    async def run(self) -> None:
        await self._catch_up()
        self._resume_cooldowns()
        self._resume_rests()
        self.wake()
        await self.queue.run(self._reconcile)

    async def _catch_up(self) -> None:
        while not self._outlook.catch_up(_NODES_AT_ONCE):  # noqa: ASYNC110 (it only yields)
            await asyncio.sleep(0)

    async def _reconcile(self, key: str) -> float:
        await self._catch_up()
        began = time.monotonic()
        self._reclaim.notice(began)
        if self._planned != self._versions() or began >= self._wake:
            self._put_off_until = min(self._put_off_until, began + self._patience)
            if began < self._put_off_until and self._preemption.is_reclaiming():
                self.queue.add(key)
                return _SHORTEST_PAUSE / 4
            with tracer.start_as_current_span("plan"):
                self._wake = min(self._lend(), began + _LONGEST_SLEEP)
            self._planned, self._put_off_until = self._versions(), math.inf
            self._patience = _pause_after(began)
            self._preemption.wake()
        self.queue.add_after(key, min(self._wake, self._cluster.inventory.wake) - time.monotonic())
        return max(_SHORTEST_PAUSE, _pause_after(began))

    def _lend(self) -> float:
        """Never awaits, so a reclaim sees all of a plan or none. Returns when to plan again."""
        snapshot = self._outlook.snapshot()
        departures = plan_departures(snapshot)
        self._drain(snapshot, departures.drains)
        self._drain(snapshot, self._surplus())
        plan = plan_lending(snapshot, self._sizer, self._reclaim.protected(), self._suffixes)
        self._lender.start(plan.starts, snapshot.wall)
        self._drain(snapshot, plan.drains)
        self.unplaced = plan.unplaced
        self._outlook.workloads.promote(plan.rolled_out)
        self._status.update(snapshot, plan.unplaced, self._reclaim.tenants.values())
        self._instruments.accrue()
        ahead = (s.wake - snapshot.wall for s in snapshot.availability.values() if s.next_change)
        changes = (snapshot.now + min(seconds, _CLOCK_CHECK) for seconds in ahead)
        return min(departures.wake, plan.wake, *changes)

    def _drain(self, snapshot: Snapshot, drains: list[Drain]) -> None:
        for drain in drains:
            if drain.reason is DrainReason.UNHEALTHY:
                snapshot.health.record_failure(drain.borrower, drain.detail, snapshot.now)
        self._preemption.drain(drains)
        self._outlook.catch_up()

    def _surplus(self) -> list[Drain]:
        live, broken = self._cluster.ledger.live.values(), self._outlook.workloads.broken
        surplus = self._remote.surplus(live, broken) if self._remote else ()
        detail = "the control plane may not keep it running"
        return [Drain(borrower, DrainReason.SCALE_DOWN, detail) for borrower in surplus]

    def _versions(self) -> tuple[int, int]:
        return self._cluster.inventory.version, self._reclaim.version

    def _resume_cooldowns(self) -> None:
        """If any GPU was cooling, or a tenant has left since, all cool: which ones is not known."""
        for view in self._cluster.inventory.pools.values():
            stored = view.pool.status
            if stored.get("cooling") or view.idle > stored.get("idle", view.idle):
                for site in view.roomy.values():
                    free = {view.pool.spec.resource_name: site.gpus.free}
                    self._cluster.ledger.start_cooldown(site.info, free, time.monotonic())

    def _resume_rests(self) -> None:
        for pool in self._cluster.pools():
            notes: Any = pool.status.get("nodes", ())
            for note in notes:
                if note.get("reason") == "Resting":
                    self._cluster.ledger.rest(note.get("name"), time.monotonic() + REST)
