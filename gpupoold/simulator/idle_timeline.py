"""When GPUs were idle and when tenants took them, by count alone: nodes play no part."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import attrs

from gpupoold.history.records import History
from gpupoold.reports.hours import cut

QUARTER = 900  # seconds; every zone's hours begin on one
_TOGETHER = 5.0  # seconds within which arrivals use up one reserve


class Arrival(NamedTuple):
    time: float
    gpus: int  # with those of the tenants that came just before it
    idle_for: float  # the longest that one of its GPUs had been idle


@attrs.frozen
class IdleTimeline:
    arrivals: list[Arrival] = attrs.Factory(list)
    spells: Counter[float] = attrs.Factory(Counter)  # GPUs, by the seconds that they stayed idle
    levels: dict[int, float] = attrs.Factory(lambda: defaultdict(float))  # seconds, by idle GPUs
    quarters: dict[float, float] = attrs.Factory(lambda: defaultdict(float))  # idle GPU-seconds


def idle_timeline(history: History, gpus: int) -> IdleTimeline:
    """A tenant takes the GPUs that were left last."""
    ends = ((job.start + job.duration, -job.gpus) for job in history.jobs)
    changes = sorted([*ends, *((job.start, job.gpus) for job in history.jobs)])
    found, idle, now = IdleTimeline(), gpus, history.start
    left_at = [now] * gpus  # of each idle GPU
    for time, taken in (*changes, (math.inf, gpus)):
        time = min(time, history.end)
        found.levels[len(left_at)] += time - now
        for quarter, seconds in cut(now, time, QUARTER):
            found.quarters[quarter] += len(left_at) * seconds
        now = time
        idle -= taken
        left_at += [now] * (min(idle, gpus) - len(left_at))
        if spells := [now - each for each in left_at[max(0, idle) :]]:
            del left_at[max(0, idle) :]
            found.spells.update(spells)
            last = found.arrivals[-1] if found.arrivals else None
            before = last.gpus if last and now - last.time < _TOGETHER else 0
            found.arrivals.extend([Arrival(now, taken + before, spells[0])] * (now < history.end))
    return found
