"""What a filter is, and what the filters share during one search."""

from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, TypeVar

import attrs

from gpupoold.api.names import HOSTNAME
from gpupoold.api.records import Borrower, PodTerm, Shape
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.reasons import Cause
from gpupoold.policy.selectors import picks
from gpupoold.policy.state.ledger import Ledger, Placement
from gpupoold.policy.state.node_info import NodeInfo

UNLIMITED = 1 << 30

T = TypeVar("T")
Nodes = dict[str, NodeInfo]
Gone = Collection[Borrower]  # those on a node that are counted as drained


@attrs.define
class CycleState:
    """Caches look-ups for one demand, so it is valid only until the ledger changes."""

    ledger: Ledger
    demand: Demand
    _cache: dict[Hashable, Any] = attrs.Factory(dict)

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        found: T | None = self._cache.get(key)
        if found is None:
            found = self._cache[key] = compute()
        return found

    def domains(self, key: str) -> dict[str, Nodes]:
        """The nodes that have each value of a label."""
        if (domains := self._cache.get(key)) is None:
            domains = self._cache[key] = {}
            for info in self.ledger.nodes.values():
                if (value := label(info, key)) is not None:
                    domains.setdefault(value, {})[info.name] = info
        return domains

    def domain(self, info: NodeInfo, key: str) -> Nodes:
        return {info.name: info} if key == HOSTNAME else self.domains(key)[label(info, key) or ""]

    def tenants(self, info: NodeInfo) -> Iterator[Shape]:
        """The tenants on the node, and the others that have room reserved there."""
        yield from (each.shape for each in info.tenants.values() if not each.terminating)
        yield from (each.shape for each in self.reserved(info))

    def reserved(self, info: NodeInfo) -> Iterator[PodSet]:
        """The pods of other tenants that have room reserved on the node."""
        for key, reservation in info.reservations.items():
            if reservation.hard and key != self.demand.key:
                yield from reservation.pod_sets

    def picks(self, term: PodTerm, pod: Shape) -> bool:
        return picks(term, pod, self.ledger.namespaces)


@attrs.define
class Filter:
    """One rule, applied to one pod set. A subclass overrides `why`, and one of the counts."""

    resolvable = False  # whether a drain can raise its count

    cycle: CycleState
    pod_set: PodSet
    placed: Placement  # the demand's other pod sets
    colocated: bool  # the caller keeps it in one domain with the pods that its affinity asks for

    @staticmethod
    def applies(cycle: CycleState, pod_set: PodSet) -> bool:
        """Whether it needs to be asked at all."""
        return True

    @staticmethod
    def quick_count(info: NodeInfo, shape: Shape, gone: Gone) -> int:
        """An upper bound of `count` that reads no other pod."""
        return UNLIMITED

    def count(self, info: NodeInfo, gone: Gone) -> int:
        """How many of the pods the rule lets on the node."""
        return self.quick_count(info, self.pod_set.shape, gone)

    def why(self, info: NodeInfo) -> Cause:
        """The reason that the count is 0 with every borrower gone."""
        raise NotImplementedError

    def still_fits(self, info: NodeInfo) -> bool:
        """Whether the rule lets the pods use the room that is reserved for them."""
        return self.count(info, ()) > 0

    @staticmethod
    def blockers(cycle: CycleState, info: NodeInfo, pod_set: PodSet) -> Gone:
        """The borrowers that must go, however much room there is."""
        return ()

    def exclusive_domain(self, info: NodeInfo) -> str | None:
        """The node's topology domain, if only one of the pods may run in it."""
        return None


def label(info: NodeInfo, key: str) -> str | None:
    return info.node.labels.get(key) if info.node else None
