"""Adds up what the GPUs of a run were doing."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from gpupoold.policy.core import Core
from gpupoold.policy.reasons import Cause, Why
from gpupoold.reports.hours import HOUR, cut
from gpupoold.reports.records import GPUHours, Hour, Unlent, Waits


class Tally:
    def __init__(self, core: Core, start: float) -> None:
        self.total = self.tenant = self.lent = self.serving = 0  # GPUs at this moment
        self.starts = Counter[str]()  # by workload
        self.reclaims = self.queued = 0
        self.unplaced: dict[str, Cause] = {}  # the last reason of each, while there was a free GPU
        self.waits: list[float] = []
        self._core = core
        self._start = self._now = start
        self._hours = defaultdict[float, list[float]](lambda: [0.0] * 4)  # GPU-seconds of those
        self._unlent = defaultdict[Unlent, float](float)

    def advance(self, until: float) -> None:
        """Nothing has changed since the last call."""
        unlent = self.total - self.tenant - self.lent
        for cause, gpus in self._causes() if unlent else ():
            self._unlent[cause] += gpus * (until - self._now)
            unlent -= gpus
        self._unlent["outsidePools"] += unlent * (until - self._now)
        for hour, seconds in cut(self._now, until, HOUR):
            sums = self._hours[hour]
            for index, gpus in enumerate((self.total, self.tenant, self.lent, self.serving)):
                sums[index] += gpus * seconds
        self._now = until

    def gpu_hours(self) -> GPUHours:
        total, tenant, lent, serving = (
            math.fsum(each[index] for each in self._hours.values()) / HOUR for index in range(4)
        )
        return GPUHours(total, tenant, total - tenant, lent, serving)

    def unlent(self) -> dict[Unlent, float]:
        return {cause: seconds / HOUR for cause, seconds in self._unlent.items() if seconds}

    def timeline(self) -> Iterator[Hour]:
        for hour, sums in self._hours.items():
            seconds = min(self._now, hour + HOUR) - max(self._start, hour)
            yield Hour(hour, *(each / seconds for each in sums))

    def added_wait(self) -> Waits:
        if not (waits := sorted(self.waits)):
            return Waits(0, 0, 0, 0)
        p99 = waits[math.ceil(len(waits) * 0.99) - 1]
        return Waits(len(waits), math.fsum(waits) / len(waits), p99, waits[-1])

    def _causes(self) -> Iterator[tuple[Unlent, int]]:
        lead = self._core.leadership
        # A replica is not started just before a close.
        too_late = lead.unplaced and all(
            each.why in (Why.POOL_BLOCKED, Why.BOTH) for each in lead.unplaced.values()
        )
        for name, pool in self._core.observed.inventory.pools.items():
            gpus = pool.gpus
            yield "skipped", gpus.skipped
            if too_late or lead.availability[name].blocked:
                yield "closed", gpus.kept + gpus.cooling + gpus.free
                continue
            yield "kept", gpus.kept
            yield "cooldown", gpus.cooling
            # GPUs in their cooldown count towards the reserve.
            reserve = max(0, min(gpus.free, pool.spec.capacity.reserve_gpus - gpus.cooling))
            lendable = max(0, min(gpus.free - reserve, pool.cap - gpus.lent - gpus.draining))
            yield "reserve", reserve
            yield "cap", gpus.free - reserve - lendable
            yield "noReplica", lendable
            if lendable:
                self.unplaced |= lead.unplaced
