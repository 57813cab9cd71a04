"""What a control plane is told about the cluster: counts, and nothing that names a tenant."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from gpupoold.api.records import Borrower, Node
from gpupoold.api.start import Size, Workload
from gpupoold.api.sync import (
    MAX_COUNT,
    MAX_REASON,
    BorrowerReport,
    NodeReport,
    PoolReport,
    WorkloadReport,
)
from gpupoold.policy.actions import Progress
from gpupoold.policy.cards import product_of
from gpupoold.policy.lending.availability import Availability
from gpupoold.policy.lending.desired import Wanted
from gpupoold.policy.lending.node_filter import Needs, NodeFilter
from gpupoold.policy.lending.shared_cards import SharedCard, SharedCards
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import AWAITING, Cause, Why
from gpupoold.policy.report.gpus import node_gpus
from gpupoold.policy.report.progress import progress_of_workloads
from gpupoold.policy.state.ledger import Drain
from gpupoold.policy.state.pool_inventory import PoolInventory, PoolNode


class _Kind(NamedTuple):
    """Nodes that are alike in all this are sized once."""

    hardware: Hashable
    offered: int  # GPUs that borrowers hold, or may once the drains end
    free: int  # the part of that which no borrower holds


class _Offer:
    """What one pool has for borrowers."""

    def __init__(
        self,
        pool: PoolInventory,
        availability: Availability,
        nodes: NodeFilter,
        cards: Iterable[SharedCard],
    ) -> None:
        self.pool = pool.record
        self._filter = nodes
        self._nodes: list[tuple[PoolNode, _Kind]] = []
        self.examples: dict[Hashable, Node] = {}
        blocked = availability.blocked and not _awaits_sync(availability)
        for node in () if blocked and availability.drain else pool.nodes.values():
            if not node.skip:
                lendable = node.lendable(node.resource, after_drains=True)
                free = 0 if blocked or node.resting or node.hold else max(0, lendable)
                self._nodes.append((node, _Kind(node.hardware, node.gpus.lent + free, free)))
                self.examples[node.hardware] = node.record
        self.shared = [  # the cards that further replicas may join
            (its.hardware, card)
            for card in (() if blocked else cards)
            if card.pool == pool.name and (its := pool.nodes.get(card.node))
            if not (its.skip or its.resting or its.hold)
        ]
        self._kinds: dict[Needs | None, Counter[_Kind]] = {None: Counter(k for _, k in self._nodes)}
        free = sum(kind.free * nodes for kind, nodes in self._kinds[None].items())
        offered = sum(kind.offered * nodes for kind, nodes in self._kinds[None].items())
        gpus = pool.gpus
        more = pool.lendable(after_drains=True, unusable=gpus.free + gpus.draining - free)
        self.capacity = min(offered, pool.limit, gpus.lent + max(0, more))
        self.free = max(0, self.capacity - gpus.lent)

    def kinds(self, workload: Workload, size: Size) -> Counter[_Kind]:
        """Of the nodes that the templates allow."""
        needs = self._filter.needs(workload, self.pool, size)
        if needs and needs not in self._kinds:
            allowed = (kind for node, kind in self._nodes if not self._filter.unmet(needs, node))
            self._kinds[needs] = Counter(allowed)
        return self._kinds[needs]


def sync_report(
    snapshot: Snapshot, unreported: Iterable[Drain]
) -> tuple[tuple[PoolReport, ...], tuple[WorkloadReport, ...]]:
    """`unreported` are the drains that no sync has carried yet. They may have ended."""
    running, draining = (defaultdict[str, list[BorrowerReport]](list) for _ in range(2))
    counted = set[str]()  # claims
    for borrower in snapshot.ledger.live.values():
        if borrower.bound:
            running[borrower.pool].append(_borrower(borrower, counted))
    drains = {n: d for n, d in snapshot.ledger.drains.items() if d.borrower.pool in snapshot.pools}
    for drain in (*drains.values(), *(d for d in unreported if d.borrower.name not in drains)):
        if drain.reason and not drain.borrower.prefetches:
            draining[drain.borrower.pool].append(_borrower(drain.borrower, counted, drain.reason))
    offers, pools, allowed = [], [], NodeFilter(snapshot.ledger)
    cards = SharedCards(snapshot).by_claim.values()
    for name, pool in snapshot.pools.items():
        offers.append(offer := _Offer(pool, snapshot.availability[name], allowed, cards))
        nodes = tuple(map(_node, pool.nodes.values()))
        borrowers = tuple(running[name]), tuple(draining.pop(name, ()))
        capacity = _count(offer.capacity)
        pools.append(PoolReport(name, capacity, pool.spec.resource, nodes, *borrowers))
    pools += [PoolReport(name, 0, draining=tuple(left)) for name, left in draining.items()]
    progress, wanted = progress_of_workloads(snapshot), snapshot.desired.wanted
    workloads = [_workload(snapshot, wanted[name], progress[name], offers) for name in wanted]
    assignment = snapshot.sync and snapshot.sync.assignment
    for name, why in snapshot.desired.broken.items():
        assigned = assignment.replicas.get(name, 0) if assignment else 0
        workloads.append(WorkloadReport(name, assigned, reason=why[:MAX_REASON], refused=True))
    return tuple(pools), tuple(workloads)


def _awaits_sync(availability: Availability) -> bool:
    """Whether the pool is blocked only until this sync succeeds. The report ignores that."""
    blocked = availability.blocked
    return bool(blocked and blocked.why in (Why.DEGRADED, Why.DISCONNECTED))


def _count(number: int) -> int:
    """A count past the protocol's bound would have the whole report refused."""
    return min(number, MAX_COUNT)


