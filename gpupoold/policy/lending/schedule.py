"""Whether a pool is open, and until when.

A pool is open at an instant if the wall clock in its zone then shows a time inside a window and
outside every blackout. So the hour that daylight saving skips never happens, and the hour that it
repeats is judged twice.
"""

from bisect import bisect_right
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
    """Every change falls on a whole minute, so all the plans of one minute share a search."""
    return _opening(schedule, at.astimezone(UTC).replace(second=0, microsecond=0))


@lru_cache(maxsize=1024)
def _opening(schedule: Schedule, at: datetime) -> Opening:
    tz, hours = zone(schedule.timezone), _Hours(schedule)
    is_open = hours.open_at(_wall(at, tz))
    while True:
        wall = _wall(at, tz)
        change = hours.next_change(wall)
        at = _advance(at, min(change - wall, _STRIDE) if change else _STRIDE, tz)
        if hours.open_at(_wall(at, tz)) != is_open:
            return Opening(is_open, at)
        if change is None and hours.next_change(_wall(at, tz)) is None:
            return Opening(is_open, None)
        if change and change - wall > 4 * _STRIDE:  # a jump of the clock matters only near a change
            at += change - wall - 3 * _STRIDE


class _Hours:
    """A schedule in wall time, as if the clock were never moved."""

    def __init__(self, schedule: Schedule) -> None:
        self._weeks = weekly_minutes(schedule) * 2
        self._edges: list[datetime] = []  # starts and ends of blackouts in turn, none overlapping
        for blackout in sorted(schedule.blackouts, key=lambda each: each.start):
            if self._edges and blackout.start <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], blackout.end)
            else:
                self._edges += blackout.start, blackout.end

    def open_at(self, wall: datetime) -> bool:
        return bool(self._weeks[_minute_of_week(wall)]) and not bisect_right(self._edges, wall) % 2

    def next_change(self, wall: datetime) -> datetime | None:
        """The next time at which the answer may differ."""
        passed, minute = bisect_right(self._edges, wall), _minute_of_week(wall)
        changes = self._edges[passed : passed + 1]
        if not passed % 2 and (flip := self._weeks.find(1 - self._weeks[minute], minute)) >= 0:
            changes.append(wall.replace(second=0, microsecond=0) + (flip - minute) * _MINUTE)
        return min(changes, default=None)


def weekly_minutes(schedule: Schedule) -> bytes:
    """For each minute from Monday 00:00, 1 if the pool is then open, blackouts aside."""
    if schedule.mode == "always":
        return b"\1" * WEEK
    minutes = bytearray(WEEK)
    for start, end in _spans(schedule):
        on_monday = max(0, end - WEEK)  # the end of Sunday's night
        minutes[start:end] = b"\1" * (end - on_monday - start)
        minutes[:on_monday] = b"\1" * on_monday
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
