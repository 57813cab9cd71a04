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
from gpupoold.api.start import Workload
from gpupoold.borrower.sharing import kv_cache_of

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
    card_tflops: float = 0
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
        self, workload: Workload, status: Json, sample: Sample, card_tflops: float, now: float
    ) -> bool:
        """Returns whether the advice has changed."""
        history = self._of.get(workload.name)
        if not history or history.revision != workload.revision:
            history = self._of[workload.name] = _History(workload.revision)
            if stored := _stored(workload, status):
                known = _Hour(-math.inf, 100, stored.busy_percent, stored.kv_cache_percent)
                history.hours.extend([known] * min(stored.hours, _HOURS))
        hours, before = history.hours, history.advice
        if not hours or (now >= hours[-1].began + 3600 and hours[-1].samples >= _FEWEST_SAMPLES):
            hours.append(_Hour(now))
        history.card_tflops = max(history.card_tflops, card_tflops)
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
            resources = recommend(workload.spec, usage, history.card_tflops)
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
    return min(100, _rounded_up(100 * part, _STEP_PERCENT))


def _rounded_up(amount: float, step: int) -> int:
    return math.ceil(round(amount / step, 6)) * step


def recommend(spec: WorkloadSpec, usage: Usage, card_tflops: float) -> Resources:
    """`card_tflops` is what a replica may use now, or 0 if that is not known."""
    return attrs.evolve(_compute(spec, usage, card_tflops), **_memory(spec, usage))


def _memory(spec: WorkloadSpec, usage: Usage) -> Json:
    """Engines tell what part of the KV cache they use, but not its size, nor that of the rest."""
    if not (limit := spec.vram_limit) or usage.kv_cache_percent is None:
        return {}
    needed = max(usage.kv_cache_percent * _HEADROOM, usage.longest_request_percent or 100) / 100
    if not (size := kv_cache_of(spec)):
        vram = _rounded_up(limit * needed, _STEP_BYTES) if needed > 1 else limit
        return {"vram": Vram(vram, vram)}
    kv_cache = size if needed == 1 else _rounded_up(size * needed, _STEP_BYTES)
    vram = _rounded_up(limit - size + kv_cache, _STEP_BYTES)
    return {"vram": Vram(vram, vram), "kv_cache": kv_cache}


def _compute(spec: WorkloadSpec, usage: Usage, card_tflops: float) -> Resources:
    """An engine with a request uses all that it may. The limit stays, since it sets the speed."""
    bounds, busy = spec.compute, max(usage.busy_percent, _STEP_PERCENT) / 100
    is_hard = spec.isolation is Isolation.HARD
    if isinstance(bounds, ComputePercent):
        percent = bounds.limit or (bounds.request if is_hard else None)
        cap = percent if percent and spec.isolation and spec.isolation.uses_mps else 100
        least = min(_rounded_up(cap * busy, 1), percent or 100)
        return Resources(compute_percent=ComputePercent(least, percent))
    if not card_tflops:
        return Resources()
    bounds = bounds or Tflops()
    limit = bounds.limit or ((bounds.request or card_tflops) if is_hard else None)
    return Resources(
        tflops=Tflops(min(_rounded_up(card_tflops * busy, 1), limit or math.inf), limit)
    )
