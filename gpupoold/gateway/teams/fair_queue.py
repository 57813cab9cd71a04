"""Gives each request its place in the engines' queues, so that teams share a scarce model.

vLLM starts the waiting request with the lowest priority, and of equals the earliest. Ours is a
time, so gateways agree with no shared state, and whatever waits long enough comes first.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable

import attrs

from gpupoold.gateway.call import BATCH_PRIORITY

# Priorities are whole seconds since 2026, which fit vLLM's 32 bits until 2094. They stay above 0,
# which is the priority of probes.
_EPOCH = 1_767_225_600
# The front is this part of the longest wait ahead of that request, to allow for other gateways'.
_HEAD_START = 1 / 16


@attrs.define(eq=False)
class Place:
    team: str
    weight: int
    arrived: float  # on the priorities' scale
    priority: int
    begun: Callable[[], object] = bool  # whether its reply has


class FairQueue:
    """The open requests for one model and its adapters. The engines hold the queue itself."""

    def __init__(self) -> None:
        self._open = Counter[str]()
        self._waiting = OrderedDict[Place, None]()  # some that have begun are dropped only later

    def __bool__(self) -> bool:
        return bool(self._open)

    def join(self, team: str, weight: int, now: float) -> Place:
        """The busiest team joins at the back, and one with nothing open near the front.

        A team with half as many requests open waits half as long, so both get as many served.
        """
        own, most = self._open[team], max(self._open.values(), default=0)
        now -= _EPOCH
        # The root spreads out a burst, and tells a flood apart to gateways that see none of it.
        front, back = self._front(now), now + math.sqrt(most)
        priority = int(front + (back - front) * (own + 1) / (most + 1))
        place = Place(team, weight, now, min(BATCH_PRIORITY, max(1, priority)))
        self._open[team] += weight
        self._waiting[place] = None
        return place

    def leave(self, place: Place) -> None:
        self._waiting.pop(place, None)
        self._open[place.team] -= place.weight
        if not self._open[place.team]:
            del self._open[place.team]

    def _front(self, now: float) -> float:
        """Never before the oldest arrival, or requests that joined there would hold it back."""
        while self._waiting:
            if not (first := next(iter(self._waiting))).begun():
                return max(first.arrived, first.priority - (now - first.arrived) * _HEAD_START)
            del self._waiting[first]
        return now
