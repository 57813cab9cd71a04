"""Finds lent room to try for a tenant that some unknown rule keeps out of the room it has."""

from collections.abc import Iterator

import attrs

from gpupoold.api.records.demand import Demand
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.reclaim.search import Room, find_room
from gpupoold.policy.reclaim.slots import scarcest
from gpupoold.policy.state.ledger import Ledger, NodeInfo


def passed_over(ledger: Ledger, demand: Demand) -> set[str]:
    """The nodes with room that needs no drain, which its scheduler could have used."""
    shape = max(demand.pod_sets, key=scarcest).shape
    return {name for name, info in ledger.nodes.items() if could_use(info, shape)}


def find_other_room(ledger: Ledger, demand: Demand, in_vain: set[str]) -> Room | None:
    """Room that takes a drain, on none of the nodes in `in_vain`.

    The rule is likely to go by some label, so nodes whose labels are least like theirs come first.
    """
    shape = max(demand.pod_sets, key=scarcest).shape
    lent = [
        info
        for name, info in ledger.nodes.items()
        if info.live and name not in in_vain and could_use(info, shape, info.live.values())
    ]
    if not lent:
        return None
    seen = {
        label for name in in_vain & ledger.nodes.keys() for label in _labels(ledger.nodes[name])
    }
    unseen = {info.name: len(_labels(info) - seen) for info in lent}
    most = max(unseen.values())
    alike = {name for name, count in unseen.items() if count < most}
    for part in _parts(demand):
        for avoid in (in_vain | alike, in_vain) if alike else (in_vain,):
            if (room := find_room(ledger, part, avoid=avoid)) and room.victims:
                return room
    return None


def _parts(demand: Demand) -> Iterator[Demand]:
    """All of it, then ever fewer of its largest pods: some of the room it has may be good."""
    largest = max(demand.pod_sets, key=scarcest)
    if len(demand.pod_sets) > 1:
        yield demand
    count = largest.count
    while count:
        yield attrs.evolve(demand, pod_sets=(attrs.evolve(largest, count=count),))
        count //= 2


def _labels(info: NodeInfo) -> set[tuple[str, str]]:
    return set(info.node.labels.items()) if info.node else set()
