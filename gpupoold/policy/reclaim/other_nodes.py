"""Finds lent room to try for a tenant that some unknown rule keeps out of the room it has."""

from collections.abc import Iterator, Mapping

import attrs

from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.fit.dynamic_resources import DynamicResources
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.fit.framework import Gone
from gpupoold.policy.fit.node_resources_fit import NodeResourcesFit
from gpupoold.policy.reclaim.search import Room, find_room
from gpupoold.policy.reclaim.slots import scarcest
from gpupoold.policy.state.ledger import Ledger
from gpupoold.policy.state.node_info import NodeInfo


def passed_over(ledger: Ledger, demand: Demand) -> set[str]:
    """The nodes with free room that its scheduler has not used, and where a drain adds nothing."""
    pods = max(demand.pod_sets, key=scarcest)
    free = (info for info in ledger.nodes.values() if could_use(info, pods.shape))
    return {info.name for info in free if not _drain_helps(info, pods)}


def find_other_room(ledger: Ledger, demand: Demand, in_vain: set[str]) -> Room | None:
    """Room that takes a drain, on none of the nodes in `in_vain`.

    The rule is likely to go by some label, so nodes whose labels are least like theirs come first.
    """
    pods = max(demand.pod_sets, key=scarcest)
    lent = [
        info
        for name, info in ledger.nodes.items()
        if info.live and name not in in_vain and could_use(info, pods.shape, info.live.values())
    ]
    seen = {each for name in in_vain & ledger.nodes.keys() for each in _labels(ledger.nodes[name])}
    unseen = {info.name: len(_labels(info) - seen) for info in lent}
    most = max(unseen.values(), default=0)
    unlike = [info for info in lent if unseen[info.name] == most]
    for nodes in (unlike, lent) if len(unlike) < len(lent) else (lent,):
        free = {info.name: _room_for(pods, info, ()) for info in nodes}
        if nodes and (room := _on(ledger, demand, pods, free)):
            return room
    return None


def _on(ledger: Ledger, demand: Demand, pods: PodSet, free: Mapping[str, int]) -> Room | None:
    """`free` has the nodes that may be drained, and how many of the pods fit on each already."""
    # Its smaller pods may go on any node that has no borrower.
    others = {name for name, info in ledger.nodes.items() if info.live and name not in free}
    barred = {name for name, info in ledger.nodes.items() if could_use(info, pods.shape)} | others
    searches = [(part, barred) for part in _parts(demand, pods, 0)]
    if extra := sum(free.values()):  # a gang's room must be new, so it asks for that much more
        searches += [(part, barred - free.keys()) for part in _parts(demand, pods, extra)]
    for part, avoid in searches:
        if (room := find_room(ledger, part, avoid=avoid)) and room.victims:
            drained = {each.node for each in room.victims}
            return Room(
                {n: sets for n, sets in room.placement.items() if n in drained}, room.victims
            )
    return None


def _parts(demand: Demand, largest: PodSet, extra: int) -> Iterator[Demand]:
    """All of it, then ever fewer of its largest pods: some of the room it has may be good."""
    if len(demand.pod_sets) > 1 and not extra:
        yield demand
    count = largest.count
    while count:
        yield attrs.evolve(demand, pod_sets=(attrs.evolve(largest, count=count + extra),))
        count //= 2


def _drain_helps(info: NodeInfo, pods: PodSet) -> bool:
    return _room_for(pods, info, ()) < min(_room_for(pods, info, info.live.values()), pods.count)


def _room_for(pods: PodSet, info: NodeInfo, gone: Gone) -> int:
    rules = NodeResourcesFit, DynamicResources
    return min(each.quick_count(info, pods.shape, gone) for each in rules)


def _labels(info: NodeInfo) -> set[tuple[str, str]]:
    return set(info.node.labels.items()) if info.node else set()
