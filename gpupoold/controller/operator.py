"""Starts and stops the operator's parts, and moves it between standing by and leading."""

import asyncio
import gc
import math
import secrets
import socket
import time
from functools import partial

import attrs
import structlog

from gpupoold.api.resources.crds import CustomResource
from gpupoold.controller.dry_run.driver import DryRun
from gpupoold.controller.dry_run.imaginary import DryRunWriter
from gpupoold.controller.informers import Informers
from gpupoold.controller.leader import Leader
from gpupoold.controller.metrics import OperatorMetrics
from gpupoold.controller.preflight import check_reads, check_writes
from gpupoold.controller.remote.syncer import RemoteOptions, Syncer
from gpupoold.controller.writer import ClusterWriter, Writer
from gpupoold.kube.client import Client
from gpupoold.kube.lease import Lease
from gpupoold.net.serving import serving
from gpupoold.policy.core import Core
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError
from gpupoold.telemetry.metrics import Metrics
from gpupoold.telemetry.probes import probe_app

log = structlog.get_logger(__name__)

_EXIT_DELAY = 5.0  # seconds for which /healthz names a loop that died, before the process ends
_LONGEST_FAILURE = 30.0  # of every round, before /healthz asks for a restart


@attrs.frozen
class Options:
    namespace: str
    http_address: Address
    settings: OperatorSettings = attrs.Factory(OperatorSettings)
    lease_duration: float | None = None  # None: no leader election
    dry_run: DryRun | None = None
    given: tuple[CustomResource, ...] = ()  # in place of the cluster's own, for a dry run
    remote: RemoteOptions | None = None
    gateways: tuple[Address, ...] = ()  # where their metrics are


class Operator:
    def __init__(self, client: Client, options: Options) -> None:
        self._client = client
        self._options = options
        self._metrics = Metrics()
        dry_run = options.dry_run
        self._core = core = dry_run.core if dry_run else Core(options.namespace, options.settings)
        self._informers = informers = Informers(client, core, custom_resources=not options.given)
        for resource in options.given:
            informers.observe(None, resource)
        self._failure: str | None = None
        self._leader: Leader | None = None
        self._lease = lease = None
        if options.lease_duration:
            identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
            self._lease = lease = Lease(client, options.namespace, identity, options.lease_duration)
        writer: Writer = (
            DryRunWriter(dry_run.core, informers, dry_run.admission.add)
            if dry_run
            else ClusterWriter(client, options.namespace, lease.held if lease else lambda: True)
        )
        remote, allowed = options.remote, options.settings.remote
        self._new_leader = partial(
            Leader,
            client,
            core,
            informers,
            writer,
            OperatorMetrics(self._metrics, core, informers),
            Syncer(remote, allowed, core, self._metrics) if remote else None,
            options.gateways,
        )

    async def run(self) -> None:
        """Runs until it is cancelled, or a dry run is done. Borrowers are left running."""
        options = self._options
        await check_reads(self._client, self._informers, needs_crds=bool(options.dry_run))
        if options.dry_run:
            await options.dry_run.set_clock()
        else:
            await check_writes(self._client, options.namespace, lease=bool(self._lease))
        app = probe_app(self._metrics, unready=self._unready, unhealthy=self._unhealthy)
        async with serving(app, options.http_address, "probes"):
            try:
                await (self._rehearse(options.dry_run) if options.dry_run else self._operate())
            except Exception as error:
                log.error("a loop has died", exc_info=error)
                self._failure = "a loop has died; see the log"
                await asyncio.sleep(_EXIT_DELAY)
                raise UserError(self._failure) from None

    async def _rehearse(self, dry_run: DryRun) -> None:
        async with asyncio.TaskGroup() as tasks:
            operating = tasks.create_task(self._operate())
            await dry_run.run()
            operating.cancel()

    async def _operate(self) -> None:
        lease, informers = self._lease, self._informers
        try:
            async with asyncio.TaskGroup() as tasks:
                # Whoever leads before its first list needs no second one.
                leading = not lease or await lease.try_acquire()
                tasks.create_task(informers.run())
                tasks.create_task(self._tune_garbage_collector())
                while True:
                    if lease and not leading:
                        await self._stand_by(lease)
                    await self._lead()
                    leading = False
        finally:
            if lease:
                await lease.release()

    async def _tune_garbage_collector(self) -> None:
        """A full collection walks every record, and would hold up a reclaim for as long."""
        gc.set_threshold(20_000, 10, 100)
        await self._informers.synced()
        gc.freeze()

    async def _stand_by(self, lease: Lease) -> None:
        log.info("standing by")
        async with asyncio.TaskGroup() as tasks:
            acquired = tasks.create_task(lease.acquire())
            while not acquired.done():
                self._core.observed.tidy(time.monotonic())
                await asyncio.wait([acquired], timeout=1)
        for informer in self._informers.required:
            informer.relist()

    async def _lead(self) -> None:
        async def act() -> None:
            await self._informers.synced()
            log.info("leading", dry_run=bool(self._options.dry_run))
            if missing := self._core.observed.priorities.missing():
                advice = "run `gpupoold manifests | kubectl apply -f -`"
                log.error(f"nothing is lent without PriorityClass {missing}; {advice}")
            self._leader = self._new_leader()
            try:
                await self._leader.run()
            finally:
                self._leader = None

        async with asyncio.TaskGroup() as tasks:
            acting = tasks.create_task(act())
            if self._lease:
                await self._lease.keep()
                log.warning("the lease is lost")
                acting.cancel()

    def _unhealthy(self) -> str | None:
        for queue in self._leader.rounds if self._leader else ():
            since = min(queue.failing_since.values(), default=math.inf)
            if time.monotonic() - since > _LONGEST_FAILURE:
                return f"every round of {queue.name} fails; see the log"
        return self._failure

    def _unready(self) -> str | None:
        if self._informers.missing_crds:
            return self._informers.missing_crds
        waiting = [each.name for each in self._informers.required if not each.synced.is_set()]
        return f"listing {', '.join(waiting)}" if waiting else None
