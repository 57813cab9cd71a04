"""How much counters grew, hour by hour."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpupoold.history.coverage import Coverage
from gpupoold.history.runs import STEP, Run, by
from gpupoold.reports.hours import HOUR


class Growth(NamedTuple):
    """Each has only the keys of which there was a series."""

    by_labels: dict[tuple[str, ...], float]
    by_hour: dict[float, float]  # by its start

    @property
    def total(self) -> float:
        return sum(self.by_hour.values())


async def read_growth(
    coverage: Coverage, metric: str, labels: Sequence[str] = (), *matchers: str
) -> Growth:
    """`labels` are all that the program itself gives the metric."""
    reader, key = coverage.reader, by(*labels)
    counter = reader.prometheus.select(metric, *matchers)
    started = reader.prometheus.select("process_start_time_seconds")
    own = ", ".join(labels)
    growth = Growth(defaultdict(float), defaultdict(float))
    for start, end, window in (part for span in coverage.spans for part in _windows(span)):
        time = f"{window:.0f}s"
        # `increase` misses the first value of a new series, such as the first tenant's wait. A
        # series is new if its process is, or if that was scraped before and did not have it.
        first = (
            f"(min_over_time({counter}[{time}]) unless {counter} offset {time})"
            f" and ignoring ({own}) ({started} offset {time}"
            f" or max_over_time({started}[{time}]) > time() - {window:.0f})"
        )
        parts = f'increase({counter}[{time}]) or label_replace({first}, "first", "1", "", "")'
        # A process counts once, however many jobs or replicas of Prometheus scrape it.
        query = f"sum by ({own}) (max by (instance, first, {own}) ({parts}))"
        async for found, points in reader.windows(query, start, end, window):
            for at, value in points:
                growth.by_labels[key(found)] += value
                growth.by_hour[(at - STEP) // HOUR * HOUR] += value
    return Growth(dict(growth.by_labels), dict(growth.by_hour))


def _windows(span: Run) -> Iterator[tuple[float, float, float]]:
    """Its first part of an hour, its whole hours and its last part, and the length of each."""
    first = min(span.end, math.ceil(span.start / HOUR) * HOUR)
    last = max(first, span.end // HOUR * HOUR)
    yield span.start, first, first - span.start
    yield first, last, HOUR
    yield last, span.end, span.end - last
