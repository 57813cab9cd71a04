"""Groups a demand's pod sets that must be near one another, by topology request or affinity."""

from collections.abc import Hashable

import attrs

from gpupoold.api.records.demand import PodSet
from gpupoold.policy.fit.framework import CycleState, Nodes, label
from gpupoold.policy.fit.inter_pod_affinity import attracts, has_match
from gpupoold.policy.reclaim.slots import scarcest
from gpupoold.policy.state.node_info import NodeInfo


@attrs.define(eq=False)
class PodSetInfo:
    pod_set: PodSet
    topology_keys: set[str] = attrs.Factory(set)  # labels whose values it shares with its group
    colocated: bool = False  # its affinity is met by its group, and by no running pod

    def nodes_near(self, cycle: CycleState, info: NodeInfo, nodes: Nodes) -> Nodes:
        narrowest, *rest = sorted((cycle.domain(info, key) for key in self.topology_keys), key=len)
        return {n: i for n, i in narrowest.items() if all(n in each for each in (nodes, *rest))}


PodSetGroup = list[PodSetInfo]


def pod_set_groups(cycle: CycleState) -> list[PodSetGroup]:
    """Returns those with the least choice first. A pod set with no ties is a group of its own."""
    sets = [PodSetInfo(each) for each in sorted(cycle.demand.pod_sets, key=scarcest, reverse=True)]
    ties: dict[Hashable, PodSetGroup] = {}
    for one in sets:
        shape, topology = one.pod_set.shape, one.pod_set.topology
        if topology:
            one.topology_keys.add(topology.key)
            ties.setdefault(topology, []).append(one)
        sought = [
            each for each in sets if shape.affinity and attracts(cycle, each.pod_set.shape, shape)
        ]
        if sought and not has_match(cycle, shape):
            one.colocated = True
            # An affinity needs only one pod that matches, and one of its own set will do.
            ties[one] = [one, one if one in sought else sought[0]]
            for each in ties[one]:
                each.topology_keys.update(term.topology_key for term in shape.affinity)
    group_of = {one: [one] for one in sets}
    for tied in ties.values():
        joined = [one for one in sets if any(one in group_of[each] for each in tied)]
        group_of |= dict.fromkeys(joined, joined)
    groups = [group_of[one] for one in sets if group_of[one][0] is one]
    return sorted(groups, key=lambda group: not group[0].topology_keys)


def domain_of(cycle: CycleState, group: PodSetGroup, info: NodeInfo) -> tuple[str, ...] | None:
    """The node's values of the group's labels, or None if the group cannot be there."""
    values = []
    for each in group:
        topology = each.pod_set.topology
        begun = topology and cycle.ledger.nodes.get(topology.node)
        if topology and begun and label(begun, topology.key) != label(info, topology.key):
            return None
        for key in each.topology_keys:
            if (value := label(info, key)) is None:
                return None
            values.append(value)
    return tuple(values)
