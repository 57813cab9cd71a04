"""The borrowers that must leave because of their pool, node, workload or health, or a limit."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import product

from gpupoold.api.names import QoS, is_device_resource
from gpupoold.api.records import RESIZABLE, Borrower, gpus_of
from gpupoold.policy.lending.availability import lead_time
from gpupoold.policy.lending.outdated import find_surge, scale_down_order
from gpupoold.policy.lending.overdue import overdue
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.lending.spread import sparing_two_nodes
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.reclaim.victims import Shortage, beyond, in_victim_order, select_victims
from gpupoold.policy.specs.allowlist import forbidden_name
from gpupoold.policy.state.ledger import Drain
from gpupoold.policy.state.pool_inventory import PoolNode

LONGEST_SLEEP = 30.0  # between two plans
_CLAIM_DUE = 15.0  # after its pod, and longer than a create may take

_Borrowers = dict[str, Borrower]  # by name


def enforce_limits(snapshot: Snapshot) -> tuple[list[Drain], float]:
    """The drains to begin, and when a borrower that is not ready yet runs out of time."""
    drains: dict[str, Drain] = {}
    live, wake = snapshot.ledger.live, math.inf
    for borrower in _in_question(snapshot):
        if cause := _misplaced(snapshot, borrower) or _unhealthy(snapshot, borrower):
            drains[borrower.name] = Drain(borrower, cause)
        elif not borrower.ready:
            wake = min(wake, _ready_by(snapshot, borrower))
            if (stalls := snapshot.health.stalls_at(borrower)) > snapshot.now:
                wake = min(wake, stalls)  # status is to say so
            claim_due = snapshot.health.unbound_since(borrower) + _CLAIM_DUE
            if is_device_resource(borrower.resource) and claim_due > snapshot.now:
                wake = min(wake, claim_due)
    staying = live
    rules = [_above_tenant, _over_node, _crowded_out, _over_replicas, overdue, _over_pool]
    if (relisted := snapshot.watches.relisted) is not None:
        # Pods that are gone may still be counted, so the rules that count tenants wait.
        staying = {name: b for name, b in live.items() if b.uid in relisted or not b.uid}
        rules = [_over_replicas, _over_pool]
    for rule in rules:  # each sees what the ones before it have left
        if drains:
            staying = {name: each for name, each in staying.items() if name not in drains}
        drains |= {drain.borrower.name: drain for drain in rule(snapshot, staying)}
    surplus = [Drain(each, Why.NOT_ALLOWED()) for each in _not_allowed(snapshot, drains)]
    return [*drains.values(), *surplus], wake


def enforce_pool_limits(snapshot: Snapshot) -> list[Drain]:
    """Only the owner's brake, windows and caps, which need no workload and no waiting tenant."""
    drains, staying = [], {}
    for name, borrower in snapshot.ledger.live.items():
        availability = snapshot.availability.get(borrower.pool)
        if cause := availability.drain if availability else Why.POOL_DELETED():
            drains.append(Drain(borrower, cause))
        else:
            staying[name] = borrower
    return [*drains, *_over_pool(snapshot, staying)]


def _in_question(snapshot: Snapshot) -> Collection[Borrower]:
    """One that serves can be misplaced only with its node, or with all that are like it."""
    ledger = snapshot.ledger
    if snapshot.misplacing or any(_misplaced(snapshot, b) for b, _ in ledger.replicas.kinds()):
        return ledger.live.values()
    return ledger.replicas.unsettled.values()


