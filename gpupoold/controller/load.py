"""Measures the load on the engines of autoscaled workloads."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence

import aiohttp

from gpupoold.api.records import Borrower
from gpupoold.controller.gateways import read_gateways
from gpupoold.controller.informers import Act
from gpupoold.controller.pages import AT_ONCE, page_session, read_page
from gpupoold.engines.gauges import read_load
from gpupoold.policy.core import Core
from gpupoold.settings.address import Address

_INTERVAL = 5.0


async def measure_load(gateways: Sequence[Address], core: Core, act: Act) -> None:
    while True:
        engines = core.engines_to_measure()
        loads = await scrape(engines) if engines else {}
        # After the engines, so that no batch work which they showed can pass for interactive load.
        async with page_session() as session:
            answers = await read_gateways(session, gateways if core.autoscales else ())
        now = time.monotonic()
        due = core.observe_backlogs(list(answers.values()), now)
        if (changes := core.observe_load(loads, now)) or due:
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
