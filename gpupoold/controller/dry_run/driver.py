"""Holds the parts of a dry run, which the summary reads once the operator has stopped."""

import asyncio
import time
from datetime import datetime

import msgspec
import structlog

from gpupoold.api.moment import Moment
from gpupoold.api.resources.crds import POOL
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.schedule import zone
from gpupoold.controller.dry_run.admission import Admission
from gpupoold.controller.dry_run.imaginary import DryRunCore
from gpupoold.kube.client import ApiError, Client, path_of
from gpupoold.objects.resources import CustomObject, read_pool
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.errors import UserError

log = structlog.get_logger(__name__)


class DryRun:
    def __init__(
        self,
        client: Client,
        namespace: str,
        settings: OperatorSettings,
        *,
        at: Moment | None,
        once: bool,
    ) -> None:
        self.server = client.server
        self.core = DryRunCore(namespace, settings)
        self.admission = Admission(client, self.core)
        self.at: datetime | None = None  # where its clock started, if not at the present
        self._client = client
        self._moment = at
        self.once = once

    async def set_clock(self) -> None:
        if not (moment := self._moment):
            return
        default = moment.zone or zone(await self._zone_of_pools())
        self.at = moment.resolve(datetime.now(default))
        self.core.ahead = self.at.timestamp() - time.time()
        log.info("judging schedules as of", at=self.at.isoformat(), zone=str(self.at.tzinfo))

    async def run(self) -> None:
        """Returns only under --once."""
        async with asyncio.TaskGroup() as tasks:
            asking = tasks.create_task(self.admission.run())
            if self.once:
                while not (self.core.settled and self.admission.answered):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                asking.cancel()

    async def _zone_of_pools(self) -> str:
        """A time without a zone is read as the windows and blackouts are."""
        resources = self.core.observed.resources
        if not (pools := [*resources.served(GPUPool).values()]):  # no file gave them
            path = path_of(POOL.api_version, POOL.plural, resources.namespace)
            try:
                listed = (await self._client.get(path))["items"]
            except ApiError as error:
                raise UserError(f"--at: cannot read the pools' time zone: {error}") from None
            pools = [read_pool(msgspec.convert(each, CustomObject)) for each in listed]
        schedules = (pool.spec.schedule for pool in pools)
        zones = sorted({s.timezone for s in schedules if s.mode == "scheduled" or s.blackouts})
        if len(zones) > 1:
            raise UserError(f"--at needs a zone, since the pools have several: {', '.join(zones)}")
        return zones[0] if zones else "UTC"
