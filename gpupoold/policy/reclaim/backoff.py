"""Families of tenants that left a drain unused, and cost no other for a while.

Not for ever: what held them back, such as a volume, may pass once borrowers have their room again.
"""

from typing import NamedTuple

_LONGEST = 6 * 3600.0


class _Bar(NamedTuple):
    until: float
    length: float


class Backoff:
    def __init__(self, first_length: float) -> None:
        self._first_length = first_length
        self._bars: dict[str, _Bar] = {}

    def until(self, family: str) -> float:
        return self._bars[family].until if family in self._bars else 0

    def impose(self, family: str, now: float) -> float:
        """Returns when it ends. Each is twice as long as the family's last."""
        self._bars = {name: bar for name, bar in self._bars.items() if now < bar.until + _LONGEST}
        last = self._bars.get(family)
        if not last or now >= last.until:
            length = min(last.length * 2, _LONGEST) if last else self._first_length
            self._bars[family] = _Bar(now + length, length)
        return self.until(family)

    def lift(self, family: str) -> bool:
        return self._bars.pop(family, None) is not None
