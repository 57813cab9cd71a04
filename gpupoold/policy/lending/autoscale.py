"""Decides how many replicas a workload's load calls for."""

import math

import attrs

from gpupoold.api.start import Workload

TARGET_REQUESTS = 16
TOLERANCE = 0.1  # load within this of the target adds no replica
STABILITY = 300.0  # seconds that load must stay low before a replica goes: it took minutes to start


@attrs.frozen
class Load:
    """One look at a workload's borrowers."""

    requests: float  # running and waiting, on the engines that answered
    measured: int  # engines that answered
    silent: int = 0  # ready ones that did not


@attrs.frozen
class Scale:
    """The counts that recent load called for, with their times. Each is above all later ones."""

    peaks: tuple[tuple[float, int], ...]

    @property
    def replicas(self) -> int:
        return self.peaks[0][1]


def bounded(workload: Workload, replicas: int) -> int:
    scaling = workload.spec.autoscaling
    return min(max(replicas, (scaling and scaling.min_replicas) or 1), workload.replicas)


def begin(running: int, now: float) -> Scale:
    """What runs was needed a moment ago, for all that a new leader knows."""
    return Scale(((now, running),))


def observe(scale: Scale, workload: Workload, load: Load, now: float) -> Scale:
    """Up at once, and down only to the most that was needed in the last five minutes."""
    scaling = workload.spec.autoscaling
    target = (scaling and scaling.target_requests) or TARGET_REQUESTS
    current = bounded(workload, scale.replicas)
    needed = math.ceil(load.requests / target)
    if load.requests <= current * target * (1 + TOLERANCE):
        needed = min(needed, current)
    if load.silent or not load.measured:  # load that was not seen is not absent
        needed = max(needed, current)
    needed = bounded(workload, needed)
    higher = ((at, n) for at, n in scale.peaks if n > needed and now - at < STABILITY)
    return Scale((*higher, (now, needed)))
