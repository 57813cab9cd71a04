"""Finds where a waiting tenant can go, and the borrowers that must leave for it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import chain, islice, permutations
from typing import NamedTuple, TypeVar

import attrs

from gpupoold.api.records import Borrower
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.devices.allocator import Allocator
from gpupoold.policy.fit.dynamic_resources import fit_together
from gpupoold.policy.fit.filters import Fit, blockers
from gpupoold.policy.fit.framework import CycleState, Nodes
from gpupoold.policy.fit.node_resources_fit import spare_for
from gpupoold.policy.reclaim.colocation import PodSetGroup, PodSetInfo, domain_of, pod_set_groups
from gpupoold.policy.reclaim.slots import GoneByNode, Slots, free_nodes
from gpupoold.policy.reclaim.victims import Need, Shortage, in_victim_order, select_victims
from gpupoold.policy.state.ledger import Ledger, Placement
from gpupoold.policy.state.node_info import NodeInfo, add

T = TypeVar("T")

_MAX_ORDERS = 6  # in which pod sets are placed: every order of three
_MAX_RETRIES = 8  # searches, each without one of the victims


@attrs.frozen
class Room:
    placement: Placement
    victims: tuple[Borrower, ...]


class _Plan(NamedTuple):
    placed: Placement
    gone: GoneByNode
    last_rank: int = -1  # how far into the order of victims the current group had to go


def find_room(
    ledger: Ledger,
    demand: Demand,
    *,
    only: str = "",
    prefer: Collection[str] = (),
    avoid: Collection[str] = (),
    drains: bool = True,
) -> Room | None:
    """Room for every pod, or None if there is none even with every borrower gone.

    The demand must hold no reservation. Room that is free or being released comes before a drain.
    A node with a pod that cannot be read comes last, since that pod may hold any of it.
    """
    if ledger.uncertain and not only:
        certain = [name for name in prefer if name not in ledger.uncertain]
        if room := _find_room(ledger, demand, "", certain, {*avoid, *ledger.uncertain}, drains):
            return room
    return _find_room(ledger, demand, only, prefer, avoid, drains)


def _find_room(
    ledger: Ledger,
    demand: Demand,
    only: str,
    prefer: Collection[str],
    avoid: Collection[str],
    drains: bool,
) -> Room | None:
    cycle, nodes = CycleState(ledger, demand), ledger.nodes

    def among(names: Iterable[str]) -> Nodes:
        return {name: ledger.nodes[name] for name in names if name in ledger.nodes}

    if prefer and not only and (room := _Search(cycle, among(prefer)).run(())):
        return room
    named = None if only else _named_nodes(demand)
    if only or avoid or named:
        nodes = among([only] if only else (name for name in named or nodes if name not in avoid))
    search = _Search(cycle, nodes)
    if (room := search.run(())) or not drains:
        return room
    local = (each for info in nodes.values() for each in info.live.values())
    in_order = partial(in_victim_order, for_batch=ledger.for_batch)
    room = search.run(in_order(ledger.drainable() if nodes is ledger.nodes else list(local)))
    if not room or len(room.victims) > _MAX_RETRIES or len(demand.pod_sets) == 1:
        return room
    # One pod set may have taken free room that would have saved another its victim.
    for victim in reversed(in_order(room.victims)):
        if victim in room.victims:
            rest = in_order([each for each in room.victims if each is not victim])
            room = min(room, search.run(rest) or room, key=lambda each: len(each.victims))
    return room


def _named_nodes(demand: Demand) -> list[str] | None:
    """Those to which all of its pods are pinned, if they are."""
    names: list[str] = []
    for pod_set in demand.pod_sets:
        pins = (each for each in pod_set.shape.node_selector if each.key == "metadata.name")
        if not (pin := next((each for each in pins if each.operator == "In"), None)):
            return None
        names += pin.values
    return names


class _Search:
    """Places one group of pod sets after another on some nodes."""

    def __init__(self, cycle: CycleState, nodes: Nodes) -> None:
        self._cycle = cycle
        self._nodes = nodes
        self._groups = pod_set_groups(cycle)
        self._free = {group[0]: free_nodes(nodes, group[0].pod_set) for group in self._groups}

    def run(self, order: Sequence[Borrower]) -> Room | None:
        """Takes victims only from `order`."""
        self._order = order
        tied = self._groups[0][0].topology_keys
        self._ranks = {each.name: rank for rank, each in enumerate(order)} if tied else {}
        if not (plan := _in_turn(self._groups, _Plan({}, {}), self._place_group)):
            return None
        nodes = (self._nodes[name] for name in plan.placed if name in plan.gone)
        victims = (each for info in nodes for each in _needed(info, plan, self._cycle))
        return Room(plan.placed, tuple(victims))

    def _place_group(self, group: PodSetGroup, plan: _Plan) -> _Plan | None:
        """Chooses the domain that has room earliest in the order of victims."""
        first, nodes, start = group[0], self._nodes, plan._replace(last_rank=-1)
        if not first.topology_keys:
            return self._place(first, nodes, self._free[first], self._order, start)
        best, limit = None, len(self._order)
        tried: set[tuple[str, ...] | None] = {None}
        for rank, name in chain(
            ((-1, name) for name in chain(self._free[first], plan.gone)),
            enumerate(each.node for each in self._order),
        ):
            if rank >= limit:
                break
            if (domain := domain_of(self._cycle, group, nodes[name])) not in tried:
                tried.add(domain)
                if found := _in_turn(group, start, partial(self._place_near, nodes[name], limit)):
                    best, limit = found, found.last_rank
        return best

    def _place_near(self, info: NodeInfo, limit: int, one: PodSetInfo, plan: _Plan) -> _Plan | None:
        """Takes only victims in the node's domain that come before `limit` in the order."""
        nodes = one.nodes_near(self._cycle, info, self._nodes)
        ranks = (self._ranks.get(name, limit) for each in nodes.values() for name in each.live)
        order = [self._order[rank] for rank in sorted(ranks) if rank < limit]
        return self._place(one, nodes, free_nodes(nodes, one.pod_set), order, plan)

    def _place(
        self, one: PodSetInfo, nodes: Nodes, free: Nodes, order: Sequence[Borrower], plan: _Plan
    ) -> _Plan | None:
        fit = Fit(self._cycle, one.pod_set, plan.placed, one.colocated)
        slots = Slots(fit, nodes, free, plan.gone)
        if (taken := slots.make_room(order)) is None:
            return None
        placed = dict(plan.placed)
        for node, count in slots.assign().items():
            placed[node] = (*placed.get(node, ()), attrs.evolve(one.pod_set, count=count))
        rank = max([plan.last_rank, *(self._ranks.get(each.name, -1) for each in taken)])
        return _Plan(placed, slots.gone, rank)


