"""Gathers what the policy decides from. Lending, status, the sync and `explain` all start here."""

import math
import time
from collections import defaultdict
from collections.abc import Callable

import attrs

from gpupoold.api.names import Connection
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.start import Workload
from gpupoold.controller.desired import Workloads
from gpupoold.controller.informers import Cluster
from gpupoold.controller.remote.syncer import Remote
from gpupoold.policy.lending.availability import Availability, Hold, lead_time, take_stance
from gpupoold.policy.lending.snapshot import Desired, Snapshot, Wanted


class Outlook:
    def __init__(
        self,
        cluster: Cluster,
        remote: Remote | None = None,
        *,
        replicas: Callable[[Workload], int] = lambda workload: workload.replicas,
        secret_problem: Callable[[GPUPool], str] = lambda _pool: "",
        needs_classes: bool = True,
    ) -> None:
        self.workloads = Workloads(cluster, remote)
        self._cluster = cluster
        self._remote = remote
        self._replicas = replicas
        self._secret_problem = secret_problem
        self._needs_classes = needs_classes
        self._stances: dict[str, Availability] = {}
        self._pools_version = -1

    def catch_up(self, most: int | None = None) -> bool:
        """Surveys the nodes that changed. False if `most` were not all of them."""
        cluster = self._cluster
        if self._pools_version != cluster.resources_version:
            self._pools_version = cluster.resources_version
            cluster.inventory.set_pools(cluster.pools())
        return cluster.inventory.refresh(time.monotonic(), most)

    def snapshot(self) -> Snapshot:
        cluster, workloads, wall = self._cluster, self.workloads, time.time()
        self.catch_up()
        workloads.refresh()
        self._take_stances(wall)
        wanted = {
            name: Wanted(workload, self._replicas(workload), self._held_back(workload))
            for name, workload in workloads.resolved.items()
        }
        desired = Desired(wanted, workloads.broken, workloads.known)
        return Snapshot(
            cluster.ledger,
            cluster.inventory,
            cluster.health,
            desired,
            self._stances,
            time.monotonic(),
            wall,
            shown=cluster.pods.partial_list,
            watched_since=cluster.pods.watching_since if cluster.pods.fresh else math.inf,
        )

    def is_lending(self, pool: str) -> bool:
        """As of the last situation."""
        return pool in self._stances and not self._stances[pool].hold

    def _held_back(self, workload: Workload) -> Workload | None:
        stable = self.workloads.stable.get(workload.name)
        if not stable or stable.revision == workload.revision:
            return None
        return attrs.evolve(stable, pool=workload.pool)

    def _take_stances(self, wall: float) -> None:
        graces = defaultdict[str, list[float]](list)
        for borrower in self._cluster.ledger.live.values():
            graces[borrower.pool].append(borrower.grace)
        doubt = self._doubt()
        degraded, lost = None, ""
        if (remote := self._remote) and remote.connection is not Connection.CONNECTED:
            degraded = Hold("Degraded", f"no sync with the control plane: {remote.cause}")
            lost = degraded.message if remote.connection is Connection.DRAINING else ""
        availability = {}
        for name, view in self._cluster.inventory.pools.items():
            grace = max([view.pool.spec.preemption.grace_period, *graces[name]])
            secret = self._secret_problem(view.pool)
            availability[name] = take_stance(
                view,
                wall,
                lead=lead_time(grace, len(graces[name])),
                last=self._stances.get(name),
                hold=doubt or (Hold("SecretMissing", secret) if secret else degraded),
                disconnected=lost,
            )
        self._stances = availability

    def _doubt(self) -> Hold | None:
        cluster = self._cluster
        # An absent scheduler is no doubt, and one that we may not read has its own condition.
        failing = (
            each
            for each in cluster.schedulers
            if each.error and each.error.status not in (403, 404)
        )
        for informer in (*cluster.required, *failing):
            if not informer.fresh:
                return Hold("StaleCache", f"{informer.path} is not being watched just now")
        if self._needs_classes and (missing := cluster.missing_classes()):
            return Hold(
                "PriorityClassMissing",
                f"PriorityClass {', '.join(missing)} is missing or has been altered;"
                " run `gpupoold manifests | kubectl apply -f -`",
            )
        return None
