"""Splits a demand into the sets of members that must be placed near one another."""

from collections.abc import Hashable

import attrs

from gpupoold.api.records.demand import PodSet
from gpupoold.policy.fit.filters import Nodes, Surroundings, attracts, label
from gpupoold.policy.reclaim.slots import scarcest
from gpupoold.policy.state.ledger import NodeInfo


@attrs.define(eq=False)
class Part:
    members: PodSet
    keys: set[str] = attrs.Factory(set)  # node labels whose values it shares with its cohort
    escorted: bool = False  # its affinity is met by its cohort, as no tenant meets it


Cohort = list[Part]
Ground = list[tuple[Part, Nodes]]  # the nodes open to each part, in one domain


def cohorts(around: Surroundings) -> list[Cohort]:
    """Those with the least choice first. A member with no ties is a cohort of its own."""
    parts = [Part(members) for members in around.demand.pod_sets]
    parts.sort(key=lambda part: scarcest(part.members), reverse=True)
    ties: dict[Hashable, list[Part]] = {}
    for part in parts:
        shape, together = part.members.shape, part.members.topology
        if together:
            part.keys.add(together.key)
            ties.setdefault(together, []).append(part)
        sought = [p for p in parts if attracts(p.members.shape, shape)] if shape.affinity else []
        if sought and not around.has_company(shape):
            part.escorted = True
            # It needs only one companion, and its own kind will do.
            ties[part] = [part, part if part in sought else sought[0]]
            for each in ties[part]:
                each.keys.update(term.topology_key for term in shape.affinity)
    of = {part: [part] for part in parts}
    for tied in ties.values():
        joined = [part for part in parts if any(part in of[each] for each in tied)]
        of |= dict.fromkeys(joined, joined)
    found = [of[part] for part in parts if of[part][0] is part]
    return sorted(found, key=lambda cohort: not cohort[0].keys)


def domain_around(around: Surroundings, cohort: Cohort, info: NodeInfo) -> tuple[str, ...] | None:
    """The node's values of the cohort's labels, or None if the cohort cannot be there."""
    values = []
    for part in cohort:
        together, nodes = part.members.topology, around.ledger.nodes
        begun = together and nodes.get(together.node)
        if together and begun and label(begun, together.key) != label(info, together.key):
            return None
        for key in part.keys:
            if (value := label(info, key)) is None:
                return None
            values.append(value)
    return tuple(values)


def ground(around: Surroundings, cohort: Cohort, info: NodeInfo, nodes: Nodes) -> Ground:
    def within(part: Part) -> Nodes:
        narrowest, *rest = sorted((around.domain(info, key) for key in part.keys), key=len)
        return {n: b for n, b in narrowest.items() if all(n in each for each in (nodes, *rest))}

    return [(part, within(part)) for part in cohort]
