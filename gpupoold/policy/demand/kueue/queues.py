"""Kueue's configuration: which queues share quota, and which may preempt in a topology."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

import attrs

from gpupoold.api.records import Requirement, Selector
from gpupoold.api.records.kueue import ClusterQueue, Cohort, Flavor, Topology
from gpupoold.policy.demand.gangs import SharedObjects

_DEEPEST = 32  # of a tree of cohorts. A cycle has no end, and Kueue admits nothing in one


@attrs.define(eq=False)
class Member:
    """A ClusterQueue or a Cohort, in its tree."""

    record: ClusterQueue | Cohort
    parent: "Member | None" = None
    children: "list[Member]" = attrs.Factory(list)

    @property
    def root(self) -> "Member":
        return self.parent.root if self.parent else self

    def cluster_queues(self) -> Iterator[ClusterQueue]:
        if isinstance(self.record, ClusterQueue):
            yield self.record
        for child in self.children:
            yield from child.cluster_queues()


class Queues:
    """It holds until a ClusterQueue, Cohort, ResourceFlavor or Topology changes."""

    def __init__(self, shared: SharedObjects) -> None:
        self._shared = shared
        self.flavors = shared[Flavor]

    @cached_property
    def members(self) -> Mapping[str, Member]:
        """Each ClusterQueue that can admit anything, were it active."""
        cohorts = self._shared[Cohort]
        below = defaultdict[str, list[ClusterQueue | Cohort]](list)  # by parent
        records: list[ClusterQueue | Cohort] = [*self._shared[ClusterQueue].values()]
        for record in (*records, *cohorts.values()):
            below[record.parent].append(record)
        # A cohort exists as soon as something names it.
        below[""] += [Cohort(name) for name in below if name and name not in cohorts]
        found = {}
        level = [Member(record) for record in below[""]]
        for _ in range(_DEEPEST):
            for member in level:
                if isinstance(member.record, ClusterQueue):
                    found[member.record.name] = member
                else:
                    member.children = [Member(each, member) for each in below[member.record.name]]
            level = [child for member in level for child in member.children]
        return found

    def levels(self, flavor: Flavor) -> tuple[str, ...] | None:
        topology = self._shared[Topology].get(flavor.topology)
        return topology.levels if topology else None

    def nodes_of(self, flavor: Flavor) -> Selector:
        """A node is in a topology only if it has the label of every level."""
        labels = (Requirement(key, "In", (v,)) for key, v in sorted(flavor.node_labels.items()))
        return *labels, *(Requirement(level, "Exists") for level in self.levels(flavor) or ())

    @cached_property
    def preempting_flavors(self) -> Mapping[str, Selector]:
        """The nodes of each flavor on which Kueue evicts a Workload when it finds no room.

        A stopped queue counts too: it preempts the moment that it is resumed.
        """
        names: set[str] = set()
        borrowers = defaultdict[tuple[Member, str], set[str]](set)  # by root and flavor
        queues = self._shared[ClusterQueue]
        for name, member in self.members.items():
            for (flavor, _), quota in queues[name].quotas.items():
                if quota.borrowing_limit != 0:
                    borrowers[member.root, flavor].add(name)
        for name, member in self.members.items():
            if (queue := queues[name]).within_cluster_queue:
                names |= queue.flavors
            elif queue.reclaim_within_cohort:
                names |= {each for each in queue.flavors if borrowers[member.root, each] - {name}}
        flavors = (self.flavors[name] for name in sorted(names) if name in self.flavors)
        return {each.name: self.nodes_of(each) for each in flavors if each.topology}
