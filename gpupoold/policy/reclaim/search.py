"""Where a waiting tenant can go, and the borrowers that must leave for it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, permutations
from typing import NamedTuple, TypeVar

import attrs

from gpupoold.api.records import Borrower
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.fit.filters import Fit, Nodes, Surroundings, obstacles, spare_for
from gpupoold.policy.reclaim.colocation import Cohort, Part, cohorts, domain_around, ground
from gpupoold.policy.reclaim.slots import Gone, Slots, roomy
from gpupoold.policy.reclaim.victims import in_victim_order
from gpupoold.policy.state.ledger import Ledger, NodeInfo, Placement, add

T = TypeVar("T")

_ORDERS = 6  # of a gang's kinds of member; every order, for up to three kinds
_SECOND_LOOKS = 8  # each is a search of its own


@attrs.frozen
class Room:
    placement: Placement
    victims: tuple[Borrower, ...]


class _Plan(NamedTuple):
    placed: Placement
    gone: Gone
    taken: tuple[Borrower, ...] = ()  # for the cohort in hand


def find_room(
    ledger: Ledger,
    demand: Demand,
    *,
    only: str = "",
    prefer: Collection[str] = (),
    avoid: Collection[str] = (),
) -> Room | None:
    """Room for every member, or None if there is none even with every borrower gone.

    The demand must hold no claim. Room that is free or being released comes before any drain.
    """
    around = Surroundings(ledger, demand)

    def among(names: Iterable[str]) -> _Finder:
        return _Finder(around, {name: ledger.nodes[name] for name in names if name in ledger.nodes})

    if prefer and not only and (room := among(prefer).find(())):
        return room
    names = (
        [only] if only else [name for name in ledger.nodes if name not in avoid] if avoid else None
    )
    finder = _Finder(around, ledger.nodes) if names is None else among(names)
    if room := finder.find(()):
        return room
    local = (each for info in finder.nodes.values() for each in info.live.values())
    room = finder.find(in_victim_order(ledger.live.values() if names is None else list(local)))
    if not room or len(room.victims) > _SECOND_LOOKS or len(demand.pod_sets) == 1:
        return room
    # One kind of member may have taken free room that would have saved another kind its victim.
    for victim in reversed(in_victim_order(room.victims)):
        if victim in room.victims:
            rest = in_victim_order([each for each in room.victims if each is not victim])
            room = min(room, finder.find(rest) or room, key=lambda each: len(each.victims))
    return room


class _Finder:
    """Looks among some nodes, going over all of them only once for each kind of member."""

    def __init__(self, around: Surroundings, nodes: Nodes) -> None:
        self.around = around
        self.nodes = nodes
        self._cohorts = cohorts(around)
        self._roomy: dict[Part, Nodes] = {}

    def find(self, order: Sequence[Borrower]) -> Room | None:
        """Takes victims only from `order`."""
        plan = _in_turn(self._cohorts, _Plan({}, {}), _Walk(self, order).settle)
        if not plan:
            return None
        nodes, placed = self.nodes, plan.placed
        victims = (_needed(nodes[name], placed[name], plan.gone.get(name, ())) for name in placed)
        return Room(placed, tuple(victim for some in victims for victim in some))

    def roomy(self, part: Part) -> Nodes:
        if part not in self._roomy:
            self._roomy[part] = roomy(self.nodes, part.members)
        return self._roomy[part]


class _Walk:
    """One pass through an order of victims."""

    def __init__(self, finder: _Finder, order: Sequence[Borrower]) -> None:
        self._finder = finder
        self._order = order

    def settle(self, cohort: Cohort, plan: _Plan) -> _Plan | None:
        """Places a cohort in the domain that the walk is the first to make room in."""
        finder, start = self._finder, plan._replace(taken=())
        if not cohort[0].keys:
            return self._place(cohort[0], finder.nodes, finder.roomy(cohort[0]), self._order, start)
        best, limit = None, len(self._order)
        tried: set[tuple[str, ...] | None] = {None}
        for rank, info in self._leads(cohort[0], plan):
            if rank >= limit:
                break
            if (domain := domain_around(finder.around, cohort, info)) not in tried and domain:
                tried.add(domain)
                parts = ground(finder.around, cohort, info, finder.nodes)
                if found := _in_turn(parts, start, partial(self._place_within, limit)):
                    best, limit = found, max((self._rank[b.name] for b in found.taken), default=-1)
        return best

    def _leads(self, part: Part, plan: _Plan) -> Iterator[tuple[int, NodeInfo]]:
        """Each node that could take the part, with how far the walk must have come by then."""
        nodes = self._finder.nodes
        yield from ((-1, info) for info in self._finder.roomy(part).values())
        yield from ((-1, nodes[name]) for name in plan.gone)
        yield from ((rank, nodes[each.node]) for rank, each in enumerate(self._order))

    @cached_property
    def _rank(self) -> dict[str, int]:
        return {each.name: rank for rank, each in enumerate(self._order)}

    def _place_within(self, limit: int, where: tuple[Part, Nodes], plan: _Plan) -> _Plan | None:
        part, nodes = where
        ranks = (self._rank.get(name, limit) for info in nodes.values() for name in info.live)
        order = [self._order[rank] for rank in sorted(ranks) if rank < limit]
        return self._place(part, nodes, roomy(nodes, part.members), order, plan)

    def _place(
        self, part: Part, nodes: Nodes, free: Nodes, order: Sequence[Borrower], plan: _Plan
    ) -> _Plan | None:
        fit = Fit(self._finder.around, part.members, plan.placed, escorted=part.escorted)
        slots = Slots(fit, nodes, free, plan.gone)
        if (taken := slots.make_room(order)) is None:
            return None
        placed = dict(plan.placed)
        for node, count in slots.assign().items():
            placed[node] = (*placed.get(node, ()), attrs.evolve(part.members, count=count))
        return _Plan(placed, slots.gone, (*plan.taken, *taken))


def _in_turn(
    items: Sequence[T], start: _Plan, step: Callable[[T, _Plan], _Plan | None]
) -> _Plan | None:
    """Places one after another, and in other orders if an earlier one is in a later one's way."""
    for order in islice(permutations(items), _ORDERS):
        plan = start
        for item in order:
            if not (further := step(item, plan)):
                break
            plan = further
        else:
            return plan
        if plan is start:
            return None  # it does not fit even alone
    return None


def _needed(info: NodeInfo, placed: tuple[PodSet, ...], gone: Sequence[Borrower]) -> list[Borrower]:
    """Those of `gone` that cannot be spared, now that it is known what goes on the node."""
    if not gone:
        return []
    asked: dict[str, int] = {}
    certain: list[Borrower] = []
    for members in placed:
        add(asked, members.shape.requests, members.count)
        certain += obstacles(info, members)
    spare = spare_for(info, max(placed, key=lambda members: members.shares_cards))
    short = {name: amount - spare.get(name, 0) for name, amount in asked.items()}
    if not certain and all(amount <= 0 for amount in short.values()):
        return []
    # One that is not bound yet would beat the tenant to the freed room.
    certain += [borrower for borrower in info.live.values() if not borrower.bound]
    victims = {borrower.name: borrower for borrower in certain}
    optional = [borrower for borrower in in_victim_order(gone) if borrower.name not in victims]
    victims |= {borrower.name: borrower for borrower in optional}
    for borrower in victims.values():
        add(short, borrower.shape.requests, -1)
    for borrower in reversed(optional):
        held = borrower.shape.requests
        if all(short[name] + held.get(name, 0) <= 0 for name in asked):
            add(short, held)
            del victims[borrower.name]
    return list(victims.values())
