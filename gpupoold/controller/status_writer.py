"""Keeps each pool's and workload's status true, and writes it only when it changes."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

import attrs
import structlog

from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.status import PoolStatus, WorkloadStatus
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.start import Workload
from gpupoold.controller.desired import Workloads
from gpupoold.controller.informers import Cluster
from gpupoold.controller.remote.syncer import Remote
from gpupoold.controller.writer import Writer
from gpupoold.kube.client import Json
from gpupoold.kube.queue import WorkQueue
from gpupoold.policy.lending.rollout import Replicas
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reclaim.states import State, WaitingTenant
from gpupoold.policy.report import status
from gpupoold.settings.units import format_time

log = structlog.get_logger(__name__)

_PAUSE = 0.5  # between two writes to one object
_UNSEEN = 20  # writes to one object that are remembered while its watch lags


class StatusKeeper:
    """Lasts for one term of leadership."""

    def __init__(
        self,
        cluster: Cluster,
        workloads: Workloads,
        remote: Remote | None,
        writer: Writer,
        recommended: Callable[[Workload], int | None],
    ) -> None:
        self.queue = WorkQueue("status")
        self.latest: dict[str, PoolStatus | WorkloadStatus] = {}  # by UID
        self._cluster = cluster
        self._workloads = workloads
        self._remote = remote
        self._writer = writer
        self._recommended = recommended
        self._checked: dict[str, Mapping[str, object]] = {}  # the stored status, when last compared
        self._written: dict[str, list[Json]] = {}  # and not yet seen in the watch

    async def run(self) -> None:
        await self.queue.run(self._write, workers=2)

    def update(
        self, snapshot: Snapshot, unplaced: Mapping[str, str], tenants: Iterable[WaitingTenant]
    ) -> None:
        if self._remote and not self._remote.tried:
            return  # a restart is not a failed sync, so the stored status stands until one is tried
        cluster = self._cluster
        by_workload = defaultdict[str, list[Borrower]](list)
        for borrower in cluster.ledger.live.values():
            if borrower.uid:
                by_workload[borrower.workload].append(borrower)
        by_pool = Counter(each.pool_uid for borrowers in by_workload.values() for each in borrowers)
        notable = [case for case in tenants if case.placement or case.stage is State.BACKING_OFF]
        forbidden = [
            each.name for each in cluster.schedulers if each.error and each.error.status == 403
        ]
        latest: dict[str, PoolStatus | WorkloadStatus] = {}
        for view in snapshot.inventory.pools.values():
            latest[view.pool.uid] = self._with_connection(
                status.pool_status(
                    snapshot,
                    view,
                    borrowers=by_pool[view.pool.uid],
                    unplaced=unplaced,
                    tenants=notable,
                    forbidden=forbidden,
                )
            )
        for each in cluster.workloads() if not self._remote else ():
            latest[each.uid] = self._of_workload(snapshot, each, by_workload[each.name], unplaced)
        for uid, resource in cluster.resources.items():
            if isinstance(resource, GPUPool | InferenceWorkload):
                if uid not in latest and (other := self._unserved(resource)):
                    latest[uid] = other
                if latest.get(uid) != self.latest.get(
                    uid
                ) or resource.status is not self._checked.get(uid):
                    self.queue.add(uid)
        for uid in self.latest.keys() - latest.keys():
            self._checked.pop(uid, None)
            self._written.pop(uid, None)
        self.latest = latest

    def _of_workload(
        self,
        snapshot: Snapshot,
        resource: InferenceWorkload,
        borrowers: list[Borrower],
        unplaced: Mapping[str, str],
    ) -> WorkloadStatus:
        name, workload = resource.name, self._workloads.resolved.get(resource.name)
        return status.workload_status(
            snapshot,
            name,
            resource.generation,
            Replicas.of(borrowers, workload.revision if workload else ""),
            unplaced=unplaced.get(name),
            recommended=self._recommended(workload) if workload else None,
            stable=self._workloads.stable.get(name),
        )

    def _unserved(
        self, resource: GPUPool | InferenceWorkload
    ) -> PoolStatus | WorkloadStatus | None:
        if resource.namespace != self._cluster.namespace:
            why = status.unserved(self._cluster.namespace)
        elif self._remote and isinstance(resource, InferenceWorkload):
            why = status.condition(
                "Ready", False, "NotServed", "a remote control plane sets the workloads"
            )
        else:
            return None
        if isinstance(resource, GPUPool):
            return PoolStatus(resource.generation, "Inactive", conditions=(why,))
        return WorkloadStatus(
            resource.generation, status.selector(resource.name), conditions=(why,)
        )

    def _with_connection(self, pool: PoolStatus) -> PoolStatus:
        if not (remote := self._remote):
            return attrs.evolve(pool, connection="Connected")
        refused = "; ".join(
            f"{name}: {why}" for name, why in sorted(self._workloads.broken.items())
        )
        accepted = status.condition(
            "WorkloadsAccepted",
            not refused,
            "Refused" if refused else "Accepted",
            refused or "no workload of the control plane is refused",
        )
        synced = status.condition(
            "Synced",
            not remote.cause,
            remote.connection.value,
            remote.cause or "the last sync succeeded",
        )
        return attrs.evolve(
            pool,
            connection=remote.connection.value,
            last_sync_time=format_time(remote.last_sync) if remote.last_sync else None,
            awaiting_sync_since=format_time(remote.waiting_since) if remote.waiting_since else None,
            conditions=(*pool.conditions, synced, accepted),
        )

    async def _write(self, uid: str) -> float | None:
        resource = self._cluster.resources.get(uid)
        if not isinstance(resource, GPUPool | InferenceWorkload) or uid not in self.latest:
            return None
        if resource.status is not self._checked.get(uid):
            self._checked[uid] = resource.status
            unseen = self._written.pop(uid, [])
            if resource.status in unseen:  # the echo of one write says nothing of later ones
                self._written[uid] = unseen[unseen.index(dict(resource.status)) + 1 :]
        stored = self._written[uid][-1] if self._written.get(uid) else resource.status
        wanted: Json = unstructure(self.latest[uid])
        turned = _stamp(wanted["conditions"], stored.get("conditions", ()))
        if wanted == stored:
            return None
        await self._writer.status(resource, wanted)
        self._written[uid] = [*self._written.get(uid, [])[-_UNSEEN:], wanted]
        for each in turned if isinstance(resource, GPUPool) else ():
            if each["status"] == "False" and each["type"] != "Lending":
                log.warning(each["message"], pool=resource.name, reason=each["reason"])
        return _PAUSE


def _stamp(conditions: list[Json], stored: Iterable[Json]) -> list[Json]:
    """Sets when each condition last turned. Returns those that have turned now."""
    since = {(each["type"], each["status"]): each.get("lastTransitionTime") for each in stored}
    for each in conditions:
        each["lastTransitionTime"] = since.get((each["type"], each["status"])) or format_time(
            time.time()
        )
    return [each for each in conditions if (each["type"], each["status"]) not in since]
