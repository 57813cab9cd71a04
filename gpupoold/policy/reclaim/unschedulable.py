"""Tenants that would not fit with every borrower gone, and when to search for them again.

A busy cluster has thousands, and a search visits every node. So demands with equal pod sets form
a class and share one result. It stands until a changed node passes the quick test for one of
their pods, which kube-scheduler would call a queueing hint.
"""

import math
from collections.abc import Iterator

import attrs

from gpupoold.api.records import Shape
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.state.ledger import NodeInfo

_PAUSE = 0.5  # after a hint that came to nothing, as they often do for a gang
_AFFINITY_POLL = 2.0  # an affinity depends on pods all over a domain, so no one node hints at it


@attrs.define(eq=False)
class _Class:
    shapes: set[Shape]  # without what the quick test does not read, so that classes share them
    polled: bool
    demands: dict[str, Demand] = attrs.Factory(dict)
    hints: set[NodeInfo] = attrs.Factory(set)
    not_before: float = -math.inf  # for the next search


class Unschedulable:
    def __init__(self) -> None:
        self.deadlines = Deadlines[_Class]()
        self._classes: dict[tuple[PodSet, ...], _Class] = {}
        self._by_shape: dict[Shape, set[_Class]] = {}
        self._hinted: set[_Class] = set()

    def cannot_fit(self, demand: Demand) -> bool:
        """Whether a search is sure to find nothing."""
        if not (equals := self._classes.get(demand.pod_sets)) or equals.polled:
            return False
        if not any(could_use(n, s, n.live.values()) for n in equals.hints for s in equals.shapes):
            equals.hints.clear()  # another tenant has had that room
        return not equals.hints

    def add(self, demand: Demand, now: float) -> None:
        if not (equals := self._classes.get(demand.pod_sets)):
            shapes = [each.shape for each in demand.pod_sets]
            polled = any(shape.affinity or shape.anti_affinity for shape in shapes)
            equals = self._classes[demand.pod_sets] = _Class(set(map(_reduced, shapes)), polled)
            for shape in equals.shapes:
                self._by_shape.setdefault(shape, set()).add(equals)
        equals.demands[demand.key] = demand
        if equals.hints:
            equals.not_before = now + _PAUSE
        equals.hints.clear()
        self._hinted.discard(equals)
        if equals.polled:
            self.deadlines.set(equals, now + _AFFINITY_POLL)

    def discard(self, demand: Demand) -> None:
        equals = self._classes.get(demand.pod_sets) if self._classes else None
        if not equals or not equals.demands.pop(demand.key, None):
            return
        if equals.demands:
            if equals.hints or equals.polled:  # so the next equal demand is tried
                self.deadlines.set(equals, equals.not_before)
            return
        del self._classes[demand.pod_sets]
        self._hinted.discard(equals)
        for shape in equals.shapes:
            self._by_shape[shape].remove(equals)
            if not self._by_shape[shape]:
                del self._by_shape[shape]

    def node_changed(self, info: NodeInfo) -> None:
        for shape, classes in self._by_shape.items():
            if could_use(info, shape, info.live.values()):
                self._hinted |= classes
                for equals in classes:
                    equals.hints.add(info)
                    self.deadlines.set(equals, equals.not_before)

    def due(self, now: float) -> Iterator[str]:
        """The key of one demand of each class that is worth another search."""
        for equals in self.deadlines.due(now):
            if equals.demands:
                yield max(equals.demands.values(), key=lambda demand: demand.priority).key

    def hinted_nodes(self) -> set[NodeInfo]:
        return {info for equals in self._hinted for info in equals.hints}


def _reduced(shape: Shape) -> Shape:
    return attrs.evolve(shape, namespace="", labels={}, affinity=(), anti_affinity=())
