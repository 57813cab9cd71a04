"""Fits one more waiting tenant in without a drain, by moving the room that is kept for others."""

from collections.abc import Mapping

from gpupoold.api.records.demand import Demand
from gpupoold.policy.reclaim.search import find_room
from gpupoold.policy.reclaim.slots import scarcest
from gpupoold.policy.state.ledger import Ledger, Placement

_MOST = 8  # each costs a search, and a tenant is waiting


def repack(
    ledger: Ledger, demand: Demand, others: Mapping[Demand, Placement]
) -> dict[str, Placement] | None:
    """A place for each, by key. `others` hold firm claims, and the ledger is left as it was."""
    if len(others) > _MOST or all(_bulk(other) == _bulk(demand) for other in others):
        return None
    for other in others:
        ledger.release(other.key)
    found: dict[str, Placement] = {}
    for each in sorted((demand, *others), key=_bulk, reverse=True):
        room = find_room(ledger, each, prefer=others.get(each, ()))
        if not room or room.victims:
            break
        found[each.key] = room.placement
        ledger.reserve(each.key, room.placement, hard=True)
    ledger.release(demand.key)
    for other, placement in others.items():
        ledger.reserve(other.key, placement, hard=True)
    return found if len(found) > len(others) else None


def _bulk(demand: Demand) -> tuple[bool, int, str]:
    return max(map(scarcest, demand.pod_sets))
