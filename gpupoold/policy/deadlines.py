"""Times at which something must be looked at again."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")


class Deadlines(Generic[K]):
    """Keeps the earliest time that each key was set for."""

    def __init__(self) -> None:
        self._times: dict[K, float] = {}
        self._heap: list[tuple[float, int, K]] = []
        self._order = itertools.count()

    @property
    def next(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def set(self, key: K, time: float) -> None:
        if time < self._times.get(key, math.inf):
            self._times[key] = time
            heapq.heappush(self._heap, (time, next(self._order), key))

    def due(self, now: float) -> Iterator[K]:
        while self.next <= now:
            time, _, key = heapq.heappop(self._heap)
            if self._times.get(key) == time:
                del self._times[key]
                yield key
