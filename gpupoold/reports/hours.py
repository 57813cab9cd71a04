"""Regroups the hours of a timeline by the clock and the calendar of a time zone."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple, TypeVar

from gpupoold.api.resources.schedule import zone
from gpupoold.reports.records import Hour, Report, Simulation

HOUR, DAY = 3600, 86400

K = TypeVar("K", bound=Hashable)


class Span(NamedTuple):
    """The mean number of GPUs between two times."""

    start: float
    end: float
    total: float
    tenant: float
    lent: float
    serving: float

    @property
    def idle(self) -> float:
        return max(self.total - self.tenant, 0)


def cut(start: float, end: float, size: float) -> Iterator[tuple[float, float]]:
    """The start of each period of that size that a time touches, and its seconds in there."""
    while start < end:
        period = start // size * size
        until = min(end, period + size)
        yield period, until - start
        start = until


def spans(result: Simulation | Report, timeline: Sequence[Hour]) -> Iterator[Span]:
    """The time that each hour really covers."""
    for hour in timeline:
        start, end = max(hour.start, result.start), min((hour.start // HOUR + 1) * HOUR, result.end)
        if start < end:
            yield Span(start, end, *hour[1:])


def mean(parts: Sequence[Span]) -> Span:
    seconds = sum(part.end - part.start for part in parts)
    gpus = (sum(p[field] * (p.end - p.start) for p in parts) / seconds for field in range(2, 6))
    return Span(parts[0].start, parts[-1].end, *gpus)


def by_local_time(
    result: Simulation | Report, timeline: Sequence[Hour], key: Callable[[datetime], K]
) -> dict[K, list[Span]]:
    """In a zone such as India's, an hour of UTC is split between two local ones."""
    groups, local_zone = defaultdict[K, list[Span]](list), zone(result.timezone)
    for span in spans(result, timeline):
        start = span.start
        while start < span.end:
            local = datetime.fromtimestamp(start // 1, local_zone)
            end = min(start // 1 + HOUR - local.minute * 60 - local.second, span.end)
            groups[key(local)].append(Span(start, end, *span[2:]))
            start = end
    return groups


def week(result: Simulation | Report, timeline: Sequence[Hour]) -> list[list[Span | None]]:
    """The 24 hours of each day from Monday. None is an hour that the timeline never reaches."""
    cells = by_local_time(result, timeline, lambda local: (local.weekday(), local.hour))
    return [
        [mean(cells[day, hour]) if (day, hour) in cells else None for hour in range(24)]
        for day in range(7)
    ]


def reclaims_a_day(result: Simulation | Report, reclaims: int, timeline: Sequence[Hour]) -> float:
    """Over the time that is known, since a gap in a report hides its reclaims too."""
    seconds = sum(span.end - span.start for span in spans(result, timeline))
    seconds = seconds or result.end - result.start
    return reclaims * DAY / seconds if seconds else 0
