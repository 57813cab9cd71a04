"""Tenants that would not fit with every borrower gone, and when to search for them again.

A busy cluster has thousands, and a search visits every node. So demands with equal pod sets form
a class and share one result. It stands until a changed node passes the quick test for one of
their pods, which kube-scheduler would call a queueing hint.

An affinity depends on pods all over a domain, so no one node hints at it. A class that only an
affinity keeps out is polled instead, but only while something changes.
"""

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterator

import attrs

from gpupoold.api.records import Shape
from gpupoold.api.records.demand import Demand
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.demand.reshape import with_labels
from gpupoold.policy.fit.filters import could_use, for_quick_test
from gpupoold.policy.selectors import selected_keys
from gpupoold.policy.state.ledger import Ledger, NodeInfo, tally

_PAUSE = 0.5  # after a hint that came to nothing, as they often do for a gang
_SHORTEST_POLL, _POLLS_A_SECOND = 2.0, 20  # the second is for all the classes of one namespace
_MOST_HINTED = 500  # classes of one namespace, as each new shape costs a test for each change


@attrs.define(eq=False)
class _Class:
    key: Hashable
    namespace: str
    shapes: set[Shape]  # for hints; none if its namespace has too many
    demands: dict[str, None] = attrs.Factory(dict)  # their keys, oldest first
    hints: set[NodeInfo] = attrs.Factory(set)
    stale: bool = True  # something has changed that no hint would show
    not_before: float = -math.inf  # for the next search after a hint
    poll_at: float = -math.inf


class Unschedulable:
    def __init__(self, ledger: Ledger, selected: Container[str]) -> None:
        """`selected` are the keys of the labels that some pod's affinity looks at."""
        self.deadlines = Deadlines[_Class]()
        self._ledger = ledger
        self._selected = selected
        self._classes: dict[Hashable, _Class] = {}
        self._class_of: dict[str, _Class] = {}
        self._by_shape: dict[Shape, set[_Class]] = {}
        self._namespaces = Counter[str]()  # of the classes
        self._hinted: set[_Class] = set()
        self._polled: set[_Class] = set()  # and waiting for any change

    def cannot_fit(self, demand: Demand) -> bool:
        """Whether a search is sure to find nothing."""
        if not (equals := self._classes.get(self._key(demand))):
            return False
        if equals.stale:
            return not any(self._has_node(each.shape) for each in demand.pod_sets)
        if not any(could_use(n, s, n.live.values()) for n in equals.hints for s in equals.shapes):
            equals.hints.clear()  # another tenant has had that room
        return not equals.hints

    def add(self, demand: Demand, now: float) -> None:
        equals = self._classes.get(key := self._key(demand)) or self._new_class(key, demand)
        if self._class_of.get(demand.key) is not equals:
            self.discard(demand)
        equals.demands[demand.key], self._class_of[demand.key] = None, equals
        if equals.hints:
            equals.not_before = now + _PAUSE
        if (equals.hints or equals.stale) and (not equals.shapes or self._is_repelled(demand)):
            equals.poll_at = now + max(
                _SHORTEST_POLL, self._namespaces[equals.namespace] / _POLLS_A_SECOND
            )
            self._polled.add(equals)
        equals.stale = False
        equals.hints.clear()
        self._hinted.discard(equals)

    def discard(self, demand: Demand) -> None:
        if not (equals := self._class_of.pop(demand.key, None)):
            return
        del equals.demands[demand.key]
        if equals.demands:
            if equals.hints or equals.stale:  # so the next equal demand is tried
                self.deadlines.set(equals, equals.not_before)
            return
        del self._classes[equals.key]
        tally(self._namespaces, equals.namespace, -1)
        self._hinted.discard(equals)
        self._polled.discard(equals)
        for shape in equals.shapes:
            self._by_shape[shape].remove(equals)
            if not self._by_shape[shape]:
                del self._by_shape[shape]

    def node_changed(self, info: NodeInfo) -> None:
        while self._polled:
            (equals := self._polled.pop()).stale = True
            self.deadlines.set(equals, equals.poll_at)
        for shape, classes in self._by_shape.items():
            if could_use(info, shape, info.live.values()):
                self._hinted |= classes
                for equals in classes:
                    equals.hints.add(info)
                    self.deadlines.set(equals, equals.not_before)

    def due(self, now: float) -> Iterator[str]:
        """The key of one demand of each class that is worth another search."""
        return (next(iter(each.demands)) for each in self.deadlines.due(now) if each.demands)

    def hinted_nodes(self) -> set[NodeInfo]:
        return {info for equals in self._hinted for info in equals.hints}

    def _key(self, demand: Demand) -> Hashable:
        """Without the labels that nothing selects on, pods that differ by an index are equal."""
        own = {key for each in demand.pod_sets for key in selected_keys(each.shape)}
        kept = (with_labels(each, own, self._selected) for each in demand.pod_sets)
        return demand.priority, *kept

    def _new_class(self, key: Hashable, demand: Demand) -> _Class:
        shapes = {for_quick_test(each.shape) for each in demand.pod_sets}
        if self._namespaces[demand.namespace] >= _MOST_HINTED and not (
            shapes <= self._by_shape.keys()
        ):
            shapes = set()
        equals = self._classes[key] = _Class(key, demand.namespace, shapes)
        tally(self._namespaces, demand.namespace, 1)
        for shape in shapes:
            self._by_shape.setdefault(shape, set()).add(equals)
        return equals

    def _is_repelled(self, demand: Demand) -> bool:
        """Whether an affinity may be all that keeps it out."""
        shapes = [each.shape for each in demand.pod_sets]
        affine = any(shape.affinity or shape.anti_affinity for shape in shapes)
        return affine and all(map(self._has_node, shapes))

    def _has_node(self, shape: Shape) -> bool:
        return any(could_use(n, shape, n.live.values()) for n in self._ledger.nodes.values())
