"""What one pool prefetches before one opening, and which pod is to start next."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs

from gpupoold.api.names import QoS
from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import PoolSpec
from gpupoold.api.start import Fetch, Size, Start
from gpupoold.borrower.warmth import CLAIM
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.lending.placement import Candidate
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.prefetch.hindrances import fault_of
from gpupoold.policy.prefetch.likely import (
    Likely,
    expected_replicas,
)
from gpupoold.policy.state.pool_inventory import PoolNode

_RETRY_AFTER = 60.0  # times the tries so far
# For one workload before one opening: tries on a node, failures, and nodes for each replica.
_TRIES, _FAILURES, _NODES = 3, 10, 2
# No object says how full a disk is. But a large image must at least fit beside what tenants have
# asked for.
_IMAGE_ROOM = 40 << 30


class Target(NamedTuple):
    place: Likely
    size: Size  # of the pod that prefetches
    image: str  # the keys of what its node should have
    weights: str


@attrs.define
class Attempts:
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

    def failed(self, pod: Borrower) -> None:
        self.failures += 1
        if pod.error.startswith("Evicted"):  # the node is short of something
            self.tries[pod.node] = _TRIES


@attrs.define
class Round:
    """One pool before one opening."""

    opens_at: float  # Unix time
    spec: PoolSpec
    targets: list[Target] = attrs.Factory(list)
    attempts: dict[str, Attempts] = attrs.Factory(dict)  # by workload


def lacking(snapshot: Snapshot, target: Target) -> list[str]:
    keys, warm = filter(None, (target.image, target.weights)), snapshot.health.warm
    return [key for key in keys if not warm.has(target.place.node, key, snapshot.wall)]


def fill(
    snapshot: Snapshot,
    protected: Protected,
    current: Round,
    cold: list[Target],
    suffixes: Iterator[str],
) -> Iterator[Start]:
    running = snapshot.ledger.prefetching.values()
    for target in cold:
        (workload, name, node_name, _), size = target.place, target.size
        if sum(each.pool == name for each in running) >= current.spec.prefetch.parallelism:
            return
        lacks, weights = lacking(snapshot, target), target.weights
        if weights.startswith(CLAIM) and any(weights in each.warms for each in running):
            lacks = [key for key in lacks if key != weights]
        attempts = current.attempts.get(workload.name)
        if not attempts or attempts.revision != workload.revision:
            attempts = current.attempts[workload.name] = Attempts(workload.revision)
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
    if fault_of(node) or node.resting or info.reservations:
        return False
    if any(each.prefetches for each in (*info.live.values(), *info.draining.values())):
        return False
    return all(node.lendable(name, after_drains=False) >= n for name, n in requests.items())


def _has_disk(node: PoolNode) -> bool:
    disk = "ephemeral-storage"
    return disk not in node.record.allocatable or node.info.unreserved(disk) >= _IMAGE_ROOM
