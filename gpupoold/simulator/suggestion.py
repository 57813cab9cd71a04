"""Chooses a cooldown, a reserve and windows from the idle timeline, and judges a run with them.

One rule weighs them all: a percent of the serving time is worth giving up if that spares five
percent of the waits.
"""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from itertools import combinations, product
from typing import NamedTuple

import attrs

from gpupoold.api import Json
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.schedule import DAYS, Day, zone
from gpupoold.api.schema.convert import structure
from gpupoold.reports.numbers import count
from gpupoold.reports.records import Outcome
from gpupoold.settings.units import format_duration
from gpupoold.simulator.idle_timeline import Arrival, IdleTimeline
from gpupoold.simulator.scenario import Scenario

_WEIGHT = 5
_COOLDOWNS = (60, 120, 300, 600, 900, 1800, 3600)
_RESERVES = (0, 1, 2, 4, 8, 16)
_LEAST_FOR_WINDOWS = 6 * 86400  # seconds of history


class Advice(NamedTuple):
    spec: Json
    reasons: list[str]


class _Closure(NamedTuple):
    days: tuple[Day, ...]
    start: int  # hours
    end: int
    spared: int  # waits
    cost: float  # GPU-seconds


def advise(timeline: IdleTimeline, start_time: float, timezone: str, pools: int) -> Advice | None:
    """Each of the pools gets these settings. None if no GPU stays idle long enough to serve."""
    serving = {
        cooldown: sum(n * max(0, s - cooldown - start_time) for s, n in timeline.spells.items())
        for cooldown in _COOLDOWNS
    }
    if not (most := serving[_COOLDOWNS[0]]):
        return None
    reserved = {
        reserve: sum(
            seconds * min(idle, reserve * pools) for idle, seconds in timeline.levels.items()
        )
        for reserve in _RESERVES
    }
    waits = {
        (cooldown, reserve): len(_waiting(timeline, cooldown, reserve))
        for cooldown, reserve in product(_COOLDOWNS, _RESERVES)
    }
    all_waits = max(1, waits[_COOLDOWNS[0], 0])

    def loss(spared: float, cost: float) -> float:
        return _WEIGHT * cost / most - spared / all_waits

    cooldown, reserve = min(
        waits, key=lambda k: loss(all_waits - waits[k], most - serving[k[0]] + reserved[k[1]])
    )
    closures = _closures(timeline, _waiting(timeline, cooldown, reserve), start_time, timezone)
    worthwhile = (each for each in closures if loss(each.spared, each.cost) < 0)
    closure = min(worthwhile, key=lambda c: (loss(c.spared, c.cost), c.start - c.end), default=None)

    def trade(setting: str, spared: float, cost: float) -> str:
        waits, time = spared / all_waits, cost / most
        return (
            f"{setting} should spare {waits:.0%} of the waits, for {time:.1%} of the serving time."
        )

    length, alone = format_duration(cooldown), waits[cooldown, 0]
    reasons = [
        trade(f"A cooldown of {length}", all_waits - alone, most - serving[cooldown])
        if cooldown > _COOLDOWNS[0]
        else f"A cooldown above {length} would cost more than it spares.",
        trade(f"A reserve of {reserve}", alone - waits[cooldown, reserve], reserved[reserve])
        if reserve
        else "A reserve would cost more than it spares.",
        trade(_described(closure), closure.spared, closure.cost)
        if closure
        else "The history is too short to show a weekly pattern."
        if sum(timeline.levels.values()) < _LEAST_FOR_WINDOWS
        else "Closing for part of the day would cost more than it spares.",
    ]
    schedule: Json = {"mode": "always"}
    if closure:
        schedule = {"mode": "scheduled", "timezone": timezone, "windows": [*_windows(closure)]}
    limits = {"preemption": {"cooldown": length}, "capacity": {"reserveGPUs": reserve}}
    return Advice({**limits, "schedule": schedule}, reasons)


def _waiting(timeline: IdleTimeline, cooldown: float, reserve: int) -> list[Arrival]:
    return [each for each in timeline.arrivals if each.idle_for > cooldown and each.gpus > reserve]


def _closures(
    timeline: IdleTimeline, waiting: list[Arrival], start_time: float, timezone: str
) -> Iterator[_Closure]:
    """Every span of hours, on weekdays or on all days."""
    if sum(timeline.levels.values()) < _LEAST_FOR_WINDOWS:
        return

    def hour_of(time: float) -> tuple[Day, int]:
        local = datetime.fromtimestamp(time, zone(timezone))
        return DAYS[local.weekday()], local.hour

    waits = Counter(hour_of(each.time) for each in waiting)
    idle = dict.fromkeys(product(DAYS, range(24)), 0.0)
    for quarter, seconds in timeline.quarters.items():
        idle[hour_of(quarter)] += seconds
    for days, (start, end) in product((DAYS[:5], DAYS), combinations(range(25), 2)):
        hours = list(product(days, range(start, end)))
        # Borrowers that could have stayed throughout have to start again.
        restarts = sum(min(idle[day, hour] for hour in range(start, end)) for day in days)
        cost = sum(idle[each] for each in hours) + restarts * start_time / 3600
        yield _Closure(days, start, end, sum(waits[each] for each in hours), cost)


def _described(closure: _Closure) -> str:
    days = "every day" if closure.days == DAYS else "on weekdays"
    return f"Closing from {closure.start:02}:00 to {closure.end:02}:00 {days}"


def _windows(closure: _Closure) -> Iterator[Json]:
    for start, end in ((0, closure.start), (closure.end, 24)):
        if start < end:
            yield {"days": list(closure.days), "start": f"{start:02}:00", "end": f"{end:02}:00"}
    if others := DAYS[len(closure.days) :]:
        yield {"days": list(others)}


def with_advice(scenario: Scenario, advice: Advice) -> Scenario:
    advised = structure(advice.spec, PoolSpec)

    def changed(pool: GPUPool) -> GPUPool:
        spec, schedule = pool.spec, advised.schedule
        timezone = schedule.timezone if schedule.windows else spec.schedule.timezone
        spec = attrs.evolve(
            spec,
            preemption=attrs.evolve(spec.preemption, cooldown=advised.preemption.cooldown),
            capacity=attrs.evolve(spec.capacity, reserve_gpus=advised.capacity.reserve_gpus),
            schedule=attrs.evolve(schedule, timezone=timezone, blackouts=spec.schedule.blackouts),
        )
        return attrs.evolve(pool, spec=spec)

    return Scenario("suggested", [*map(changed, scenario.pools)], scenario.workloads)


def judge(before: Outcome, after: Outcome) -> tuple[bool, str]:
    """Whether the second run did better, and a sentence that says so."""
    serving = before.gpu_hours.serving, after.gpu_hours.serving
    waits = before.added_wait.tenants, after.added_wait.tenants
    gain = _WEIGHT * _change(*serving) - _change(*waits)
    figures = (
        f"{count(waits[1], 'job')} waited for a drain, against {waits[0]:,} with {before.name}, "
        f"and {serving[1]:,.0f} GPU-hours served, against {serving[0]:,.0f}"
    )
    if gain > 0:
        return True, f"A run confirms it: {figures}."
    return False, f"A run does not confirm it: {figures}. Keep the settings as they are."


def _change(before: float, after: float) -> float:
    return (after - before) / (max(before, after) or 1)
