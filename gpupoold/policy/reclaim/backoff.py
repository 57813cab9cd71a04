"""Owners whose tenant left a drain unused, and for whom nothing is drained for a while.

A back-off ends because what held the tenant back, such as a volume, may pass.
"""

_LONGEST = 6 * 3600.0


class Backoff:
    def __init__(self, first_length: float) -> None:
        self._first_length = first_length
        self._last: dict[str, tuple[float, float]] = {}  # its end and its length, by owner

    def until(self, owner: str) -> float:
        return self._last.get(owner, (0, 0))[0]

    def start(self, owner: str, now: float) -> float:
        """Returns when it ends. Each is twice as long as the owner's last."""
        self._last = {name: last for name, last in self._last.items() if now < last[0] + _LONGEST}
        last = self._last.get(owner)
        if not last or now >= last[0]:
            length = min(last[1] * 2, _LONGEST) if last else self._first_length
            self._last[owner] = now + length, length
        return self.until(owner)

    def reset(self, owner: str) -> bool:
        return self._last.pop(owner, None) is not None
