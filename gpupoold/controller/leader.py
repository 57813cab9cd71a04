"""One term of leadership: everything that acts, started and stopped together."""

import asyncio
import time
from datetime import datetime

import attrs

from gpupoold.api.names import Connection
from gpupoold.controller.creator import Lender
from gpupoold.controller.informers import Cluster, Listeners
from gpupoold.controller.load import Autoscaler
from gpupoold.controller.metrics import Instruments
from gpupoold.controller.outlook import Outlook
from gpupoold.controller.preemption import Preemption
from gpupoold.controller.reconciler import Reconciler
from gpupoold.controller.recorder import Recorder
from gpupoold.controller.remote.syncer import Remote
from gpupoold.controller.secrets import SecretCheck
from gpupoold.controller.settings import OperatorSettings
from gpupoold.controller.status_writer import StatusKeeper
from gpupoold.controller.writer import Writer
from gpupoold.kube.client import Client
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.reclaim.reclaimer import Reclaimer

_RELIST_WAIT = 10.0


@attrs.frozen
class Parts:
    """What outlasts a term."""

    client: Client
    cluster: Cluster
    writer: Writer
    instruments: Instruments
    settings: OperatorSettings
    remote: Remote | None
    dry_run: bool


class Term:
    def __init__(self, parts: Parts) -> None:
        cluster, writer, remote = parts.cluster, parts.writer, parts.remote
        self._parts = parts
        self._recorder = Recorder(writer, cluster.namespace, dry_run=parts.dry_run)
        self._secrets = SecretCheck(parts.client, cluster.pools, self.wake)
        self._autoscaler = Autoscaler(
            cluster.ledger.live.values, lambda: self.outlook.workloads.resolved.values(), self.wake
        )
        self.sizer = Sizer(parts.settings.cards)
        self.outlook: Outlook = Outlook(
            cluster,
            remote,
            replicas=self._autoscaler.replicas,
            secret_problem=self._secrets.problem,
            needs_classes=not parts.dry_run,
        )
        self.reclaim = Reclaimer(cluster.ledger, cluster.demands, parts.settings.reclaim)
        self.reclaim.resume(time.monotonic())
        self.preemption = Preemption(
            cluster,
            self.reclaim,
            writer,
            self._recorder,
            parts.instruments,
            on_decision=self.wake,
            on_drain=remote.drained if remote else lambda _borrower, _reason: None,
        )
        self._lender = Lender(
            cluster,
            writer,
            self._recorder,
            parts.instruments,
            self.outlook.is_lending,
            self._withdrawn,
        )
        self.status = StatusKeeper(
            cluster, self.outlook.workloads, remote, writer, self._autoscaler.recommended
        )
        self.reconciler: Reconciler = Reconciler(
            cluster,
            self.outlook,
            self.sizer,
            self.reclaim,
            self.preemption,
            self._lender,
            self.status,
            parts.instruments,
            remote,
        )
        self.queues = (
            *self.preemption.queues,
            *self._lender.queues,
            self.reconciler.queue,
            self.status.queue,
            self._recorder.queue,
        )
        self._resources_version = cluster.resources_version

    def wake(self) -> None:
        self.reconciler.wake()

    async def run(self) -> None:
        cluster, remote = self._parts.cluster, self._parts.remote
        cluster.listeners = Listeners(
            self._room_changed, self._changed, self.preemption.borrower_changed
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                # Tenants are served from the warm cache at once; the rest waits for fresh specs.
                for part in (self.preemption, self._recorder):
                    tasks.create_task(part.run())
                await self._fresh_resources()
                if remote:
                    tasks.create_task(self._sync(remote))
                for other in (
                    self._secrets,
                    self._autoscaler,
                    self._lender,
                    self.status,
                    self.reconciler,
                ):
                    tasks.create_task(other.run())
        finally:
            cluster.listeners = Listeners()
            self.reclaim.close()
            self._parts.instruments.accrue(leading=False)

    async def _fresh_resources(self) -> None:
        """Bounded, since with a CRD gone there are still borrowers to drain."""
        deadline = time.monotonic() + _RELIST_WAIT
        custom = self._parts.cluster.custom
        while time.monotonic() < deadline and not all(each.fresh for each in custom):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _sync(self, remote: Remote) -> None:
        stored = [pool.status for pool in self._parts.cluster.pools()]

        def times(field: str) -> list[float]:
            return [datetime.fromisoformat(s[field]).timestamp() for s in stored if s.get(field)]

        await remote.run(
            max(times("lastSyncTime"), default=None),
            min(times("awaitingSyncSince"), default=None),
            any(each.get("connection") == Connection.DRAINING for each in stored),
        )

    def _room_changed(self) -> None:
        self.preemption.wake()
        self.reconciler.nudge()

    def _changed(self) -> None:
        if self._resources_version != self._parts.cluster.resources_version:
            self._resources_version = self._parts.cluster.resources_version
            self._secrets.poke()
        self.wake()

    def _withdrawn(self, name: str) -> None:
        self.preemption.forget(name)
        self.wake()