def _in_turn(
    items: Sequence[T], start: _Plan, place: Callable[[T, _Plan], _Plan | None]
) -> _Plan | None:
    """Places the items in order, and tries other orders if one blocks another."""
    for order in islice(permutations(items), _MAX_ORDERS):
        plan = start
        for item in order:
            if not (further := place(item, plan)):
                break
            plan = further
        else:
            return plan
        if plan is start:
            return None  # it does not fit even alone
    return None


@attrs.define
class _WithDevices:
    """A need for resources, and for the devices of some pods' claims."""

    _resources: Need
    _info: NodeInfo
    _pod_sets: list[PodSet]
    _gone: list[Borrower] = attrs.Factory(list)
    _allocator: Allocator = attrs.Factory(Allocator)

    def is_met(self) -> bool:
        return self._resources.is_met() and self._fit(self._gone)

    def take(self, borrower: Borrower) -> None:
        self._resources.take(borrower)
        self._gone.append(borrower)

    def reprieve(self, borrower: Borrower) -> bool:
        others = [each for each in self._gone if each is not borrower]
        if spared := self._fit(others) and self._resources.reprieve(borrower):
            self._gone = others
        return spared

    def _fit(self, gone: list[Borrower]) -> bool:
        return fit_together(self._allocator, self._info, self._pod_sets, gone)


def _needed(info: NodeInfo, plan: _Plan, cycle: CycleState) -> list[Borrower]:
    """The node's victims, now that it is known which pods go there."""
    placed = plan.placed[info.name]
    asked: dict[str, int] = {}
    for pod_set in placed:
        add(asked, pod_set.shape.requests, pod_set.count)
    certain = [each for pod_set in placed for each in blockers(cycle, info, pod_set)]
    spare = spare_for(info, max(placed, key=lambda each: each.shares_cards))
    shortage: Need = Shortage({name: n - spare.get(name, 0) for name, n in asked.items()})
    if any(cycle.ledger.asks_for_devices(each.shape) for each in placed):
        shortage = _WithDevices(shortage, info, [*cycle.reserved(info), *placed])
    if not certain and shortage.is_met():
        return []
    # A borrower that is not bound yet would beat the tenant to the freed room.
    certain += [each for each in info.live.values() if not each.bound]
    victims = {each.name: each for each in certain}
    for each in victims.values():
        shortage.take(each)
    gone = in_victim_order(plan.gone[info.name], cycle.ledger.for_batch)
    others = [each for each in gone if each.name not in victims]
    return [*victims.values(), *reversed(select_victims(shortage, others))]
