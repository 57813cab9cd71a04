"""The borrowers that must leave because of a limit, their node, their health or their workload."""

import math
from collections import defaultdict
from itertools import product

import attrs

from gpupoold.api.names import Reason
from gpupoold.api.records import RESIZABLE, Borrower
from gpupoold.policy.ledger import Drain
from gpupoold.policy.situation import Situation
from gpupoold.policy.stance import lead_time
from gpupoold.policy.victims import in_victim_order

_Why = tuple[Reason, str]
_OVERTAKEN = Reason.TENANT_RECLAIM, "a tenant took its room before it was bound"
_NOTICE = 35.0  # longer than the reconciler ever sleeps


@attrs.frozen
class Departures:
    drains: list[Drain]
    wake: float  # monotonic


def plan_departures(situation: Situation) -> Departures:
    drains: dict[str, Drain] = {}
    wake = math.inf
    for borrower in situation.ledger.live.values():
        if why := _out_of_place(situation, borrower) or _unwell(situation, borrower):
            drains[borrower.name] = Drain(borrower, *why)
        elif not borrower.ready:
            timeout = _startup_timeout(situation, borrower)
            wake = min(wake, situation.health.deadline(borrower, timeout, situation.watched_since))
    staying, rules = situation.ledger.live, [_over_node, _crowded_out, _over_replicas, _over_pool]
    if (shown := situation.shown) is not None:
        staying = {name: b for name, b in staying.items() if b.uid in shown or not b.uid}
        rules = [_over_replicas, _over_pool]  # the others count tenants
    for rule in rules:  # each sees what the ones before it have left
        if drains:
            staying = {name: each for name, each in staying.items() if name not in drains}
        drains |= {drain.borrower.name: drain for drain in rule(situation, staying)}
    return Departures(list(drains.values()), wake)


def _out_of_place(situation: Situation, borrower: Borrower) -> _Why | None:
    view = situation.survey.pools.get(borrower.pool)
    if not view or view.pool.uid != borrower.pool_uid:
        return Reason.POOL_REMOVED, "its pool was deleted"
    stance = situation.stances[borrower.pool]
    if stance.drain and stance.hold:
        return stance.drain, stance.hold.message
    site = view.sites.get(borrower.node)
    if not site or borrower.resource != view.pool.spec.resource_name:
        return Reason.NODE_UNAVAILABLE, "the node is no longer in the pool"
    if site.skip:
        return Reason.NODE_UNAVAILABLE, f"the node is skipped: {site.skip}"
    ends = borrower.closes_at
    if (
        ends
        and ends != stance.closes_at
        and ends - situation.wall < lead_time(borrower.grace, 0) + _NOTICE
    ):
        return Reason.SPEC_CHANGED, "its deadline was set for a close that has moved"
    desired = situation.desired
    known = borrower.workload in desired.wanted or borrower.workload in desired.broken
    return (Reason.SCALE_DOWN, "its workload is gone") if desired.known and not known else None


def _unwell(situation: Situation, borrower: Borrower) -> _Why | None:
    if borrower.ready:
        return None
    if borrower.unschedulable:
        book = situation.ledger.books[borrower.node]
        kept = any(claim.firm for claim in book.claims.values())
        if kept or any(book.spare.get(name, 0) < 0 for name in borrower.shape.requests):
            return _OVERTAKEN
    timeout = _startup_timeout(situation, borrower)
    complaint = situation.health.complaint(
        borrower, timeout, situation.watched_since, situation.now
    )
    return (Reason.UNHEALTHY, complaint) if complaint else None


def _startup_timeout(situation: Situation, borrower: Borrower) -> float:
    wanted = situation.desired.wanted.get(borrower.workload)
    return wanted.workload.startup_timeout if wanted else math.inf


def _over_node(situation: Situation, staying: dict[str, Borrower]) -> list[Drain]:
    """A card has failed, or a tenant was bound to room that a borrower had been promised."""
    drains = []
    for view in situation.survey.pools.values():
        for site in view.overfull.values():
            here = [
                borrower
                for borrower in site.book.live.values()
                if borrower.name in staying and borrower.pool == view.pool.name
            ]
            excess = site.gpus.tenant + sum(each.gpus for each in here) - site.allocatable
            here = sorted(in_victim_order(here), key=lambda borrower: borrower.bound)
            for borrower in _enough(here, view.pool.spec.resource_name, excess):
                why = _OVERTAKEN
                if borrower.bound:
                    why = Reason.OVER_CAPACITY, f"the node has only {site.allocatable} GPUs"
                drains.append(Drain(borrower, *why))
    return drains


def _crowded_out(situation: Situation, staying: dict[str, Borrower]) -> list[Drain]:
    """No scheduler preempts for a tenant that is resized in place."""
    drains: dict[str, Drain] = {}
    sites = (site for view in situation.survey.pools.values() for site in view.overfull.values())
    for book, resource in product([site.book for site in sites], RESIZABLE):
        here, excess = [], book.shortfall(resource)
        for borrower in in_victim_order(book.live.values()):
            if borrower.name in staying and borrower.name not in drains:
                here.append(borrower)
            else:
                excess -= borrower.shape.requests.get(resource, 0)
        for borrower in _enough(sorted(here, key=lambda each: each.bound), resource, excess):
            detail = f"a tenant on its node needs its {resource}"
            drains[borrower.name] = Drain(borrower, Reason.TENANT_RECLAIM, detail)
    return list(drains.values())


def _over_replicas(situation: Situation, staying: dict[str, Borrower]) -> list[Drain]:
    replicas: dict[str, list[Borrower]] = defaultdict(list)
    for borrower in staying.values():
        replicas[borrower.workload].append(borrower)
    drains = []
    for name, wanted in situation.desired.wanted.items():
        if (excess := len(replicas[name]) - wanted.replicas) > 0:
            revision = wanted.workload.revision
            order = in_victim_order(replicas[name])
            order.sort(key=lambda each: (each.ready, bool(each.uid), each.revision == revision))
            detail = f"{wanted.replicas} replicas are wanted"
            drains += [Drain(borrower, Reason.SCALE_DOWN, detail) for borrower in order[:excess]]
    return drains


def _over_pool(situation: Situation, staying: dict[str, Borrower]) -> list[Drain]:
    drains = []
    for name, view in situation.survey.pools.items():
        limit = view.limit if situation.shown is None else view.cap
        if view.gpus.lent > limit:
            here = [borrower for borrower in staying.values() if borrower.pool == name]
            excess = sum(borrower.gpus for borrower in here) - limit
            detail = f"the pool may lend {limit} GPUs"
            # A start that has not been seen goes first: its create may have failed.
            order = sorted(in_victim_order(here), key=lambda each: bool(each.uid))
            victims = _enough(order, view.pool.spec.resource_name, excess)
            drains += [Drain(borrower, Reason.OVER_CAPACITY, detail) for borrower in victims]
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
