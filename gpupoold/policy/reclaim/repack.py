"""Spares drains by packing the room of tenants that wait together.

A scheduler knows nothing of reservations. It binds a small tenant on the first GPU that a drain
frees, which may be part of a large tenant's room, and the small one's own room is left over.
"""

from collections.abc import Mapping
from functools import partial

import attrs

from gpupoold.api.records.demand import Demand
from gpupoold.policy.fit.filters import could_use, still_fits
from gpupoold.policy.reclaim.search import Room, find_room
from gpupoold.policy.reclaim.slots import scarcest
from gpupoold.policy.state.ledger import Ledger, Placement
from gpupoold.policy.state.node_info import NodeInfo

_MAX_MOVED = 8  # each costs a search, while a tenant is waiting

Reserved = Mapping[Demand, Placement]


def repack(ledger: Ledger, demand: Demand, others: Reserved) -> dict[Demand, Placement] | None:
    """New places for the demand and for some of the others, with no drain.

    The ledger is left as it was.
    """
    if len(others) > _MAX_MOVED:
        others = _on_best_node(ledger, demand, others)
    size = partial(_size, ledger)
    if all(size(other) == size(demand) for other in others):
        return None
    for other in others:
        ledger.release(other.key)
    found: dict[Demand, Placement] = {}
    try:
        for each in sorted((demand, *others), key=size, reverse=True):
            if not (room := find_room(ledger, each, prefer=others.get(each, ()), drains=False)):
                break
            found[each] = room.placement
            ledger.reserve(each.key, room.placement, hard=True)
        # A topology spread constraint may count the pods that were placed later.
        if not all(still_fits(ledger, d, ledger.nodes[n]) for d in found for n in found[d]):
            return None
    finally:
        ledger.release(demand.key)
        for other, placement in others.items():
            ledger.reserve(other.key, placement, hard=True)
    return found if len(found) > len(others) else None


def beside_others(
    ledger: Ledger, demand: Demand, others: Reserved, room: Room, avoid: set[str]
) -> Room:
    """In a burst, room on nodes that are being cleared already, if that costs no more than `room`.

    Every node that a burst touches can be left with a GPU or two that no tenant fits on.
    """
    if len(others) <= _MAX_MOVED:
        return room
    near = {name for placement in others.values() for name in placement}
    found = find_room(ledger, demand, avoid=avoid | (ledger.nodes.keys() - near))
    if not found or len(found.victims) > len(room.victims):
        return room
    highest = max(each.priority for each in room.victims)
    return found if all(each.priority <= highest for each in found.victims) else room


def _on_best_node(ledger: Ledger, demand: Demand, others: Reserved) -> Reserved:
    """The smallest tenants of the node on which the least must move for its largest pod to fit."""
    largest = max(demand.pod_sets, key=scarcest)
    size, (_, amount, resource) = _size(ledger, demand), scarcest(largest)
    any_size = attrs.evolve(largest.shape, requests={})
    smaller: dict[NodeInfo, list[tuple[int, Demand]]] = {}
    for other, placement in others.items():
        if len(placement) == 1 and _size(ledger, other) < size:
            asked = sum(p.shape.requests.get(resource, 0) * p.count for p in other.pod_sets)
            smaller.setdefault(ledger.nodes[next(iter(placement))], []).append((asked, other))
    best: tuple[tuple[int, int], list[Demand]] | None = None
    for info, tenants in smaller.items():
        moved, freed, short = [], 0, amount - info.spare.get(resource, 0)
        for asked, other in sorted(tenants, key=lambda each: each[0])[:_MAX_MOVED]:
            if asked and freed < short:
                moved.append(other)
                freed += asked
        cost = freed, -len(moved)
        if 0 < short <= freed and (not best or cost < best[0]) and could_use(info, any_size):
            best = cost, moved
    return {other: others[other] for other in best[1]} if best else {}


def _size(ledger: Ledger, demand: Demand) -> tuple[int, tuple[bool, int, str]]:
    return max((ledger.claims.of(p.shape.claims).size, scarcest(p)) for p in demand.pod_sets)
