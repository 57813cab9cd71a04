"""Starts and stops the operator's parts, and moves it between standing by and leading."""

import asyncio
import secrets
import socket
import time
from collections.abc import Iterator

import attrs
import structlog
from aiohttp import web

from gpupoold.api.resources.status import PoolStatus
from gpupoold.controller.dry_run import DryRunWriter
from gpupoold.controller.informers import Cluster, Resource
from gpupoold.controller.leader import Parts, Term
from gpupoold.controller.memory import settle_memory
from gpupoold.controller.metrics import Instruments
from gpupoold.controller.preflight import check_reads, check_writes
from gpupoold.controller.remote.syncer import Remote, RemoteOptions
from gpupoold.controller.settings import OperatorSettings
from gpupoold.controller.writer import ClusterWriter
from gpupoold.kube.client import Client
from gpupoold.kube.lease import Lease
from gpupoold.net.serving import serving
from gpupoold.policy.report.sync_message import Capacity
from gpupoold.policy.report.sync_report import build_inventory
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError
from gpupoold.telemetry.metrics import Metrics
from gpupoold.telemetry.probes import probe_routes

log = structlog.get_logger(__name__)

_LAST_WORDS = 5.0  # seconds for which /healthz names a loop that died, before the process ends


@attrs.frozen
class Options:
    namespace: str
    http_address: Address
    settings: OperatorSettings = attrs.Factory(OperatorSettings)
    lease_duration: float | None = None  # None: no leader election
    dry_run: bool = False
    given: tuple[Resource, ...] | None = None  # in place of the cluster's own, for a dry run
    remote: RemoteOptions | None = None


class Operator:
    def __init__(self, client: Client, options: Options) -> None:
        self._client = client
        self._options = options
        self._metrics = Metrics()
        self._cluster = cluster = Cluster(client, options.namespace, options.given)
        self._term: Term | None = None
        self._death: str | None = None
        self._lease = lease = None
        if options.lease_duration:
            identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
            self._lease = lease = Lease(client, options.namespace, identity, options.lease_duration)
        writer = ClusterWriter(client, options.namespace, lease.held if lease else lambda: True)
        remote = None
        if options.remote:
            settings = options.settings.remote
            remote = Remote(options.remote, settings, self._inventory, self._metrics, self._wake)
        self._parts = Parts(
            client,
            cluster,
            DryRunWriter(cluster) if options.dry_run else writer,
            Instruments(self._metrics, cluster),
            options.settings,
            remote,
            options.dry_run,
        )
        self._expose_term()

    async def run(self) -> None:
        """Until cancelled. Borrowers are left running."""
        options = self._options
        await check_reads(self._client, self._cluster)
        if not options.dry_run:
            await check_writes(self._client, options.namespace, lease=bool(self._lease))
        app = web.Application()
        app.add_routes(
            probe_routes(self._metrics, unready=self._unready, unhealthy=lambda: self._death)
        )
        async with serving(app, options.http_address, "probes"):
            try:
                await self._operate()
            except Exception as error:
                log.error("a loop has died", exc_info=error)
                self._death = "a loop has died; see the log"
                await asyncio.sleep(_LAST_WORDS)
                raise UserError(self._death) from None

    async def _operate(self) -> None:
        lease, cluster = self._lease, self._cluster
        try:
            async with asyncio.TaskGroup() as tasks:
                # Whoever leads before its first list needs no second one.
                leading = not lease or await lease.try_acquire()
                tasks.create_task(cluster.run())
                tasks.create_task(settle_memory(cluster.synced))
                while True:
                    if lease and not leading:
                        await self._stand_by(lease)
                    await self._lead()
                    leading = False
        finally:
            if lease:
                await lease.release()

    async def _stand_by(self, lease: Lease) -> None:
        log.info("standing by")
        async with asyncio.TaskGroup() as tasks:
            acquired = tasks.create_task(lease.acquire())
            while not acquired.done():
                self._cluster.tidy()
                await asyncio.wait([acquired], timeout=1)
        for informer in self._cluster.required:
            informer.relist()

    async def _lead(self) -> None:
        async def act() -> None:
            await self._cluster.synced()
            log.info("leading", dry_run=self._options.dry_run)
            if not self._options.dry_run and (missing := self._cluster.missing_classes()):
                advice = "run `gpupoold manifests | kubectl apply -f -`"
                log.error(f"nothing is lent without PriorityClass {', '.join(missing)}; {advice}")
            self._term = Term(self._parts)
            try:
                await self._term.run()
            finally:
                self._term = None

        async with asyncio.TaskGroup() as tasks:
            acting = tasks.create_task(act())
            if self._lease:
                await self._lease.keep()
                log.warning("the lease is lost")
                acting.cancel()

    def _unready(self) -> str | None:
        waiting = [each.name for each in self._cluster.required if not each.synced.is_set()]
        return f"listing {', '.join(waiting)}" if waiting else None

    def _wake(self) -> None:
        if self._term:
            self._term.wake()

    def _inventory(self) -> Capacity:
        assert self._term
        term = self._term
        return build_inventory(term.outlook.snapshot(), term.reconciler.unplaced, term.sizer)

    def _expose_term(self) -> None:
        gauge = self._metrics.gauge
        gauge(
            "gpupoold_leader", "1 while this process leads", lambda: [(int(bool(self._term)), {})]
        )
        gauge("gpupoold_pool_phase", "1 for each pool's present phase", self._phases)
        gauge(
            "gpupoold_drain_overdue_seconds",
            "How far the oldest drain is past its grace period",
            lambda: [(self._term.preemption.overdue() if self._term else 0, {})],
        )
        gauge(
            "gpupoold_tenant_waiting_seconds",
            "The longest that a tenant has now been waiting for borrowers to leave",
            lambda: [(self._term.reclaim.longest_wait(time.monotonic()) if self._term else 0, {})],
        )
        self._parts.instruments.watch_queues(lambda: self._term.queues if self._term else ())

    def _phases(self) -> Iterator[tuple[float, dict[str, str]]]:
        for pool in self._cluster.pools() if self._term else ():
            status = self._term.status.latest.get(pool.uid) if self._term else None
            if isinstance(status, PoolStatus):
                for phase in ("Active", "Draining", "Inactive", "Invalid"):
                    yield int(phase == status.phase), {"pool": pool.name, "phase": phase}
