"""The borrowers that must leave because of a limit, their node, their health or their workload."""

import math
from collections import defaultdict
from itertools import product

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.records import RESIZABLE, Borrower
from gpupoold.policy.lending.availability import lead_time
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reclaim.victims import in_victim_order
from gpupoold.policy.state.ledger import Drain

_Why = tuple[DrainReason, str]
_OVERTAKEN = DrainReason.TENANT_RECLAIM, "a tenant took its room before it was bound"
_NOTICE = 35.0  # longer than the reconciler ever sleeps


@attrs.frozen
class Departures:
    drains: list[Drain]
    wake: float  # monotonic


def plan_departures(snapshot: Snapshot) -> Departures:
    drains: dict[str, Drain] = {}
    wake = math.inf
    for borrower in snapshot.ledger.live.values():
        if why := _out_of_place(snapshot, borrower) or _unwell(snapshot, borrower):
            drains[borrower.name] = Drain(borrower, *why)
        elif not borrower.ready:
            timeout = _startup_timeout(snapshot, borrower)
            wake = min(wake, snapshot.health.deadline(borrower, timeout, snapshot.watched_since))
    staying, rules = snapshot.ledger.live, [_over_node, _crowded_out, _over_replicas, _over_pool]
    if (shown := snapshot.shown) is not None:
        staying = {name: b for name, b in staying.items() if b.uid in shown or not b.uid}
        rules = [_over_replicas, _over_pool]  # the others count tenants
    for rule in rules:  # each sees what the ones before it have left
        if drains:
            staying = {name: each for name, each in staying.items() if name not in drains}
        drains |= {drain.borrower.name: drain for drain in rule(snapshot, staying)}
    return Departures(list(drains.values()), wake)


def _out_of_place(snapshot: Snapshot, borrower: Borrower) -> _Why | None:
    view = snapshot.inventory.pools.get(borrower.pool)
    if not view or view.pool.uid != borrower.pool_uid:
        return DrainReason.POOL_REMOVED, "its pool was deleted"
    availability = snapshot.availability[borrower.pool]
    if availability.drain and availability.hold:
        return availability.drain, availability.hold.message
    site = view.sites.get(borrower.node)
    if not site or borrower.resource != view.pool.spec.resource_name:
        return DrainReason.NODE_UNAVAILABLE, "the node is no longer in the pool"
    if site.skip:
        return DrainReason.NODE_UNAVAILABLE, f"the node is skipped: {site.skip}"
    ends = borrower.closes_at
    if (
        ends
        and ends != availability.closes_at
        and ends - snapshot.wall < lead_time(borrower.grace, 0) + _NOTICE
    ):
        return DrainReason.SPEC_CHANGED, "its deadline was set for a close that has moved"
    desired = snapshot.desired
    known = borrower.workload in desired.wanted or borrower.workload in desired.broken
    return (DrainReason.SCALE_DOWN, "its workload is gone") if desired.known and not known else None


def _unwell(snapshot: Snapshot, borrower: Borrower) -> _Why | None:
    if borrower.ready:
        return None
    if borrower.unschedulable:
        info = snapshot.ledger.nodes[borrower.node]
        kept = any(reservation.hard for reservation in info.reservations.values())
        if kept or any(info.spare.get(name, 0) < 0 for name in borrower.shape.requests):
            return _OVERTAKEN
    timeout = _startup_timeout(snapshot, borrower)
    complaint = snapshot.health.complaint(borrower, timeout, snapshot.watched_since, snapshot.now)
    return (DrainReason.UNHEALTHY, complaint) if complaint else None


def _startup_timeout(snapshot: Snapshot, borrower: Borrower) -> float:
    wanted = snapshot.desired.wanted.get(borrower.workload)
    return wanted.workload.startup_timeout if wanted else math.inf


def _over_node(snapshot: Snapshot, staying: dict[str, Borrower]) -> list[Drain]:
    """A card has failed, or a tenant was bound to room that a borrower had been promised."""
    drains = []
    for view in snapshot.inventory.pools.values():
        for site in view.overfull.values():
            here = [
                borrower
                for borrower in site.info.live.values()
                if borrower.name in staying and borrower.pool == view.pool.name
            ]
            excess = site.gpus.tenant + sum(each.gpus for each in here) - site.allocatable
            here = sorted(in_victim_order(here), key=lambda borrower: borrower.bound)
            for borrower in _enough(here, view.pool.spec.resource_name, excess):
                why = _OVERTAKEN
                if borrower.bound:
                    why = DrainReason.OVER_CAPACITY, f"the node has only {site.allocatable} GPUs"
                drains.append(Drain(borrower, *why))
    return drains


def _crowded_out(snapshot: Snapshot, staying: dict[str, Borrower]) -> list[Drain]:
    """No scheduler preempts for a tenant that is resized in place."""
    drains: dict[str, Drain] = {}
    sites = (site for view in snapshot.inventory.pools.values() for site in view.overfull.values())
    for info, resource in product([site.info for site in sites], RESIZABLE):
        here, excess = [], info.shortfall(resource)
        for borrower in in_victim_order(info.live.values()):
            if borrower.name in staying and borrower.name not in drains:
                here.append(borrower)
            else:
                excess -= borrower.shape.requests.get(resource, 0)
        for borrower in _enough(sorted(here, key=lambda each: each.bound), resource, excess):
            detail = f"a tenant on its node needs its {resource}"
            drains[borrower.name] = Drain(borrower, DrainReason.TENANT_RECLAIM, detail)
    return list(drains.values())


def _over_replicas(snapshot: Snapshot, staying: dict[str, Borrower]) -> list[Drain]:
    replicas: dict[str, list[Borrower]] = defaultdict(list)
    for borrower in staying.values():
        replicas[borrower.workload].append(borrower)
    drains = []
    for name, wanted in snapshot.desired.wanted.items():
        if (excess := len(replicas[name]) - wanted.replicas) > 0:
            revision = wanted.workload.revision
            order = in_victim_order(replicas[name])
            order.sort(key=lambda each: (each.ready, bool(each.uid), each.revision == revision))
            detail = f"{wanted.replicas} replicas are wanted"
            drains += [
                Drain(borrower, DrainReason.SCALE_DOWN, detail) for borrower in order[:excess]
            ]
    return drains


def _over_pool(snapshot: Snapshot, staying: dict[str, Borrower]) -> list[Drain]:
    drains = []
    for name, view in snapshot.inventory.pools.items():
        limit = view.limit if snapshot.shown is None else view.cap
        if view.gpus.lent > limit:
            here = [borrower for borrower in staying.values() if borrower.pool == name]
            excess = sum(borrower.gpus for borrower in here) - limit
            detail = f"the pool may lend {limit} GPUs"
            # A start that has not been seen goes first: its create may have failed.
            order = sorted(in_victim_order(here), key=lambda each: bool(each.uid))
            victims = _enough(order, view.pool.spec.resource_name, excess)
            drains += [Drain(borrower, DrainReason.OVER_CAPACITY, detail) for borrower in victims]
    return drains


def _enough(order: list[Borrower], resource: str, amount: int) -> list[Borrower]:
    """The first of `order` that free so much, less any that can then be spared."""
    taken = []
    for borrower in order:
        if amount > 0:
            taken.append((borrower, held := borrower.shape.requests.get(resource, 0)))
            amount -= held
    needed = []
    for borrower, held in reversed(taken):
        if amount + held > 0:
            needed.append(borrower)
        else:
            amount += held
    return needed
