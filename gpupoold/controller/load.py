"""Measures the load on the engines of autoscaled workloads."""

import asyncio
import re
import time
from collections import defaultdict

import aiohttp

from gpupoold.api.records import Borrower
from gpupoold.controller.informers import Act
from gpupoold.engines.vllm import VLLM
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.net.client import FAILURES, new_session
from gpupoold.policy.core import Core

_INTERVAL = 5.0
_TIMEOUT = 2.0
_AT_ONCE = 32
_MAX_BYTES = 2 << 20
_MAX_REQUESTS = 1e9
# Every line but these is skipped unparsed: an engine's page has hundreds of histogram buckets.
_GAUGE = re.compile(
    rb"\n(?:%s)(?:\{[^\n]{0,2048}\})? (\S{1,64})(?!\S)"
    % "|".join(map(re.escape, VLLM.load_gauges)).encode()
)


async def measure_load(core: Core, act: Act) -> None:
    while True:
        engines = core.engines_to_measure()
        loads = await scrape(engines) if engines else {}
        if changes := core.observe_load(loads, time.monotonic()):
            act(changes)
        await asyncio.sleep(_INTERVAL)


async def scrape(engines: list[Borrower]) -> dict[str, list[float | None]]:
    """The requests on each engine, by workload. None stands for no usable answer."""
    loads, turn = defaultdict[str, list[float | None]](list), asyncio.Semaphore(_AT_ONCE)

    async def measure(engine: Borrower) -> None:
        async with turn:
            loads[engine.workload].append(await _requests(session, engine.address))

    timeout = aiohttp.ClientTimeout(total=_TIMEOUT)
    async with new_session(timeout=timeout, auto_decompress=False) as session:
        await asyncio.gather(*map(measure, engines))
    return loads


async def _requests(session: aiohttp.ClientSession, address: str) -> float | None:
    try:
        async with session.get(
            f"http://{address}/metrics",
            headers={"Accept-Encoding": "identity"},
            allow_redirects=False,
            raise_for_status=True,
        ) as response:
            page = await read_capped(response.content, _MAX_BYTES)
    except (*FAILURES, BodyTooLarge):
        return None
    return read_load(page)


def read_load(page: bytes) -> float | None:
    """None unless every gauge is a count: the sum of the others would understate the load."""
    try:
        values = list(map(float, _GAUGE.findall(b"\n" + page)))
    except ValueError:
        return None
    return sum(values) if values and all(0 <= each <= _MAX_REQUESTS for each in values) else None
