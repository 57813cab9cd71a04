"""Samples what engines use, a few at a time and each in its turn."""

import asyncio
import heapq
import re
import time
from collections.abc import Iterable

from gpupoold.api.records import Borrower
from gpupoold.controller.informers import Act
from gpupoold.controller.pages import AT_ONCE, page_session, read_page
from gpupoold.engines.choice import engine_of
from gpupoold.engines.gauges import read_load, read_series
from gpupoold.policy.core import Core
from gpupoold.policy.lending.usage import Sample

_INTERVAL = 5.0
# How many requests of the greatest length fit, as a label of vllm:cache_config_info.
_CONCURRENCY = re.compile(rb'[{,]kv_cache_max_concurrency="([1-9][0-9]{0,8}(?:\.[0-9]{1,20})?)"')


async def measure_usage(core: Core, act: Act) -> None:
    last = ""
    async with page_session() as session:
        while True:
            wanted = {} if core.leadership.sync else core.leadership.desired.wanted
            ready = (each for each in core.ledger.live.values() if each.ready and each.address)
            engines = _next_after(last, (each for each in ready if each.workload in wanted))
            asked = [read_page(session, each.address, "/metrics") for each in engines]
            changed = False
            for each, page in zip(engines, await asyncio.gather(*asked), strict=True):
                last = each.name
                gauge = engine_of(wanted[each.workload].workload.spec).kv_cache_gauge
                if sample := read_sample(page or b"", each.traits.load_gauges, gauge):
                    changed |= core.observe_usage(each, sample, time.monotonic())
            if changed:
                act([])
            await asyncio.sleep(_INTERVAL)


def _next_after(name: str, engines: Iterable[Borrower]) -> list[Borrower]:
    return heapq.nsmallest(AT_ONCE, engines, lambda each: (each.name <= name, each.name))


def read_sample(page: bytes, load_gauges: tuple[str, ...], kv_cache_gauge: str) -> Sample | None:
    if (requests := read_load(page, load_gauges) if load_gauges else None) is None:
        return None
    used = max(read_series(page, (kv_cache_gauge,)), default=None) if kv_cache_gauge else None
    concurrency = _CONCURRENCY.search(page)
    longest = 1 / float(concurrency[1]) if concurrency else 1
    return Sample(requests, used if used is not None and used <= 1 else None, longest)
