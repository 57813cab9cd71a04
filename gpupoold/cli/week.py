"""Shows the hours of the week in which a schedule is open."""

import re

from gpupoold.api.resources.schedule import DAYS, Schedule, format_clock
from gpupoold.policy.lending.schedule import DAY, weekly_minutes

_CELL = 30  # minutes


def open_hours(schedule: Schedule) -> dict[str, list[str]]:
    """Spans such as `18:00-24:00` for each day, blackouts aside."""
    return {
        day: [
            f"{format_clock(span.start())}-{format_clock(span.end())}"
            for span in re.finditer(b"\1+", minutes)
        ]
        for day, minutes in _days(schedule).items()
    }


def week_grid(schedule: Schedule) -> list[str]:
    hours = weekly_minutes(schedule).count(1) / 60
    spans = open_hours(schedule)
    lines = [
        f"Open {round(hours, 2):g} of 168 hours, {schedule.timezone} time "
        "(# open, + partly, . closed)",
        "     " + "".join(f"{hour:<{3 * 60 // _CELL}}" for hour in range(0, 24, 3)) + "24",
    ]
    for day, minutes in _days(schedule).items():
        cells = (minutes[start : start + _CELL] for start in range(0, DAY, _CELL))
        row = "".join("#" if all(cell) else "+" if any(cell) else "." for cell in cells)
        lines.append(f"{day}  {row}  {', '.join(spans[day])}".rstrip())
    return lines + [
        f"Closed from {blackout.start:%a %Y-%m-%d %H:%M} to {blackout.end:%a %Y-%m-%d %H:%M}"
        for blackout in schedule.blackouts
    ]


def _days(schedule: Schedule) -> dict[str, bytes]:
    week = weekly_minutes(schedule)
    return {day: week[index * DAY : (index + 1) * DAY] for index, day in enumerate(DAYS)}