def _misplaced(snapshot: Snapshot, borrower: Borrower) -> Cause | None:
    pool = snapshot.pools.get(borrower.pool)
    if not pool or pool.record.uid != borrower.pool_uid:
        return Why.POOL_DELETED()
    availability = snapshot.availability[borrower.pool]
    if availability.drain:
        return availability.drain
    node = pool.nodes.get(borrower.node)
    if not node or borrower.resource != node.resource:
        return Why.NODE_LEFT_POOL()
    if node.skip:
        return Why.NODE_SKIPPED(node.skip)
    if pool.spec.device_class_name and (cause := _without_devices(snapshot, borrower, node)):
        return cause
    # The kubelet ends a pod at its activeDeadlineSeconds, so it must have drained by then.
    ends = borrower.closes_at
    if (
        ends
        and ends != availability.closes_at
        and ends - snapshot.wall < lead_time(borrower.grace, 0) + LONGEST_SLEEP + 5
    ):
        return Why.CLOSE_MOVED()
    desired = snapshot.desired
    listed = borrower.workload in desired.wanted or borrower.workload in desired.broken
    return Why.WORKLOAD_DELETED() if desired.known and not listed else None


def _without_devices(snapshot: Snapshot, borrower: Borrower, node: PoolNode) -> Cause | None:
    catalog, lost = snapshot.ledger.catalog, node.info.holdings.lost.get(borrower.claim)
    if not catalog.visible or snapshot.watches.stale:
        return None
    # A driver that restarts may withdraw its devices for a moment. A taint is meant.
    if lost and (lost in node.info.devices.bits or not node.in_doubt):
        return Why.DEVICE_LOST(lost)
    has_claim = f"{borrower.shape.namespace}/{borrower.claim}" in catalog.claims
    is_late = snapshot.now >= snapshot.health.unbound_since(borrower) + _CLAIM_DUE
    return Why.CLAIM_MISSING() if is_late and not has_claim else None


def _unhealthy(snapshot: Snapshot, borrower: Borrower) -> Cause | None:
    if borrower.ready:
        return None
    node = snapshot.pools[borrower.pool].nodes[borrower.node]
    if node.hold and (borrower.failed or borrower.unschedulable):
        return Why.NODE_FAULT(node.hold.facts[0], quoting=borrower.error)
    if borrower.unschedulable:
        info = snapshot.ledger.nodes[borrower.node]
        reserved = any(each.hard for each in info.reservations.values())
        if reserved or any(map(info.is_overcommitted, borrower.shape.requests)):
            return Why.TENANT_TOOK_ROOM()
    if borrower.failed or borrower.unschedulable:
        return Why.FAILED(borrower.error) if borrower.error else Why.ENGINE_ENDED()
    if snapshot.now < _ready_by(snapshot, borrower):
        return None
    return snapshot.health.timed_out(borrower, _startup_timeout(snapshot, borrower))


def _ready_by(snapshot: Snapshot, borrower: Borrower) -> float:
    since = snapshot.watches.pods_since if snapshot.watches.pods_fresh else math.inf
    # The pods of a node that is not ready are marked unready, whatever their state.
    since = max(since, snapshot.pools[borrower.pool].nodes[borrower.node].ready_since)
    return snapshot.health.deadline(borrower, _startup_timeout(snapshot, borrower), since)


def _startup_timeout(snapshot: Snapshot, borrower: Borrower) -> float:
    wanted = snapshot.desired.wanted.get(borrower.workload)
    return wanted.workload.startup_timeout if wanted else math.inf


def _above_tenant(snapshot: Snapshot, staying: _Borrowers) -> Iterator[Drain]:
    """The scheduler would evict that tenant first. These are started again below it."""
    if (lowest := snapshot.priorities.lowest) <= QoS.CRITICAL.priority:
        above = snapshot.ledger.replicas.where(lambda each: each.priority >= lowest)
        yield from (Drain(b, Why.NOT_BELOW_TENANT(lowest)) for b in above if b.name in staying)


def _over_node(snapshot: Snapshot, staying: _Borrowers) -> Iterator[Drain]:
    """A card has failed, or a tenant was bound to room that a borrower had been promised."""
    for pool in snapshot.pools.values():
        for node in pool.overfull.values():
            here = [b for b in node.info.live.values() if b.name in staying and b.pool == pool.name]
            most = node.allocatable - node.gpus.tenant
            over = Why.OVER_NODE_CAPACITY(node.allocatable)
            for victim in beyond(most, node.resource, _unbound_first(snapshot, here)):
                yield Drain(victim, over if victim.bound else Why.TENANT_TOOK_ROOM())


