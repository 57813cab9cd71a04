"""Questions about, and changes to, the room that the ledger reserves for waiting tenants."""

from collections.abc import Mapping

from gpupoold.api.records import Borrower
from gpupoold.api.records.demand import Demand
from gpupoold.policy.reclaim.search import find_room
from gpupoold.policy.reclaim.slots import scarcest
from gpupoold.policy.state.ledger import Ledger, NodeInfo, Placement

_MAX_MOVED = 8  # each costs a search, while a tenant is waiting


def is_free(info: NodeInfo, key: str) -> bool:
    """Whether nothing that is still leaving the node holds the room."""
    return all(
        not (info.draining and (each.whole_node or each.shape.anti_affinity))
        and all(info.spare.get(r, 0) >= info.releasing(r) for r in each.shape.requests)
        for each in info.reservations[key].pod_sets
    )


def unbound_borrowers(info: NodeInfo) -> tuple[Borrower, ...]:
    """Those that could take the room first, if the node is being cleared."""
    clearing = info.draining or any(amount < 0 for amount in info.spare.values())
    return tuple(each for each in info.live.values() if clearing and not each.bound)


def repack(
    ledger: Ledger, demand: Demand, others: Mapping[Demand, Placement]
) -> dict[str, Placement] | None:
    """Looks for a place for every demand with no drain, by moving the others' hard reservations.

    The ledger is left as it was.
    """
    if len(others) > _MAX_MOVED or all(_size(other) == _size(demand) for other in others):
        return None
    for other in others:
        ledger.release(other.key)
    found: dict[str, Placement] = {}
    try:
        for each in sorted((demand, *others), key=_size, reverse=True):
            room = find_room(ledger, each, prefer=others.get(each, ()))
            if not room or room.victims:
                break
            found[each.key] = room.placement
            ledger.reserve(each.key, room.placement, hard=True)
    finally:
        ledger.release(demand.key)
        for other, placement in others.items():
            ledger.reserve(other.key, placement, hard=True)
    return found if len(found) > len(others) else None


def _size(demand: Demand) -> tuple[bool, int, str]:
    return max(map(scarcest, demand.pod_sets))