def _borrower(borrower: Borrower, counted: set[str], reason: str = "") -> BorrowerReport:
    """Only the first of a shared card has the GPU, since a control plane adds them up."""
    gpus = 0 if borrower.claim in counted else _count(borrower.gpus)
    counted.add(borrower.claim)
    ready = borrower.ready and not reason
    return BorrowerReport(borrower.name, borrower.workload, borrower.node, gpus, ready, reason)


def _node(node: PoolNode) -> NodeReport:
    idle, product = node.allocatable - node.gpus.tenant, product_of(node.record.labels)
    lent = node_gpus(node)["lent"] if node.gpus.lent else 0
    return NodeReport(node.name, _count(node.allocatable), _count(idle), _count(lent), product)


def _workload(
    snapshot: Snapshot, wanted: Wanted, progress: Progress, offers: list[_Offer]
) -> WorkloadReport:
    """An estimate by GPUs alone. Where CPU or memory then runs out, the reason says so."""
    workload, capacity, room = wanted.workload, 0, 0
    cards, misses = set(), []
    for offer in offers:
        if workload.pool not in (None, offer.pool.name):
            continue
        gpus, shares, kinds = {}, {}, Counter[_Kind]()
        for hardware, node in offer.examples.items():
            if isinstance(size := snapshot.sizer.size(workload, offer.pool, node), Size):
                gpus[hardware], kinds = size.gpus, offer.kinds(workload, size)
                shares.update({hardware: size.share} if size.share else {})
            else:
                misses.append(size)
        if gpus:
            fits = [(k, gpus[k.hardware], n) for k, n in kinds.items() if k.hardware in gpus]
            least, each = min(gpus.values()), min((s.per_card for s in shares.values()), default=1)
            cards.add(0 if shares else least)
            offered = sum(k.offered // g * n for k, g, n in fits)
            capacity += each * min(offer.capacity // least, offered)
            blocked = snapshot.blocked(workload, offer.pool.name)
            if not (blocked and blocked.why is Why.TOO_LATE):
                room += each * min(offer.free // least, sum(k.free // g * n for k, g, n in fits))
                room += sum(card.room_for(shares[h]) for h, card in offer.shared if h in shares)
    cause = _unplaced(snapshot, wanted, progress)
    if misses and not cards:  # else nobody would learn why this cluster is assigned none
        cause = cause or min(misses, key=lambda miss: miss.distance).cause
    if workload.pool and workload.pool not in snapshot.pools:
        cause = Why.NO_SUCH_POOL(workload.pool)
    assert snapshot.sync and snapshot.sync.assignment  # which is where the workload came from
    return WorkloadReport(
        workload.name,
        assigned=snapshot.sync.assignment.replicas[workload.name],
        capacity=_count(capacity),
        room=_count(room),
        gpus=min(cards, default=1),
        reason=str(cause or "")[:MAX_REASON],
        unneeded=workload.replicas - progress.desired,
    )


def _unplaced(snapshot: Snapshot, wanted: Wanted, progress: Progress) -> Cause | None:
    if progress.stalled:
        return progress.stalled.cause
    if progress.failure and progress.failure.of_create:
        return Why.CREATES_FAIL()  # the cause would quote the cluster's own rules
    cause = snapshot.unplaced.get(wanted.workload.name)
    if not cause or any(map(_awaits_sync, snapshot.availability.values())):
        return None
    if cause.why in AWAITING:
        return None  # moving it now would waste the wait
    if any(each and snapshot.health.failures(each) for each in (wanted.workload, wanted.stable)):
        return Why.REPLICAS_FAIL()  # the cause would quote the engine, which can quote a prompt
    return cause
