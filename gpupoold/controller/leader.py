"""Everything that acts while this process leads, started and stopped together."""

import asyncio
import time
from collections.abc import Sequence

import structlog

from gpupoold.controller.creator import Creator
from gpupoold.controller.gateways import watch_gateways
from gpupoold.controller.informers import Informers
from gpupoold.controller.load import measure_load
from gpupoold.controller.max_model_len import measure_max_model_len
from gpupoold.controller.metrics import OperatorMetrics
from gpupoold.controller.preemption import PreemptionEngine
from gpupoold.controller.recheck import recheck_admission
from gpupoold.controller.reconciler import Reconciler
from gpupoold.controller.recorder import Recorder
from gpupoold.controller.remote.syncer import Syncer
from gpupoold.controller.secrets import SecretCheck
from gpupoold.controller.status_writer import StatusWriter
from gpupoold.controller.usage import measure_usage
from gpupoold.controller.wait_store import WaitStore, dated
from gpupoold.controller.writer import Writer
from gpupoold.kube.client import Client
from gpupoold.policy import actions
from gpupoold.policy.core import Core
from gpupoold.settings.address import Address

log = structlog.get_logger(__name__)

_RELIST_WAIT = 10.0


class Leader:
    def __init__(
        self,
        client: Client,
        core: Core,
        informers: Informers,
        writer: Writer,
        metrics: OperatorMetrics,
        syncer: Syncer | None,
        gateways: Sequence[Address],
    ) -> None:
        self._client = client
        self._dry_run = writer.dry_run
        self._core = core
        self._informers = informers
        self._metrics = metrics
        self._syncer = syncer
        self._gateways = gateways
        self._preemption = PreemptionEngine(core, writer, self._act, self._carry_out_reclaim)
        self._reconciler = Reconciler(core, self._preemption, self._carry_out)
        self._creator = Creator(core, informers, writer, self._act)
        self._recorder = Recorder(writer, core.observed.resources.namespace)
        self._status = StatusWriter(core.observed.resources, writer, self._recorder)
        self._waits = WaitStore(client, writer, core.observed.resources.namespace)
        self._secrets = SecretCheck(client, core, self._act)
        self.rounds = self._preemption.decisions, self._reconciler.queue  # these send no request

    async def run(self) -> None:
        core, preemption, recorder = self._core, self._preemption, self._recorder
        self._metrics.queues = [*preemption.queues, *self._creator.queues, recorder.queue]
        self._metrics.queues += [self._reconciler.queue, self._status.queue]
        self._informers.act = self._act
        try:
            self._act(core.take_over(time.monotonic()))
            async with asyncio.TaskGroup() as tasks:
                # Tenants are served from the warm cache at once. The rest waits for fresh specs.
                tasks.create_task(preemption.run())
                tasks.create_task(recorder.run())
                await self._fresh_resources()
                if self._syncer:
                    tasks.create_task(self._syncer.run(self._act))
                tasks.create_task(measure_load(self._gateways, core, self._act))
                if not self._dry_run:
                    tasks.create_task(self._waits.run())
                    tasks.create_task(watch_gateways(self._gateways, core, self._act))
                    tasks.create_task(measure_max_model_len(core, self._act))
                    tasks.create_task(measure_usage(core, self._act))
                    tasks.create_task(recheck_admission(self._client, core, self._act))
                for part in (self._secrets, self._creator, self._status, self._reconciler):
                    tasks.create_task(part.run())
        finally:
            self._informers.act = lambda _: None
            core.stand_by()
            self._metrics.stand_by()
            await self._waits.flush()

    async def _fresh_resources(self) -> None:
        """The wait is bounded, since with a CRD gone there are still borrowers to drain."""
        deadline, custom = time.monotonic() + _RELIST_WAIT, self._informers.custom
        while time.monotonic() < deadline and not all(each.fresh for each in custom):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def _act(self, todo: list[actions.Action]) -> None:
        """Follows anything that the core was told, which may give both loops work."""
        self._carry_out(todo)
        self._preemption.wake()
        self._reconciler.wake()

    def _carry_out_reclaim(self, todo: list[actions.Action]) -> None:
        self._carry_out(todo)
        self._reconciler.wake()

    def _carry_out(self, todo: list[actions.Action]) -> None:
        for action in todo:
            self._metrics.count(action)
            match action:
                case actions.Create(start):
                    self._creator.add(start)
                case actions.Delete() | actions.SetTimer():
                    self._preemption.add(action)
                case actions.Event():
                    self._recorder.record(action)
                    if self._syncer:
                        self._syncer.note(action)
                case actions.SetStatus(statuses):
                    self._status.update(statuses)
                    self._secrets.notice_changes()
                case actions.NodesLost():
                    self._recorder.record_loss(action)
                case actions.TenantWaited() if not self._dry_run:
                    wait = dated(action, time.time())
                    self._recorder.record_wait(wait, action.pools)
                    self._waits.add(wait)
                case actions.Rescaled():
                    log.info("recommendation changed", **action._asdict())
