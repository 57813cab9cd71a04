"""Measures the load on the engines of autoscaled workloads."""

import asyncio
import re
import time
from collections import defaultdict
from functools import lru_cache

import aiohttp

from gpupoold.api.records import Borrower
from gpupoold.controller.informers import Act
from gpupoold.controller.pages import AT_ONCE, page_session, read_page
from gpupoold.engines.sglang import data_parallel_rank
from gpupoold.policy.core import Core

_INTERVAL = 5.0
_MAX_REQUESTS = 1e9


async def measure_load(core: Core, act: Act) -> None:
    while True:
        engines = core.engines_to_measure()
        loads = await scrape(engines) if engines else {}
        if changes := core.observe_load(loads, time.monotonic()):
            act(changes)
        await asyncio.sleep(_INTERVAL)


async def scrape(engines: list[Borrower]) -> dict[str, list[float | None]]:
    """The requests on each engine, by workload. None stands for no usable answer."""
    loads, turn = defaultdict[str, list[float | None]](list), asyncio.Semaphore(AT_ONCE)

    async def measure(engine: Borrower) -> None:
        async with turn:
            loads[engine.workload].append(await _requests(session, engine))

    async with page_session() as session:
        await asyncio.gather(*map(measure, engines))
    return loads


async def _requests(session: aiohttp.ClientSession, borrower: Borrower) -> float | None:
    if not (gauges := borrower.traits.load_gauges):
        return None
    page = await read_page(session, borrower.address, "/metrics")
    return None if page is None else read_load(page, gauges)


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
