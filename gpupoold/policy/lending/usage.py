"""What each workload's engines use of their KV cache and their time, and what that calls for."""

import math
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import attrs

from gpupoold.api import Json
from gpupoold.api.names import Isolation
from gpupoold.api.resources.status import Usage
from gpupoold.api.resources.workload import ComputePercent, Resources, Tflops, Vram, WorkloadSpec
from gpupoold.api.schema.convert import Invalid, structure, unstructure
from gpupoold.api.start import Size, Workload
from gpupoold.borrower.sharing import kv_cache_of, vram_needed
from gpupoold.policy.lending.sizing import MOST_MEMORY_FRACTION

_HOURS = 24  # in which it ran, so that a closed window or a weekend forgets nothing
_FEWEST_SAMPLES = 3
_REVIEWED = 300.0  # seconds for which advice stands, unless the KV cache fills further
_HEADROOM = 1.5  # a peak can pass between two samples
_STEP_BYTES, _STEP_PERCENT = 256 << 20, 5  # so that the status seldom changes


class Sample(NamedTuple):
    requests: float
    kv_cache: float | None  # the part that is in use
    longest_request: float = 1  # the part that one request of the greatest length takes


class Advice(NamedTuple):
    usage: Usage
    resources: Json | None


@attrs.define
class _Hour:
    began: float
    samples: int = 0
    busy: int = 0
    kv_cache_percent: int | None = None


@attrs.define
class _History:
    revision: str
    hours: deque[_Hour] = attrs.Factory(lambda: deque(maxlen=_HOURS))
    advice: Advice | None = None
    advised_at: float = -math.inf


class Usages:
    def __init__(self) -> None:
        self._of: dict[str, _History] = {}  # by workload

    def advice(self, workload: Workload, status: Json) -> Advice | None:
        """Until it has samples of its own, a new leader repeats what the last one said."""
        history = self._of.get(workload.name)
        if history and history.revision == workload.revision and history.advice:
            return history.advice
        stored = _stored(workload, status)
        return Advice(stored, status.get("recommendedResources")) if stored else None

    def observe(
        self, workload: Workload, status: Json, sample: Sample, size: Size, now: float
    ) -> bool:
        """Returns whether the advice has changed."""
        history = self._of.get(workload.name)
        if not history or history.revision != workload.revision:
            history = self._of[workload.name] = _History(workload.revision)
            if stored := _stored(workload, status):
                known = now, 100, stored.busy_percent, stored.kv_cache_percent
                history.hours.extend(_Hour(*known) for _ in range(min(stored.hours, _HOURS)))
        hours, before = history.hours, history.advice
        if not hours or (now >= hours[-1].began + 3600 and hours[-1].samples >= _FEWEST_SAMPLES):
            hours.append(_Hour(now))
        hour = hours[-1]
        hour.samples += 1
        hour.busy += sample.requests > 0
        if sample.kv_cache is not None:
            hour.kv_cache_percent = max(hour.kv_cache_percent or 0, _percent(sample.kv_cache))
        fuller = before and (hour.kv_cache_percent or 0) > (before.usage.kv_cache_percent or 0)
        if hours[0].samples >= _FEWEST_SAMPLES and (
            fuller or now >= history.advised_at + _REVIEWED
        ):
            usage = _usage(history, sample)
            resources = recommend(workload.spec, usage, size)
            history.advice, history.advised_at = Advice(usage, unstructure(resources) or None), now
        return history.advice != before

    def keep_only(self, workloads: Collection[str]) -> None:
        self._of = {name: each for name, each in self._of.items() if name in workloads}


def _stored(workload: Workload, status: Mapping[str, Json]) -> Usage | None:
    if status.get("usage"):
        with suppress(Invalid):
            usage = structure(status["usage"], Usage)
            return usage if usage.revision == workload.revision else None
    return None


def _usage(history: _History, last: Sample) -> Usage:
    hours = list(history.hours)
    peaks = [each.kv_cache_percent for each in hours if each.kv_cache_percent is not None]
    whole = hours[:-1] or hours  # a few busy samples are no busy hour
    return Usage(
        revision=history.revision,
        hours=len(hours),
        busy_percent=_percent(max(each.busy / each.samples for each in whole)),
        kv_cache_percent=max(peaks, default=None),
        longest_request_percent=_percent(last.longest_request) if peaks else None,
    )


def _percent(part: float) -> int:
    return min(100, math.ceil(round(100 * part / _STEP_PERCENT, 6)) * _STEP_PERCENT)


def recommend(spec: WorkloadSpec, usage: Usage, size: Size) -> Resources:
    """All of `spec.resources`, so that it can take their place. A replica still fits its card."""
    advised = _memory(spec, usage, size) | _compute(spec, usage, size)
    return attrs.evolve(spec.resources or Resources(), **advised)


def _memory(spec: WorkloadSpec, usage: Usage, size: Size) -> Json:
    """Engines tell what part of the KV cache they use, but not its size, nor that of the rest."""
    limit, card = spec.vram_limit, size.device.vram
    if not (limit and card) or usage.kv_cache_percent is None:
        return {}
    needed = max(usage.kv_cache_percent * _HEADROOM, usage.longest_request_percent or 100) / 100
    kv_cache = kv_cache_of(spec)
    change = (kv_cache or limit) * (needed - 1)
    if change < 0 and not kv_cache:
        return {}
    most = card * MOST_MEMORY_FRACTION - (vram_needed(spec) - limit)
    steps = min(math.ceil(change / _STEP_BYTES), max(0, int(most - limit) // _STEP_BYTES))
    vram = limit + steps * _STEP_BYTES
    return {"vram": Vram(vram, vram), "kv_cache": kv_cache and kv_cache + vram - limit}


def _compute(spec: WorkloadSpec, usage: Usage, size: Size) -> Json:
    """An engine with a request uses all that it is given. The limit stays: it sets the speed."""
    bounds, busy = spec.compute or Tflops(), max(usage.busy_percent, _STEP_PERCENT) / 100
    whole = 100 if isinstance(bounds, ComputePercent) else size.device.tflops
    if not whole:
        return {}
    limit = bounds.limit
    if spec.isolation is Isolation.HARD:  # or the request would become the limit
        limit = limit or bounds.request or whole * (size.compute_limit or 100) // 100
    part = max(bounds.request or 0, whole / size.share.per_card) if size.share else whole
    request = max(1, math.floor(min(limit or part, whole) * busy))
    if isinstance(bounds, ComputePercent):
        return {"compute_percent": ComputePercent(request, int(limit) if limit else None)}
    return {"tflops": Tflops(min(request, limit or request), limit)}
