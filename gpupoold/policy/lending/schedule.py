"""Whether a pool is open, and until when.

A pool is open at an instant if the wall clock in its zone then shows a time inside a window and
outside every blackout. So the hour that daylight saving skips never happens, and the hour that it
repeats is judged twice.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import attrs

from gpupoold.api.resources.schedule import DAYS, Schedule, zone

DAY = 24 * 60  # minutes
WEEK = 7 * DAY
_MINUTE = timedelta(minutes=1)
_SECOND = timedelta(seconds=1)
_STRIDE = timedelta(days=1)  # no zone's clock jumps by more than this, or twice within it


@attrs.frozen
class Opening:
    open: bool
    until: datetime | None  # the next change, in UTC; None for never


def opening(schedule: Schedule, at: datetime) -> Opening:
    tz = zone(schedule.timezone)
    at = at.astimezone(UTC)
    is_open = _open_at(schedule, _wall(at, tz))
    while True:
        wall = _wall(at, tz)
        change = _next_change(schedule, wall)
        at = _advance(at, min(change - wall, _STRIDE) if change else _STRIDE, tz)
        if _open_at(schedule, _wall(at, tz)) != is_open:
            return Opening(is_open, at)
        if change is None and _next_change(schedule, _wall(at, tz)) is None:
            return Opening(is_open, None)
        if change and change - wall > 4 * _STRIDE:  # a jump of the clock matters only near a change
            at += change - wall - 3 * _STRIDE


@lru_cache(maxsize=256)
def weekly_minutes(schedule: Schedule) -> bytes:
    """For each minute from Monday 00:00, 1 if the pool is then open, blackouts aside."""
    if schedule.mode == "always":
        return b"\1" * WEEK
    minutes = bytearray(WEEK)
    for start, end in _spans(schedule):
        for minute in range(start, end):
            minutes[minute % WEEK] = 1
    return bytes(minutes)


def _spans(schedule: Schedule) -> Iterator[tuple[int, int]]:
    for window in schedule.windows:
        start, end = window.start or 0, window.end or DAY
        for day in window.days:
            midnight = DAYS.index(day) * DAY
            yield midnight + start, midnight + end + (DAY if end < start else 0)


def _wall(at: datetime, tz: ZoneInfo) -> datetime:
    return at.astimezone(tz).replace(tzinfo=None, fold=0)


def _minute_of_week(wall: datetime) -> int:
    return wall.weekday() * DAY + wall.hour * 60 + wall.minute


def _open_at(schedule: Schedule, wall: datetime) -> bool:
    return bool(weekly_minutes(schedule)[_minute_of_week(wall)]) and not any(
        blackout.start <= wall < blackout.end for blackout in schedule.blackouts
    )


def _next_change(schedule: Schedule, wall: datetime) -> datetime | None:
    """The next wall time at which the answer may differ, if the clock is not moved."""
    if ends := [b.end for b in schedule.blackouts if b.start <= wall < b.end]:
        return max(ends)
    edges = [blackout.start for blackout in schedule.blackouts if blackout.start > wall]
    week, minute = weekly_minutes(schedule), _minute_of_week(wall)
    if (flip := (week * 2).find(1 - week[minute], minute)) >= 0:
        edges.append(wall.replace(second=0, microsecond=0) + (flip - minute) * _MINUTE)
    return min(edges, default=None)


def _advance(at: datetime, step: timedelta, tz: ZoneInfo) -> datetime:
    """`at + step`, or the instant before that at which the zone's clock is moved."""
    offset = at.astimezone(tz).utcoffset()
    early, late = at.replace(microsecond=0), at + step
    if late.astimezone(tz).utcoffset() == offset:
        return late
    late = late.replace(microsecond=0)
    while late - early > _SECOND:
        middle = early + (late - early) // _SECOND // 2 * _SECOND
        if middle.astimezone(tz).utcoffset() == offset:
            early = middle
        else:
            late = middle
    return late
