"""Tells a client why a model has no replica, and when to try again."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from gpupoold.api.resources.serving import Serving, ServingReason
from gpupoold.gateway.errors import RequestError
from gpupoold.settings.units import format_time, parse_duration

_SOON = 5  # seconds, where nothing better is known
_WAKING = 1  # until the operator has read of a request
_WHY: dict[str, str] = {
    ServingReason.READY: "",  # the status is behind, or the request has failed on every replica
    ServingReason.STARTING: " A replica is starting.",
    ServingReason.ASLEEP: " The model was asleep, and this request wakes it.",
    ServingReason.NO_GPU: " The GPUs that it can run on have been reclaimed, or are in use.",
    ServingReason.FAILING: " Its replicas cannot start; its workload's status says why.",
    ServingReason.CLOSED: " Its pool is closed.",
    ServingReason.STOPPED: " It has been scaled to no replicas.",
}


def no_replica(servings: Iterable[Serving], wall: float) -> RequestError:
    """Several workloads may serve one name. The one that is nearest to serving counts."""
    known = (each for each in servings if each.reason in _WHY)
    best = min(known, key=lambda s: ([*_WHY].index(s.reason), _wait(s, wall)), default=None)
    why = _WHY[best.reason] if best else ""
    if best and (opens := _unix_time(best.opens_at)):
        why = f" Its pool is closed until {format_time(opens)}." if opens > wall else ""
    message = f"No replica of this model can take the request just now.{why}"
    retry_after = _wait(best, wall) if best and why else _SOON
    return RequestError(503, "no_replica", message, retry_after=retry_after)


def _wait(serving: Serving, wall: float) -> int:
    """The least time in which a replica can be ready."""
    startup = 0.0
    with suppress(ValueError):
        startup = parse_duration(serving.startup_time or "")
    begins = _unix_time(serving.started_at or serving.opens_at) or wall
    if serving.reason == ServingReason.ASLEEP and startup:
        begins += _WAKING
    left = math.ceil(begins - wall + startup)
    return left if left > 0 else _SOON


def _unix_time(text: str | None) -> float | None:
    """Others may write a status too."""
    with suppress(ValueError, OverflowError):
        if 0 < (moment := datetime.fromisoformat(text or "").timestamp()) < 2**37:
            return moment
    return None
