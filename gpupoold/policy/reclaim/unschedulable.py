"""Demands that would not fit even with every borrower gone, and when to search again.

A busy cluster has thousands, and a search visits every node. So demands with equal pod sets form
a class and share one result. It stands until a changed node passes the quick test for one of
their pods, which kube-scheduler would call a queueing hint.

An affinity, a topology spread and a claim that binds late depend on more than one node, so a class
that only these keep out is polled as well. A namespace's first 500 classes are tested at each
change. Its others are left to the sweep, or are only polled if a node passes it already.
"""

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterator

import attrs

from gpupoold.api.records import Shape
from gpupoold.api.records.demand import Demand
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.demand.reshape import with_labels
from gpupoold.policy.fit.filters import could_use, depends_on_other_nodes, for_quick_test
from gpupoold.policy.indexes import tally
from gpupoold.policy.reclaim.polls import Polls
from gpupoold.policy.reclaim.sweep import Sweep
from gpupoold.policy.selectors import selected_keys
from gpupoold.policy.state.ledger import Ledger
from gpupoold.policy.state.node_info import NodeInfo

_PAUSE = 0.5  # after a hint that came to nothing, as they often do for a gang
_MOST_INDEXED = 500  # classes of one namespace


@attrs.define(eq=False)
class _Class:
    key: Hashable
    namespace: str
    shapes: set[Shape]  # without what the quick test does not read, so that classes share them
    indexed: bool  # by those shapes, to be tested at each change
    demands: dict[str, None] = attrs.Factory(dict)  # their keys, oldest first
    hints: set[NodeInfo] = attrs.Factory(set)
    polled: bool = True  # so that a new one is stale
    not_before: float = -math.inf  # for the next search after a hint


class Unschedulable:
    def __init__(self, ledger: Ledger, selected: Container[str]) -> None:
        """`selected` are the keys of the labels that some pod's affinity looks at."""
        self._ledger = ledger
        self._selected = selected
        self._classes: dict[Hashable, _Class] = {}
        self._class_of: dict[str, _Class] = {}
        self._by_shape: dict[Shape, set[_Class]] = {}
        self._indexed = Counter[str]()  # classes, by namespace
        self._hinted: set[_Class] = set()
        self._deadlines = Deadlines[_Class]()
        self._polls = Polls[_Class]()
        self._sweep = Sweep[_Class]()

    @property
    def next(self) -> float:
        """When `due` next has something to do."""
        return min(self._deadlines.next, self._polls.deadlines.next, self._sweep.next)

    def cannot_fit(self, demand: Demand) -> bool:
        """Whether a search is sure to find nothing."""
        if not (equals := self._classes.get(self._key(demand))) or self._is_stale(equals):
            return False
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
        if equals.hints or self._is_stale(equals):  # so it has just been searched for
            self._stop_waiting(equals)
            equals.polled = self._needs_polls(equals, demand)
            if equals.polled:
                self._polls.add(equals, equals.namespace, now)
            elif not equals.indexed:
                self._sweep.shapes[equals] = equals.shapes
        equals.hints.clear()
        self._hinted.discard(equals)

    def discard(self, demand: Demand) -> None:
        if not (equals := self._class_of.pop(demand.key, None)):
            return
        del equals.demands[demand.key]
        if equals.demands:
            if equals.hints or self._is_stale(equals):  # so the next equal demand is tried
                self._deadlines.set(equals, equals.not_before)
            return
        del self._classes[equals.key]
        self._hinted.discard(equals)
        self._stop_waiting(equals)
        if equals.indexed:
            tally(self._indexed, equals.namespace, -1)
            for shape in equals.shapes:
                self._by_shape[shape].remove(equals)
                if not self._by_shape[shape]:
                    del self._by_shape[shape]

    def changed_off_node(self) -> None:
        self._polls.something_changed()

    def node_changed(self, info: NodeInfo) -> None:
        self._polls.something_changed()
        has_free_gpu = any(info.spare.get(each, 0) > 0 for each in self._ledger.gpu_resources)
        self._sweep.node_changed(info, urgent=has_free_gpu)
        for shape, classes in self._by_shape.items():
            if could_use(info, shape, info.live.values()):
                for equals in classes:
                    self._hint(equals, info)

    def due(self, now: float) -> Iterator[str]:
        """The key of one demand of each class that is worth another search."""
        for equals, info in self._sweep.due(now):
            self._hint(equals, info)
        due = *self._deadlines.due(now), *self._polls.due(now)
        return (next(iter(each.demands)) for each in due if each.demands)

    def hinted_nodes(self) -> set[NodeInfo]:
        return {info for equals in self._hinted for info in equals.hints}

    def _hint(self, equals: _Class, info: NodeInfo) -> None:
        equals.hints.add(info)
        self._hinted.add(equals)
        self._deadlines.set(equals, equals.not_before)

    def _is_stale(self, equals: _Class) -> bool:
        """Whether something has changed that no hint would show."""
        return equals.polled and not self._polls.is_unchanged(equals)

    def _stop_waiting(self, equals: _Class) -> None:
        self._polls.discard(equals, equals.namespace)
        self._sweep.shapes.pop(equals, None)

    def _key(self, demand: Demand) -> Hashable:
        """Without the labels that nothing selects on, pods that differ by an index are equal."""
        own = {key for each in demand.pod_sets for key in selected_keys(each.shape)}
        kept = (with_labels(each, own, self._selected) for each in demand.pod_sets)
        return demand.priority, frozenset(demand.min_resources.items()), *kept

    def _new_class(self, key: Hashable, demand: Demand) -> _Class:
        shapes = {for_quick_test(each.shape) for each in demand.pod_sets}
        indexed = self._indexed[demand.namespace] < _MOST_INDEXED
        equals = self._classes[key] = _Class(key, demand.namespace, shapes, indexed)
        if indexed:
            tally(self._indexed, demand.namespace, 1)
            for shape in shapes:
                self._by_shape.setdefault(shape, set()).add(equals)
        return equals

    def _needs_polls(self, equals: _Class, demand: Demand) -> bool:
        if any(each.preempts for each in demand.pod_sets):
            return True  # the quick test does not count on any tenant's leaving
        if any(each.shape.claims for each in demand.pod_sets):
            return True  # a claim or its template can change with no change to any node
        nodes = self._ledger.nodes.values()
        passed = (any(could_use(n, s, n.live.values()) for n in nodes) for s in equals.shapes)
        if not equals.indexed:
            return any(passed)
        shapes = (each.shape for each in demand.pod_sets)
        far_reaching = bool(demand.min_resources) or any(map(depends_on_other_nodes, shapes))
        return far_reaching and all(passed)
