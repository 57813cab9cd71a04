"""What a dry run has lent and drained so far, in memory that does not grow with its length."""

from collections import Counter

from gpupoold.policy.state.ledger import Drain


class Tally:
    def __init__(self) -> None:
        self.gpu_seconds = 0.0
        self.most_lent = 0
        self.drains = Counter[str]()  # by reason
        self.last: dict[str, Drain] = {}  # of each reason
        self._lent, self._since = 0, 0.0

    def lent(self, gpus: int, now: float) -> None:
        self.gpu_seconds += self._lent * (now - self._since)
        self._lent, self._since = gpus, now
        self.most_lent = max(self.most_lent, gpus)

    def drained(self, drain: Drain) -> None:
        if drain.reason:
            self.drains[drain.reason] += 1
            self.last[drain.reason] = drain
