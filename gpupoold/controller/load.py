"""Measures the load on the engines of autoscaled workloads, and keeps their replica counts."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import aiohttp
import structlog

from gpupoold.api.records import Borrower
from gpupoold.api.start import Workload
from gpupoold.policy.lending import autoscale
from gpupoold.policy.lending.autoscale import Load, Scale

log = structlog.get_logger(__name__)

_INTERVAL = 5.0
_TIMEOUT = 2.0
_AT_ONCE = 32
_MAX_BYTES = 2 << 20
# Every line but these is skipped unparsed: an engine's page has hundreds of histogram buckets.
_GAUGE = re.compile(
    rb"\nvllm:num_requests_(?:running|waiting)(?:\{[^\n]{0,2048}\})? "
    rb"([0-9]{1,9}(?:\.[0-9]+)?(?:e\+?0?[0-9])?)(?=\s|\Z)"
)


class Autoscaler:
    def __init__(
        self,
        borrowers: Callable[[], Iterable[Borrower]],
        workloads: Callable[[], Iterable[Workload]],
        on_change: Callable[[], None],
        *,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._borrowers = borrowers
        self._workloads = workloads
        self._on_change = on_change
        self._clock = clock
        self._scales: dict[str, Scale] = {}
        self._measured: set[str] = set()

    def replicas(self, workload: Workload) -> int:
        """How many to run now."""
        if not _is_automatic(workload):
            return workload.replicas
        return autoscale.bounded(workload, self._scale(workload).replicas)

    def recommended(self, workload: Workload) -> int | None:
        if workload.spec.autoscaling is None or workload.name not in self._measured:
            return None
        return autoscale.bounded(workload, self._scale(workload).replicas)

    async def run(self) -> None:
        while True:
            await self.measure()
            await asyncio.sleep(_INTERVAL)

    async def measure(self) -> None:
        scaled = {each.name: each for each in self._workloads() if each.spec.autoscaling}
        self._scales = {name: each for name, each in self._scales.items() if name in scaled}
        self._measured &= scaled.keys()
        if not scaled:
            return
        engines = [
            each
            for each in self._borrowers()
            if each.workload in scaled and each.ready and each.address and not each.deleting
        ]
        counts: dict[str, list[float | None]] = defaultdict(list)
        for engine, count in zip(engines, await _requests_on(engines), strict=True):
            counts[engine.workload].append(count)
        for name, workload in scaled.items():
            answers = [count for count in counts[name] if count is not None]
            self._observe(workload, Load(sum(answers), len(answers), counts[name].count(None)))

    def _observe(self, workload: Workload, load: Load) -> None:
        before = self.recommended(workload)
        scale = autoscale.observe(self._scale(workload), workload, load, self._clock())
        self._scales[workload.name] = scale
        if load.measured:
            self._measured.add(workload.name)
        if (after := self.recommended(workload)) != before:
            log.info(
                "recommendation changed", workload=workload.name, replicas=after, load=load.requests
            )
            self._on_change()

    def _scale(self, workload: Workload) -> Scale:
        if workload.name not in self._scales:
            own = (b for b in self._borrowers() if b.workload == workload.name and not b.deleting)
            running = sum(1 for _ in own) if _is_automatic(workload) else 0
            self._scales[workload.name] = autoscale.begin(running, self._clock())
        return self._scales[workload.name]


def _is_automatic(workload: Workload) -> bool:
    return workload.spec.autoscaling is not None and workload.spec.autoscaling.mode != "recommend"


async def _requests_on(engines: list[Borrower]) -> list[float | None]:
    turn = asyncio.Semaphore(_AT_ONCE)
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT)
    async with aiohttp.ClientSession(timeout=timeout, auto_decompress=False) as session:

        async def ask(engine: Borrower) -> float | None:
            async with turn:
                return await _requests(session, engine.address)

        return await asyncio.gather(*map(ask, engines))


async def _requests(session: aiohttp.ClientSession, address: str) -> float | None:
    page = bytearray(b"\n")
    try:
        async with session.get(
            f"http://{address}/metrics",
            headers={"Accept-Encoding": "identity"},
            allow_redirects=False,
            raise_for_status=True,
        ) as response:
            async for chunk in response.content.iter_any():
                page += chunk
                if len(page) > _MAX_BYTES:
                    return None
    except (aiohttp.ClientError, OSError):
        return None
    values = _GAUGE.findall(page)
    return sum(map(float, values)) if values else None
