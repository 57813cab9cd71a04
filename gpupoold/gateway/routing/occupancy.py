"""How full one replica is, and so whether batch work may join it or must give way. No I/O.

vLLM starts an interactive request ahead of the batch requests that wait, but stops none that runs,
and each of those makes every step slower. So priority alone is not enough.
"""

import math
from collections.abc import Callable
from itertools import islice

import attrs

QUIET = 10.0  # seconds without an interactive request, after which batch work may fill a replica
# A quiet engine is given this much more than it has just served. That keeps a short queue in it,
# so that no place stays empty, and finds the size of an engine that has no queue yet.
_MARGIN, _QUEUE = 1.5, 8
_QUEUE_BESIDE_INTERACTIVE = 2
_PART_THAT_LEAVES = 1 / 4  # of the excess, for each interactive request: a lone one wastes little


@attrs.define
class Occupancy:
    interactive: int = 0  # this gateway's open requests
    interactive_at: float = -math.inf  # when the last of them ended
    # What makes each of its batch requests give way. The newest, which has done least, is last.
    batch: dict[Callable[[], None], None] = attrs.field(factory=dict)
    ended: int = 0  # batch requests that were answered since the last reading
    # At that reading:
    _running: float = 0
    _waiting: float = 0
    _others: float = 0  # requests that did not come through this gateway
    _served: float = 0  # those that ran or had just ended: an embedding is never seen to run
    _gave_way: bool = False  # since then, which the next reading may not show yet

    @property
    def total(self) -> float:
        return self.interactive + len(self.batch) + self._others

    def room(self, limit: int, now: float) -> float:
        """How many more batch requests it takes. `limit` is the setting `batchLimit`."""
        if self.is_quiet(now):
            return _MARGIN * self._served + _QUEUE - self.total
        return min(limit, self._served + _QUEUE_BESIDE_INTERACTIVE) - self.total

    def is_quiet(self, now: float) -> bool:
        return not self.interactive and now - self.interactive_at >= QUIET

    def observe(self, running: float, waiting: float) -> None:
        """Takes the engine's gauges."""
        self._running, self._waiting = running, waiting
        others = max(0, running + waiting - self.interactive - len(self.batch))
        behind, self._gave_way = self._gave_way, False
        self._others = min(others, self._others) if behind else others
        self._served, self.ended = running + self.ended, 0
        if self.interactive and not behind:  # it may be among those that wait
            self._give_way(waiting)

    def make_room(self, limit: int) -> None:
        """For an interactive request that has just been counted."""
        queued = self.total - self._running if self._waiting else 0
        self._give_way(max(queued, (self.total - limit) * _PART_THAT_LEAVES))

    def _give_way(self, count: float) -> None:
        for leave in list(islice(reversed(self.batch), max(0, math.ceil(count)))):
            del self.batch[leave]
            self._gave_way = True
            leave()
