"""Gives hints to more waiting tenants than can be tested whenever a node changes."""

import math
from collections.abc import Collection, Iterator
from typing import Generic, TypeVar

from gpupoold.api.records import Shape
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.state.node_info import NodeInfo

T = TypeVar("T")

_SLICE, _INTERVAL = 500, 0.025  # tests at a time, which take about a tenth of these seconds


class Sweep(Generic[T]):
    """Tests one changed node after another against all of them, a slice at a time."""

    def __init__(self) -> None:
        self.shapes: dict[T, Collection[Shape]] = {}
        self._urgent: dict[NodeInfo, None] = {}
        self._changed: dict[NodeInfo, None] = {}
        self._untested: list[T] = []
        self._node = NodeInfo("")  # that they are untested on
        self._not_before = -math.inf

    @property
    def next(self) -> float:
        return self._not_before if self._untested or self._changed else math.inf

    def node_changed(self, info: NodeInfo, *, urgent: bool) -> None:
        if self.shapes:
            self._changed[info] = None
            if urgent:
                self._urgent[info] = None

    def due(self, now: float) -> Iterator[tuple[T, NodeInfo]]:
        """Those that could use a node, each with that node."""
        for _ in range(_SLICE):
            if now < self.next:
                return
            if not self._untested:
                self._node = next(iter(self._urgent or self._changed))
                self._urgent.pop(self._node, None)
                del self._changed[self._node]
                self._untested = list(self.shapes)
            elif self._could_use(item := self._untested.pop()):
                yield item, self._node
        self._not_before = now + _INTERVAL

    def _could_use(self, item: T) -> bool:
        gone = self._node.live.values()
        return any(could_use(self._node, shape, gone) for shape in self.shapes.get(item, ()))
