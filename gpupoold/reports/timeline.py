"""The shapes and axes of the stacked timeline."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import count, groupby, pairwise
from typing import NamedTuple

from gpupoold.api.resources.schedule import zone
from gpupoold.reports.hours import DAY, HOUR, Span, mean, spans
from gpupoold.reports.records import Hour, Report, Simulation

WIDTH, HEIGHT = 900, 260  # the page stretches the shapes, but not the labels

_LAYERS = ("tenant", "serving", "changing", "unlent")  # from the bottom
# Nothing between 4 hours and a day: it would draw stripes, and not the shape of a day.
_BUCKETS = {HOUR: "hour", 2 * HOUR: "2 hours", 4 * HOUR: "4 hours", DAY: "day", 7 * DAY: "week"}
_MOST_BUCKETS = 370
_TICK_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 5760, 10080, 20160)
_MOST_TICKS = 8
_MONTH = 30.44 * DAY


class Tick(NamedTuple):
    percent: float  # from the left, or from the top
    label: str


class Chart(NamedTuple):
    paths: dict[str, str]  # by layer
    times: list[Tick]
    gpus: list[Tick]
    bucket: str  # how long each step is
    gaps: bool


def chart(result: Simulation | Report, timeline: Sequence[Hour]) -> Chart | None:
    if not (hours := [*spans(result, timeline)]):
        return None
    seconds = result.end - result.start
    size = next((size for size in _BUCKETS if seconds / size <= _MOST_BUCKETS), max(_BUCKETS))
    stretches = [_buckets(result, stretch, size) for stretch in _stretches(hours)]
    highest = max(_edges(step)[-1] for stretch in stretches for step in stretch)
    unit = next(n for n in _round_numbers() if highest / n <= 5)
    top = unit * max(math.ceil(round(highest / unit, 6)), 1)

    def x(at: float) -> float:
        return round(WIDTH * (at - result.start) / seconds, 2)

    def y(step: Span, edge: int) -> float:
        return round(HEIGHT * (1 - _edges(step)[edge] / top), 1)

    def band(steps: list[Span], layer: int) -> str:
        there = "".join(f"V{y(step, layer + 1):g}H{x(step.end):g}" for step in steps)
        back = "".join(f"V{y(step, layer):g}H{x(step.start):g}" for step in reversed(steps))
        return f"M{x(steps[0].start):g} {y(steps[0], layer):g}{there}{back}Z"

    return Chart(
        {name: "".join(band(steps, i) for steps in stretches) for i, name in enumerate(_LAYERS)},
        [Tick(round(100 * x(at) / WIDTH, 2), label) for at, label in _times(result).items()],
        [Tick(round(100 - 100 * n / top, 2), f"{n:,}") for n in range(0, top + 1, unit)],
        _BUCKETS[size],
        gaps=sum(hour.end - hour.start for hour in hours) < seconds - 1,
    )


def _stretches(hours: list[Span]) -> Iterator[list[Span]]:
    """Split at each gap, so that no bucket paints over one."""
    cuts = [i for i in range(1, len(hours)) if hours[i].start > hours[i - 1].end]
    return (hours[first:last] for first, last in pairwise([0, *cuts, len(hours)]))


def _buckets(result: Simulation | Report, hours: list[Span], size: int) -> list[Span]:
    first = datetime.fromtimestamp(result.start, zone(result.timezone))
    monday = _monday(first).timestamp()
    groups = groupby(hours, lambda hour: (hour.start - hour.start % HOUR - monday) // size)
    return [mean([*group]) for _, group in groups]


def _edges(step: Span) -> tuple[float, ...]:
    """Measured series are not sampled at one instant, so a part may exceed its whole."""
    lent = step.tenant + max(step.lent, step.serving)
    return 0, step.tenant, step.tenant + step.serving, lent, max(step.total, lent)


def _round_numbers() -> Iterator[int]:
    return (digit * 10**power for power in count() for digit in (1, 2, 5))


def _monday(local: datetime) -> datetime:
    return local.replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(local.weekday())


def _times(result: Simulation | Report) -> dict[float, str]:
    """Round times of the local clock and calendar. Datetimes of one zone add up by its clock."""
    local_zone, least = zone(result.timezone), (result.end - result.start) / _MOST_TICKS
    first = datetime.fromtimestamp(result.start, local_zone)
    if minutes := next((each for each in _TICK_MINUTES if each * 60 > least), None):
        step, origin = timedelta(minutes=minutes), _monday(first)
        ticks = (origin + n * step for n in count((first - origin) // step))
    else:
        years = (12 * n for n in _round_numbers())
        months = next((n for n in (1, 2, 3, 6) if n * _MONTH > least), None) or next(
            n for n in years if n * _MONTH > least
        )
        ticks = (
            datetime(n // 12, n % 12 + 1, 1, tzinfo=local_zone)
            for n in count(first.year * 12 // months * months, months)
        )
    labels = {}
    while (at := next(ticks).timestamp()) <= result.end:
        if at >= result.start:
            local = datetime.fromtimestamp(at, local_zone)  # the clock may skip the tick's time
            if not minutes:
                labels[at] = f"{local:%b %Y}"
            elif minutes * 60 < DAY and (local.hour or local.minute):
                labels[at] = f"{local:%H:%M}"
            else:
                labels[at] = f"{local:%a} {local.day} {local:%b}"
    return labels
