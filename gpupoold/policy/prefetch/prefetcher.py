"""Starts the pods that warm likely nodes, and removes them when they end or are in the way.

One that a tenant needs room from is drained by `reclaim`, like any borrower.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs

from gpupoold.api.names import QoS
from gpupoold.api.records import RESIZABLE, Borrower, RuntimeClass
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.start import Fetch, Size, Start
from gpupoold.borrower.prefetch import prefetch_size
from gpupoold.borrower.warmth import CLAIM, IMAGE, cache_key, download_of, image_key
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.lending.placement import Candidate
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.prefetch.likely import (
    Likely,
    expected_replicas,
    expected_revision,
    likely_places,
)
from gpupoold.policy.prefetch.openings import next_opening
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.errors import unbound_because
from gpupoold.policy.state.pool_inventory import PoolNode
from gpupoold.policy.state.warm import has_fetched

_FORECAST_EVERY = 60.0  # seconds; tenants come and go
_LEAST_TIME = 60.0  # before the opening, for a start to be worth it
_BOUND_WITHIN = 60.0
_RETRY_AFTER = 60.0  # times the tries so far
# For one workload before one opening: tries on a node, failures, and nodes for each replica.
_TRIES, _FAILURES, _NODES = 3, 10, 2
# No object says how full a disk is. But a large image must at least fit beside what tenants have
# asked for.
_IMAGE_ROOM = 40 << 30


class _Target(NamedTuple):
    place: Likely
    size: Size  # of the pod that prefetches
    image: str  # the keys of what its node should have
    weights: str


@attrs.define
class _Attempts:
    """Those for one revision of a workload."""

    revision: str
    tries: Counter[str] = attrs.Factory(Counter)  # by node
    last: dict[str, float] = attrs.Factory(dict)  # when each node last had a pod
    failures: int = 0

    def allow(self, node: str, replicas: int, now: float) -> bool:
        if self.failures >= _FAILURES:
            return False
        if not (tries := self.tries[node]):
            return len(self.tries) < _NODES * replicas
        return tries < _TRIES and now >= self.last[node] + _RETRY_AFTER * tries


@attrs.define
class _Round:
    """One pool before one opening."""

    opens_at: float  # Unix time
    spec: PoolSpec
    targets: list[_Target] = attrs.Factory(list)
    attempts: dict[str, _Attempts] = attrs.Factory(dict)  # by workload


class Prefetcher:
    def __init__(self, runtime_classes: Mapping[str, RuntimeClass]) -> None:
        self._runtime_classes = runtime_classes
        self.states: dict[str, Cause] = {}  # of each pool, for its status
        self._rounds: dict[str, _Round] = {}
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
            elif cause := self._unwanted(snapshot, pod) or _in_the_way(snapshot, pod):
                leaving.append((pod, Why.PREFETCH_STOPPED(cause)))
            elif error := _error(snapshot, pod):
                leaving.append((pod, self.failed(pod, error)))
        return leaving

    def starts(
        self, snapshot: Snapshot, protected: Protected, suffixes: Iterator[str]
    ) -> Iterator[Start]:
        """Each must be in the ledger before the next is asked for."""
        self._update_targets(snapshot)
        self.states = {**self._obstacles, **self._failures}
        for name, current in self._rounds.items():
            cold = [each for each in current.targets if _lacks(snapshot, each)]
            nodes = {each.place.node for each in current.targets}
            warm = len(nodes - {each.place.node for each in cold})
            if not cold:
                self._failures.pop(name, None)
            progress = (Why.PREFETCH_UNDER_WAY if cold else Why.PREFETCH_DONE)(warm, len(nodes))
            self.states[name] = self._failures.get(name) or self._obstacles.get(name) or progress
            if name not in self._obstacles and snapshot.wall < current.opens_at - _LEAST_TIME:
                yield from _fill(snapshot, protected, current, cold, suffixes)

    def may_create(self, start: Start) -> bool:
        return start.pool.name in self._rounds and start.pool.name not in self._obstacles

    def failed(self, pod: Borrower, error: object) -> Cause:
        if attempts := self._attempts_of(pod):
            attempts.failures += 1
            if pod.error.startswith("Evicted"):  # the node is short of something
                attempts.tries[pod.node] = _TRIES
        cause = Why.PREFETCH_FAILED(_contents(pod.warms), pod.prefetches, pod.node, error)
        self._failures[pod.pool] = cause
        return cause

    def _follow_pools(self, snapshot: Snapshot, doubts: Mapping[str, Cause | None]) -> None:
        before, self._rounds, self._obstacles = self._rounds, {}, {}
        self._failures = {n: cause for n, cause in self._failures.items() if n in snapshot.pools}
        refused = _refused_replica(snapshot)
        for name, pool in snapshot.pools.items():
            opens_at, doubt = next_opening(pool.record, snapshot.wall), doubts[name] or refused
            if isinstance(opens_at, Cause):
                self._obstacles[name] = opens_at
                continue
            if doubt:
                self._obstacles[name] = doubt
            last = before.get(name)
            if not last or (last.opens_at, last.spec) != (opens_at, pool.spec):
                last, self._forecast_at = _Round(opens_at, pool.spec), -math.inf
                self._failures.pop(name, None)
            self._rounds[name] = last

    def _attempts_of(self, pod: Borrower) -> _Attempts | None:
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
        targets = defaultdict[str, list[_Target]](list)
        places = likely_places(snapshot, self._rounds)
        for place in {(p.workload.name, p.pool, p.node): p for p in places}.values():
            targets[place.pool].append(self._target(place, snapshot.pools[place.pool].record))
        for name, current in self._rounds.items():
            current.targets = targets[name]

    def _target(self, place: Likely, pool: GPUPool) -> _Target:
        workload = place.workload
        size = prefetch_size(place.size, workload, pool, self._runtime_classes)
        weights = cache_key(workload, pool) if download_of(workload) else ""
        return _Target(place, size, image_key(workload, size), weights)


def _lacks(snapshot: Snapshot, target: _Target) -> list[str]:
    keys, warm = filter(None, (target.image, target.weights)), snapshot.health.warm
    return [key for key in keys if not warm.has(target.place.node, key, snapshot.wall)]


def _fill(
    snapshot: Snapshot,
    protected: Protected,
    current: _Round,
    cold: list[_Target],
    suffixes: Iterator[str],
) -> Iterator[Start]:
    running = snapshot.ledger.prefetching.values()
    for target in cold:
        (workload, name, node_name, _), size = target.place, target.size
        if sum(each.pool == name for each in running) >= current.spec.prefetch.parallelism:
            return
        lacks, weights = _lacks(snapshot, target), target.weights
        if weights.startswith(CLAIM) and any(weights in each.warms for each in running):
            lacks = [key for key in lacks if key != weights]
        attempts = current.attempts.get(workload.name)
        if not attempts or attempts.revision != workload.revision:
            attempts = current.attempts[workload.name] = _Attempts(workload.revision)
        pool, wanted = snapshot.pools[name], snapshot.desired.wanted.get(workload.name)
        node = pool.nodes.get(node_name)
        if not (lacks and node and wanted):
            continue
        if not attempts.allow(node_name, expected_replicas(wanted), snapshot.now):
            continue
        if protected.is_wanted(node.info) or not _has_room(node, size.shape.requests):
            continue
        if target.image in lacks and not _has_disk(node):
            continue
        attempts.tries[node_name] += 1
        attempts.last[node_name] = snapshot.now
        yield attrs.evolve(
            Candidate(pool, node, size).start(snapshot, workload, ""),
            name=f"{workload.name[:43].rstrip('.-')}-prefetch-{next(suffixes)}",
            closes_at=current.opens_at,  # so that it ends by then even with no operator
            priority_class=snapshot.priorities.of_borrower(QoS.LOW, beside_tenant=True),
            fetch=Fetch.WEIGHTS if weights in lacks else Fetch.IMAGE,
        )


def _has_room(node: PoolNode, requests: Mapping[str, int]) -> bool:
    info = node.info
    if _fault(node) or node.resting or info.reservations:
        return False
    if any(each.prefetches for each in (*info.live.values(), *info.draining.values())):
        return False
    return all(node.lendable(name, after_drains=False) >= n for name, n in requests.items())


def _has_disk(node: PoolNode) -> bool:
    disk = "ephemeral-storage"
    return disk not in node.record.allocatable or node.info.unreserved(disk) >= _IMAGE_ROOM


def _fault(node: PoolNode) -> Cause | None:
    """A replica rides out a fault that may pass. This pod may be its cause, so it does not."""
    return node.skip or (node.hold and Why.NODE_UNWELL(node.hold.facts[0]))


def _in_the_way(snapshot: Snapshot, pod: Borrower) -> Cause | None:
    if not (node := snapshot.pools[pod.pool].nodes.get(pod.node)):
        return Why.NODE_LEFT_POOL()
    if fault := _fault(node):
        return Why.NODE_SKIPPED(fault)
    if pod.priority >= (lowest := snapshot.priorities.lowest):
        return Why.NOT_BELOW_TENANT(lowest)
    short = (name for name in RESIZABLE if node.info.shortfall(name))
    return Why.TENANT_RESIZED(resource) if (resource := next(short, None)) else None


def _error(snapshot: Snapshot, pod: Borrower) -> object:
    """Whatever the kubelet would try again, such as a pull, holds up the other nodes meanwhile."""
    if pod.error or pod.failed:
        return pod.error or "its pod failed"
    late = pod.uid and not pod.bound and snapshot.wall > pod.created + _BOUND_WITHIN
    return unbound_because(pod) if late and snapshot.watches.pods_fresh else None


def _refused_replica(snapshot: Snapshot) -> Cause | None:
    """The namespace's quota may be what it lacks, and these pods count towards that."""
    for name, error in snapshot.health.errors.items():
        availability = snapshot.availability.get(error.borrower.pool)
        if error.cause.why is Why.CREATE_REFUSED and availability and not availability.blocked:
            return Why.REPLICA_REFUSED(name)
    return None


def _contents(keys: tuple[str, ...]) -> str:
    return "the image and weights" if len(keys) > 1 else "the image"
