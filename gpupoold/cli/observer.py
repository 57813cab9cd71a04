"""The operator's picture of the cluster, built by a command that only reads.

Who holds which GPU comes from the operator's own code, run here. What only the operator can
remember, such as cooldowns and back-offs, comes from the status that it wrote.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from pathlib import Path

from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.cli import options
from gpupoold.controller.informers import Cluster, Listeners
from gpupoold.controller.outlook import Outlook
from gpupoold.controller.preflight import check_reads
from gpupoold.kube.client import ApiError, Client, Json, path_of
from gpupoold.kube.credentials import own_namespace
from gpupoold.kube.lease import NAME as LEASE
from gpupoold.policy.report.status import node_note
from gpupoold.policy.state.inventory import PoolInventory, PoolNode
from gpupoold.settings.errors import UserError
from gpupoold.telemetry.logs import configure_logs

timeout_option = options.duration_option(
    "--timeout", "2m", "How long reading the cluster may take."
)

_CLOCK_SKEW = 60
_REMEMBERED = {"Kept": "kept", "Cooling": "cooling", "Resting": "skipped"}


class Observer:
    def __init__(self, client: Client, namespace: str) -> None:
        self.cluster = Cluster(client, namespace)
        self.outlook = Outlook(self.cluster)
        self._client = client
        self._changed = asyncio.Event()
        self._watching = asyncio.create_task(self.cluster.run())
        self._watching.add_done_callback(lambda _: self._changed.set())
        self.cluster.listeners = Listeners(room=self._changed.set, other=self._changed.set)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, kubeconfig: Path | None, namespace: str | None, timeout: float
    ) -> AsyncIterator["Observer"]:
        configure_logs("error")
        async with Client.connect(kubeconfig) as client:
            observer = cls(client, namespace or own_namespace())
            try:
                await observer._read(timeout)
                yield observer
            finally:
                observer._watching.cancel()
                await asyncio.wait([observer._watching])

    async def next_change(self, at_most: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), at_most)
        self._changed.clear()
        if self._watching.done():
            self._watching.result()
        self.outlook.catch_up()

    async def _read(self, timeout: float) -> None:
        cluster = self.cluster
        informers = (*cluster.required, *cluster.schedulers)
        try:
            async with asyncio.timeout(timeout):
                await check_reads(self._client, cluster)
                while not all(each.synced.is_set() for each in informers) or self._stale():
                    for each in cluster.required:
                        if each.error and each.error.status == 403:
                            raise UserError(f"not allowed to watch {each.name}; grant that too")
                    await self.next_change(0.1)
        except TimeoutError:
            cause = next((f" ({each.error})" for each in cluster.required if each.error), "")
            raise UserError(
                f"cannot read {self._client.server} in time{cause}; raise --timeout"
            ) from None
        self.outlook.catch_up()
        self.outlook.workloads.refresh()

    def _stale(self) -> bool:
        return not all(each.fresh for each in self.cluster.required)

    async def doubts(self) -> list[str]:
        """Why what is shown may not be what is happening."""
        if self._stale():
            return [f"the connection to {self._client.server} is lost; this is the last state seen"]
        return [*self._doubts_about_pools(), *await self._doubts_about_the_operator()]

    def _doubts_about_pools(self) -> Iterator[str]:
        for pool in self.cluster.resources.values():
            if not isinstance(pool, GPUPool):
                continue
            if pool.namespace != self.cluster.namespace:
                yield (
                    f"pool {pool.name} is in namespace {pool.namespace}: move it, or if gpupoold"
                    f" runs there, pass -n {pool.namespace}"
                )
            elif pool.status.get("observedGeneration") != pool.generation:
                yield f"the operator has not reported on the present spec of pool {pool.name}"

    async def _doubts_about_the_operator(self) -> list[str]:
        path = path_of("coordination.k8s.io/v1", "leases", self.cluster.namespace, LEASE)
        try:
            lease = (await self._client.get(path))["spec"]
            renewed = datetime.fromisoformat(lease["renewTime"]).timestamp()
            expired = time.time() > renewed + lease["leaseDurationSeconds"] + _CLOCK_SKEW
        except (ApiError, KeyError):  # it runs without an election, or we may not look
            return []
        if lease.get("holderIdentity") and not expired:
            return []
        return ["no operator holds the Lease, so phases and reasons may be out of date"]


def pool_facts(view: PoolInventory) -> Json:
    stored, gpus = view.pool.status, view.gpus
    return {
        "name": view.pool.name,
        "phase": stored.get("phase", "Unknown"),
        "gpus": view.totals["allocatable"],
        "idle": view.idle,
        "lent": gpus.lent + gpus.draining,
        "limit": view.limit,
        "workloads": sum(
            borrower.pool_uid == view.pool.uid
            for site in view.sites.values()
            for borrower in site.info.live.values()
        ),
        "connection": stored.get("connection"),
        "nextScheduleChange": stored.get("nextScheduleChange"),
        "message": condition_of(view.pool, "Lending") or view.pool.problem or "no status yet",
    }


def node_facts(view: PoolInventory, site: PoolNode) -> Json:
    gpus = site.gpus._asdict()
    gpus["free"] += gpus.pop("cooling")  # this process has not been watching for long enough
    gpus["cooling"] = 0
    note = node_note(site).message if site.skip else ""
    for stored in () if site.skip else view.pool.status.get("nodes", ()):
        if stored["name"] == site.info.name and (state := _REMEMBERED.get(stored["reason"])):
            held = min(stored["gpus"], gpus["free"])
            gpus["free"] -= held
            gpus[state] += held
            note = stored["message"]
    return {
        "name": site.info.name,
        "pool": view.pool.name,
        "gpus": gpus,
        "workloads": sorted(
            {each.workload for each in site.info.live.values() if each.pool == view.pool.name}
        ),
        "note": note,
    }


def condition_of(resource: GPUPool | InferenceWorkload, kind: str) -> str:
    """The message of a condition, or nothing if the operator has not written it."""
    conditions = resource.status.get("conditions", ())
    return next((str(each["message"]) for each in conditions if each["type"] == kind), "")
