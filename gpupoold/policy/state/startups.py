"""How long each workload's replicas take to become ready."""

import math
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from gpupoold.api.records import Borrower
from gpupoold.api.start import Workload

_KEPT = 8
# A start that was slow for once could otherwise keep a workload out of short windows for good.
_FORGOTTEN_AFTER = 7 * 24 * 3600.0


class _Startup(NamedTuple):
    model: str
    seconds: float
    seen: float


class Startups:
    def __init__(self) -> None:
        self._last: dict[str, deque[_Startup]] = {}  # by workload
        self._measured = set[str]()  # names of borrowers
        self._unbound: dict[str, float] = {}  # when each was last seen to be on no node

    def observe(self, borrower: Borrower, now: float) -> None:
        """Goes by the pod's own times, so that a new operator learns from running borrowers."""
        if not borrower.bound:
            self._unbound[borrower.name] = now
        elif borrower.ready and borrower.ready_since and borrower.name not in self._measured:
            self._measured.add(borrower.name)
            # Those times come from two machines, and the node's clock may be ahead.
            watched = now - self._unbound.get(borrower.name, -math.inf)
            seconds = math.ceil(max(0, min(borrower.ready_since - borrower.created, watched)))
            self.add(borrower.workload, borrower.model, seconds, now)

    def add(self, workload: str, model: str, seconds: float, now: float) -> None:
        self._last.setdefault(workload, deque(maxlen=_KEPT)).append(_Startup(model, seconds, now))

    def quickest(self, workload: Workload, now: float) -> float | None:
        """Of its last few starts. One past the timeout is a pod that became ready once more."""
        recent = (
            each.seconds
            for each in self._last.get(workload.name, ())
            if each.model == workload.model and now - each.seen < _FORGOTTEN_AFTER
        )
        return min((each for each in recent if each <= workload.startup_timeout), default=None)

    def forget_borrower(self, name: str) -> None:
        self._measured.discard(name)
        self._unbound.pop(name, None)

    def forget_workload(self, name: str) -> None:
        self._last.pop(name, None)

    def keep_only(self, workloads: Collection[str]) -> None:
        self._last = {name: each for name, each in self._last.items() if name in workloads}
