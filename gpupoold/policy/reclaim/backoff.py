"""Owners whose tenant left its room unused, and for whom nothing is drained or kept for a while.

A back-off ends because what held the tenant back, such as a volume, may pass. If that was a
scheduler that said nothing, it ends when the scheduler speaks.
"""

from typing import NamedTuple

from gpupoold.api.records.demand import Demand

_LONGEST = 6 * 3600.0


class _Last(NamedTuple):
    end: float
    length: float
    heard: bool


class Backoff:
    def __init__(self, first_length: float) -> None:
        self.unheard: set[str] = set()  # owners whose tenant fitted and was ignored; no end is set
        self._first_length = first_length
        self._last: dict[str, _Last] = {}

    def until(self, owner: str) -> float:
        return self._last[owner].end if owner in self._last else 0

    def start(self, demand: Demand, now: float) -> float:
        """Returns when it ends. Each is twice as long as the owner's last."""
        self._last = {name: last for name, last in self._last.items() if now < last.end + _LONGEST}
        last = self._last.get(demand.owner)
        if not last or now >= last.end:
            length = min(last.length * 2, _LONGEST) if last else self._first_length
            self._last[demand.owner] = _Last(now + length, length, demand.heard)
        return self.until(demand.owner)

    def awaits_scheduler(self, owner: str) -> bool:
        return owner in self.unheard or (owner in self._last and not self._last[owner].heard)

    def reset(self, owner: str) -> bool:
        """Returns whether there was anything to end."""
        unheard = owner in self.unheard
        self.unheard.discard(owner)
        return self._last.pop(owner, None) is not None or unheard
