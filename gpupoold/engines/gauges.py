"""Reads an engine's gauges from its /metrics page, which may hold anything."""

import re
from functools import lru_cache

from gpupoold.engines.sglang import data_parallel_rank

_MAX_REQUESTS = 1e9
_QUEUED = re.compile("waiting|queue|deferred|pending")


def read_queue(page: bytes, gauges: tuple[str, ...]) -> tuple[float, float] | None:
    """The running and the waiting requests, if the names of the gauges tell them apart."""
    queued = tuple(filter(_QUEUED.search, gauges))
    total, waiting = read_load(page, gauges), read_load(page, queued) if queued else None
    return None if total is None or waiting is None else (total - waiting, waiting)


def read_load(page: bytes, gauges: tuple[str, ...]) -> float | None:
    return sum(counts) if (counts := read_series(page, gauges)) else None


def read_series(page: bytes, gauges: tuple[str, ...]) -> list[float]:
    """None of them unless each is a count: the sum of the others would understate the load."""
    counts: dict[tuple[bytes, bytes], float] = {}
    for name, labels, text in _samples_of(gauges).findall(b"\n" + page):
        try:
            value = float(text)
        except ValueError:
            return []
        if not 0 <= value <= _MAX_REQUESTS:
            return []
        series = name, data_parallel_rank(labels) if name.startswith(b"sglang:") else labels
        counts[series] = max(value, counts.get(series, 0))
    return list(counts.values())


@lru_cache(maxsize=256)
def _samples_of(gauges: tuple[str, ...]) -> re.Pattern[bytes]:
    """Every other line is skipped unparsed: an engine's page has hundreds of histogram buckets."""
    names = "|".join(map(re.escape, gauges)).encode()
    return re.compile(rb"\n(%s)(\{[^\n]{0,2048}\})? (\S{1,64})(?!\S)" % names)
