"""What is valid in a pool, and yet probably not what its owner meant."""

import re
from calendar import day_name
from collections.abc import Iterator

from gpupoold.api.resources.pool import PoolSpec, Prefetch
from gpupoold.api.resources.schedule import DAYS, Schedule, format_clock
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import Problem
from gpupoold.policy.lending.schedule import DAY, WEEK, weekly_minutes
from gpupoold.policy.report.template_advice import advise_template
from gpupoold.policy.specs.templates import template_conflicts

_SLIVER = 15  # minutes


def advise(spec: PoolSpec) -> Iterator[Problem]:
    if not spec.workloads.inference:
        yield Problem("spec.workloads.inference", "is not true, so the pool lends nothing")
    cache = spec.cache
    if not cache.enabled and (cache.capacity or cache.host_path or cache.claim_name):
        yield Problem("spec.cache.enabled", "is not true, so the other cache settings do nothing")
    if not spec.prefetches and spec.prefetch != Prefetch(spec.prefetch.enabled):
        yield Problem(
            "spec.prefetch.enabled", "is not true, so the other prefetch settings do nothing"
        )
    if spec.schedule.mode == "always" and spec.schedule.windows:
        yield Problem("spec.schedule.mode", "is always, so the windows do nothing")
    for message in _gaps(spec.schedule):
        yield Problem("spec.schedule.windows", message)
    yield from template_conflicts(WorkloadSpec(), spec)
    yield from advise_template(spec.pod_template)


def _gaps(schedule: Schedule) -> Iterator[str]:
    week = weekly_minutes(schedule)
    # Twice over, so that a gap is seen whole where Sunday meets Monday.
    for closed in re.finditer(b"(?<=\1)\0+", week * 2):
        start, length = closed.start(), len(closed[0])
        if start > WEEK:
            return
        day, minute = divmod(start % WEEK, DAY)
        if length <= _SLIVER:
            yield (
                f"gap of {length} min on {day_name[day]} at {format_clock(minute)} drains every "
                "borrower: make the windows touch (a day ends at 24:00)"
            )
        elif minute == 0 and (morning := _overnight_end(schedule, day)):
            until = format_clock(min(morning, length))
            yield (
                f"gap on {day_name[day]} 00:00-{until}: an overnight window belongs to the day "
                f"on which it starts, so add {{days: [{DAYS[day]}], "
                f'start: "00:00", end: "{until}"}}'
            )


def _overnight_end(schedule: Schedule, day: int) -> int:
    """When an overnight window that lists this day ends, or 0: people read it as that morning."""
    listed = (window for window in schedule.windows if DAYS[day] in window.days)
    return max((w.end for w in listed if w.end and w.end < (w.start or 0)), default=0)