def _crowded_out(snapshot: Snapshot, staying: _Borrowers) -> Iterator[Drain]:
    """No scheduler preempts for a tenant that is resized in place, so we make the room."""
    taken = set[str]()
    nodes = [node.info for pool in snapshot.pools.values() for node in pool.overfull.values()]
    for info, resource in product(nodes, RESIZABLE):
        here, shortage = [], Shortage({resource: info.shortfall(resource)})
        for borrower in _unbound_first(snapshot, info.live.values()):
            if borrower.name in staying and borrower.name not in taken:
                here.append(borrower)
            else:
                shortage.take(borrower)
        for victim in select_victims(shortage, here):
            taken.add(victim.name)
            yield Drain(victim, Why.TENANT_RESIZED(resource))


def _unbound_first(snapshot: Snapshot, borrowers: Collection[Borrower]) -> list[Borrower]:
    return sorted(
        in_victim_order(borrowers, snapshot.ledger.for_batch), key=lambda each: each.bound
    )


def _over_replicas(snapshot: Snapshot, staying: _Borrowers) -> Iterator[Drain]:
    """One more may stay while it starts, and then the one that it replaces leaves."""
    for name, wanted in snapshot.desired.wanted.items():
        if len(live := snapshot.ledger.replicas.of(name).all) <= wanted.replicas:
            continue
        replicas = [each for each in live.values() if each.name in staying]
        if (excess := len(replicas) - wanted.replicas) <= 0:
            continue
        order = scale_down_order(wanted, replicas)
        if surge := find_surge(snapshot, wanted, replicas):
            new, (old, cause, *_) = surge
            order, excess = [each for each in order if each is not new], excess - 1
            if new.ready or not old.ready:
                yield Drain(old, cause)
        yield from (Drain(each, Why.OVER_REPLICAS(wanted.replicas)) for each in order[:excess])


def _over_pool(snapshot: Snapshot, staying: _Borrowers) -> Iterator[Drain]:
    for name, pool in snapshot.pools.items():
        limit = pool.limit if snapshot.watches.relisted is None else pool.cap
        if pool.gpus.lent > limit:
            here = [borrower for borrower in staying.values() if borrower.pool == name]
            counts, wanted = Counter(b.workload for b in staying.values()), snapshot.desired.wanted
            surging = {name for name, each in wanted.items() if counts[name] > each.replicas}
            order = sparing_two_nodes(in_victim_order(here))
            order.sort(key=lambda each: each.name not in snapshot.ledger.for_batch)
            # Before those: 1. a start that is unseen, and so may have failed  2. a surge
            order.sort(key=lambda b: (bool(b.uid), b.ready or b.workload not in surging))
            most = limit
            if limit < pool.cap:
                # A GPU that is freed on a resting node adds nothing to the reserve. It would
                # only lower the limit again, until every borrower there had gone.
                order.sort(key=lambda each: pool.nodes[each.node].resting)
                resting = gpus_of(each for each in here if pool.nodes[each.node].resting)
                most = min(max(limit, resting), pool.cap)
            for victim in beyond(most, pool.spec.resource, order):
                yield Drain(victim, Why.OVER_POOL_LIMIT(limit))


def _not_allowed(snapshot: Snapshot, leaving: Collection[str]) -> Iterator[Borrower]:
    """A remote workload that is refused, broken or not yet known keeps its borrowers, unless the
    control plane asks for fewer or a name of theirs is no longer allowed."""
    if not (sync := snapshot.sync):
        return
    kept = defaultdict[str, list[Borrower]](list)
    for each in snapshot.ledger.replicas.where(lambda b: b.workload not in snapshot.desired.wanted):
        if each.name not in leaving:
            if forbidden_name(each, sync.allow_models) is None:
                kept[each.workload].append(each)
            else:
                yield each
    for name, replicas in sync.assignment.replicas.items() if sync.assignment else ():
        yield from sorted(kept[name], key=lambda each: (not each.ready, each.created))[replicas:]
