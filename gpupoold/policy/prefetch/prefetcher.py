"""Starts the pods that warm likely nodes, and removes them when they end or are in the way.

One that a tenant needs room from is drained by `reclaim`, like any borrower.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from gpupoold.api.records import Borrower, RuntimeClass
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.start import Start
from gpupoold.borrower.prefetch import prefetch_size
from gpupoold.borrower.warmth import IMAGE, cache_key, download_of, image_key
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.prefetch.hindrances import error_of, in_the_way, refused_replica
from gpupoold.policy.prefetch.likely import (
    Likely,
    expected_replicas,
    expected_revision,
    likely_places,
)
from gpupoold.policy.prefetch.openings import next_opening
from gpupoold.policy.prefetch.rounds import Attempts, Round, Target, fill, lacking
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.warm import has_fetched

_FORECAST_EVERY = 60.0  # seconds; tenants come and go
_LEAST_TIME = 60.0  # before the opening, for a start to be worth it


class Prefetcher:
    def __init__(self, runtime_classes: Mapping[str, RuntimeClass]) -> None:
        self._runtime_classes = runtime_classes
        self.states: dict[str, Cause] = {}  # of each pool, for its status
        self._rounds: dict[str, Round] = {}
        self._obstacles: dict[str, Cause] = {}  # why each pool starts none
        self._failures: dict[str, Cause] = {}  # the last of each pool
        self._forecast: tuple[object, ...] = ()  # what the targets were worked out from
        self._forecast_at = -math.inf

    def review(
        self, snapshot: Snapshot, doubts: Mapping[str, Cause | None]
    ) -> list[tuple[Borrower, Cause]]:
        """The pods to remove, each with what is to be said of it. Call this before `starts`."""
        self._follow_pools(snapshot, doubts)
        leaving = []
        for pod in snapshot.ledger.prefetching.values():
            if attempts := self._attempts_of(pod):
                attempts.last[pod.node] = snapshot.now
            if has_fetched(pod):
                leaving.append((pod, Why.PREFETCHED(_contents(pod.warms), pod.prefetches)))
            elif cause := self._unwanted(snapshot, pod) or in_the_way(snapshot, pod):
                leaving.append((pod, Why.PREFETCH_STOPPED(cause)))
            elif error := error_of(snapshot, pod):
                leaving.append((pod, self.failed(pod, error)))
        return leaving

    def starts(
        self, snapshot: Snapshot, protected: Protected, suffixes: Iterator[str]
    ) -> Iterator[Start]:
        """Each must be in the ledger before the next is asked for."""
        self._update_targets(snapshot)
        self.states = {**self._obstacles, **self._failures}
        for name, current in self._rounds.items():
            cold = [each for each in current.targets if lacking(snapshot, each)]
            nodes = {each.place.node for each in current.targets}
            warm = len(nodes - {each.place.node for each in cold})
            if not cold:
                self._failures.pop(name, None)
            progress = (Why.PREFETCH_UNDER_WAY if cold else Why.PREFETCH_DONE)(warm, len(nodes))
            self.states[name] = self._failures.get(name) or self._obstacles.get(name) or progress
            if name not in self._obstacles and snapshot.wall < current.opens_at - _LEAST_TIME:
                yield from fill(snapshot, protected, current, cold, suffixes)

    def may_create(self, start: Start) -> bool:
        return start.pool.name in self._rounds and start.pool.name not in self._obstacles

    def failed(self, pod: Borrower, error: object) -> Cause:
        if attempts := self._attempts_of(pod):
            attempts.failed(pod)
        cause = Why.PREFETCH_FAILED(_contents(pod.warms), pod.prefetches, pod.node, error)
        self._failures[pod.pool] = cause
        return cause

    def _follow_pools(self, snapshot: Snapshot, doubts: Mapping[str, Cause | None]) -> None:
        before, self._rounds, self._obstacles = self._rounds, {}, {}
        self._failures = {n: cause for n, cause in self._failures.items() if n in snapshot.pools}
        refused = refused_replica(snapshot)
        for name, pool in snapshot.pools.items():
            opens_at, doubt = next_opening(pool.record, snapshot.wall), doubts[name] or refused
            if isinstance(opens_at, Cause):
                self._obstacles[name] = opens_at
                continue
            if doubt:
                self._obstacles[name] = doubt
            last = before.get(name)
            if not last or (last.opens_at, last.spec) != (opens_at, pool.spec):
                last, self._forecast_at = Round(opens_at, pool.spec), -math.inf
                self._failures.pop(name, None)
            self._rounds[name] = last

    def _attempts_of(self, pod: Borrower) -> Attempts | None:
        current = self._rounds.get(pod.pool)
        return current.attempts.get(pod.prefetches) if current else None

    def _unwanted(self, snapshot: Snapshot, pod: Borrower) -> Cause | None:
        pool = snapshot.pools.get(pod.pool)
        if not pool or pool.record.uid != pod.pool_uid:
            return Why.POOL_DELETED()
        current, obstacle = self._rounds.get(pod.pool), self._obstacles.get(pod.pool)
        # A doubt that keeps replicas running, as just after a restart, keeps these too.
        if obstacle and (not current or obstacle.why.drain or obstacle.why is Why.REPLICA_REFUSED):
            return obstacle
        if not (wanted := snapshot.desired.wanted.get(pod.prefetches)):
            return Why.WORKLOAD_DELETED() if snapshot.desired.known else None
        if not expected_replicas(wanted):
            return Why.OVER_REPLICAS(0)
        weights = cache_key(expected_revision(snapshot, wanted), pool.record)
        outdated = any(key != weights for key in pod.warms if not key.startswith(IMAGE))
        return Why.SPEC_CHANGED() if outdated else None

    def _update_targets(self, snapshot: Snapshot) -> None:
        source = snapshot.resources.version, snapshot.sync and snapshot.sync.assignment
        due = source != self._forecast or snapshot.now >= self._forecast_at + _FORECAST_EVERY
        if not (self._rounds and due):
            return
        self._forecast, self._forecast_at = source, snapshot.now
        targets = defaultdict[str, list[Target]](list)
        places = likely_places(snapshot, self._rounds)
        for place in {(p.workload.name, p.pool, p.node): p for p in places}.values():
            targets[place.pool].append(self._target(place, snapshot.pools[place.pool].record))
        for name, current in self._rounds.items():
            current.targets = targets[name]

    def _target(self, place: Likely, pool: GPUPool) -> Target:
        workload = place.workload
        size = prefetch_size(place.size, workload, pool, self._runtime_classes)
        weights = cache_key(workload, pool) if download_of(workload) else ""
        return Target(place, size, image_key(workload, size), weights)


def _contents(keys: tuple[str, ...]) -> str:
    return "the image and weights" if len(keys) > 1 else "the image"
