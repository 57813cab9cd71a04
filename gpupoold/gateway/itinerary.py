"""Where one request may go next, given where it has been."""

import time

from gpupoold.gateway.errors import Broken, Unavailable, Unreachable
from gpupoold.gateway.fleet import Fleet
from gpupoold.gateway.leg import Leg
from gpupoold.gateway.limits import Limit
from gpupoold.gateway.settings import Settings
from gpupoold.gateway.targets import Target

MAX_FAILURES = 3  # not counting drains: the request itself may be what crashes engines
_PAUSE = 0.5  # seconds before it tries the same target again


class Itinerary:
    def __init__(self, fleet: Fleet, settings: Settings, model: str, local: bool) -> None:
        """A `local` request came from another gateway, which has other places to try."""
        self._fleet = fleet
        self._settings = settings
        self._model = model
        self._local = local
        self._moves = 0
        self._failures = 0
        self._failed_at: dict[Target, float] = {}
        self._left: list[Target] = []  # while they were still working on it
        self._in_vain: list[Target] = []  # it started over for these, and had to go back
        self._deadline: float | None = None  # of the present search for a target

    @property
    def failing(self) -> bool:
        return self._failures >= MAX_FAILURES

    def choose(self, continuing: bool, leaving: Target | None = None) -> Target | None:
        """The best target just now. `leaving` is one that the request could also stay at."""
        if self.failing or self._moves + bool(leaving) > self._settings.max_moves:
            return None
        now = time.monotonic()
        late = not leaving and self._deadline is not None and now >= self._deadline
        avoid = [each for each, at in self._failed_at.items() if late or now < at + _PAUSE]
        avoid += [leaving, *self._in_vain] if leaving else []
        best = self._fleet.pick(self._model, avoid, continuing=continuing, local=self._local)
        if leaving and best and not best.is_replica and best.suspect_until > now:
            return None
        return best

    async def await_target(self, continuing: bool, waiting: Limit) -> Target | None:
        target = self.choose(continuing)  # first, since a search cannot begin late
        if self._deadline is None:
            self._deadline = time.monotonic() + (0 if self._local else self._settings.replica_wait)
        if target:
            return target
        if self.failing or self._moves > self._settings.max_moves:
            return None
        if target := self._way_back():
            return target
        with waiting.share(0 if continuing else 1):  # a stream that has begun is not turned away
            while (left := self._deadline - time.monotonic()) > 0:
                await self._fleet.await_change(self._model, min(left, _PAUSE))
                if target := self.choose(continuing):
                    return target
        return None

    def _way_back(self) -> Target | None:
        """A replica that drains may still finish the request, which beats refusing it."""
        while self._left:
            target = self._left.pop()
            if target.reachable and not target.gone:
                self._in_vain = list(self._failed_at)
                return target
        return None

    def arrived(self) -> None:
        self._deadline = None

    def left(self, leg: Leg) -> None:
        self._left.append(leg.target)
        self._count_move(leg)
        self._deadline = None

    def stalled(self, target: Target) -> None:
        self._failed_at[target] = time.monotonic()
        self._suspect(target)

    def _count_move(self, leg: Leg) -> None:
        """When a node is emptied a request can hop several times at once, and that is one move."""
        if leg.worked:
            self._moves += 1

    def failed(self, leg: Leg, error: Broken) -> None:
        target = leg.target
        self._failed_at[target] = time.monotonic()
        if not isinstance(error, Unavailable):
            self._failures += not target.draining
            self._deadline = None
            self._count_move(leg)
        if isinstance(error, Unreachable) and target.is_replica:
            target.reachable = False
            self._fleet.changed(self._model)
        else:
            self._suspect(target)

    def hand_back(self) -> None:
        """The gateway that sent it counts failures too, and the two counts would multiply."""
        if self._local and self._failures:
            self.stop()

    def _suspect(self, target: Target) -> None:
        target.suspect_until = time.monotonic() + self._settings.stall_timeout

    def stop(self) -> None:
        self._failures = MAX_FAILURES
