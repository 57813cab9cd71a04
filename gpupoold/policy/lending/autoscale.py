"""Decides how many replicas a workload's load calls for."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from gpupoold.api.start import Workload
from gpupoold.policy.actions import Rescaled
from gpupoold.policy.state.ledger import Ledger

TARGET_REQUESTS = 16
TOLERANCE = 0.1  # load within this of the target adds no replica
STABILITY = 300.0  # seconds that load must stay low before a replica goes: it took minutes to start

# The running and waiting requests on each ready engine, or None for one that did not answer.
Load = Sequence[float | None]


class Autoscaler:
    """Scales up at once, and down only to the most that was needed in the last five minutes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # By workload: when load called for each count. Each count is above all later ones.
        self._peaks: dict[str, list[tuple[float, int]]] = {}
        self._measured: set[str] = set()

    def replicas(self, workload: Workload, now: float) -> int:
        """How many to run now."""
        return self._current(workload, now) if _is_automatic(workload) else workload.replicas

    def recommended(self, workload: Workload) -> int | None:
        if workload.spec.autoscaling is None or workload.name not in self._measured:
            return None
        return _bounded(workload, self._peaks[workload.name][0][1])

    def observe(
        self,
        workloads: Iterable[Workload],
        loads: Mapping[str, Load],
        backlogged: Container[str],
        now: float,
    ) -> Iterator[Rescaled]:
        scaled = {each.name: each for each in workloads if each.spec.autoscaling}
        self._peaks = {name: each for name, each in self._peaks.items() if name in scaled}
        self._measured &= scaled.keys()
        for name, workload in scaled.items():
            if name in backlogged and name not in self._measured:  # what runs may be for that
                self._peaks[name] = [(now, 0)]
            before, load = self.recommended(workload), loads.get(name, ())
            needed = _needed(workload, self._current(workload, now), load)
            recent = ((at, n) for at, n in self._peaks[name] if now - at < STABILITY)
            self._peaks[name] = [*((at, n) for at, n in recent if n > needed), (now, needed)]
            if load.count(None) < len(load):
                self._measured.add(name)
            if (after := self.recommended(workload)) != before:
                yield Rescaled(name, after, math.fsum(filter(None, load)))

    def _current(self, workload: Workload, now: float) -> int:
        if workload.name not in self._peaks:  # for all that a new leader knows, what runs is needed
            running = sum(each.workload == workload.name for each in self._ledger.live.values())
            self._peaks[workload.name] = [(now, running if _is_automatic(workload) else 0)]
        return _bounded(workload, self._peaks[workload.name][0][1])


def _needed(workload: Workload, current: int, load: Load) -> int:
    scaling, requests = workload.spec.autoscaling, sum(filter(None, load))
    target = (scaling and scaling.target_requests) or TARGET_REQUESTS
    needed = math.ceil(requests / target)
    if requests <= current * target * (1 + TOLERANCE):
        needed = min(needed, current)
    if None in load or not load:  # load that was not seen may still be there
        needed = max(needed, current)
    return _bounded(workload, needed)


def _bounded(workload: Workload, replicas: int) -> int:
    scaling = workload.spec.autoscaling
    return min(max(replicas, (scaling and scaling.min_replicas) or 1), workload.replicas)


def _is_automatic(workload: Workload) -> bool:
    return workload.spec.autoscaling is not None and workload.spec.autoscaling.mode != "recommend"
