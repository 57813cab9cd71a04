"""Reads from the gateways' metrics which models are asked for, and which engines have hung."""

import asyncio
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

import aiohttp
import structlog
from prometheus_client.parser import text_string_to_metric_families

from gpupoold.api.gateway_report import (
    BATCH_BACKLOG,
    HUNG_SECONDS,
    IDLE_SECONDS,
    IN_FLIGHT,
    GatewayReport,
)
from gpupoold.api.records import Borrower
from gpupoold.controller.informers import Act
from gpupoold.controller.pages import AT_ONCE, TIMEOUT, page_session, read_page
from gpupoold.policy.core import Core
from gpupoold.settings.address import Address

log = structlog.get_logger(__name__)

_INTERVAL, _WHILE_ASLEEP = 5.0, 1.0
# In the order of a report's fields, each with the label that it is keyed by.
_GAUGES = {
    IDLE_SECONDS: "model",
    HUNG_SECONDS: "borrower",
    BATCH_BACKLOG: "model",
    IN_FLIGHT: "model",
}
_PATH = "/metrics?" + "&".join(f"name[]={name}" for name in _GAUGES)
_TOKENS = [f"{e}:{k}_tokens_total" for e in ("vllm", "sglang") for k in ("prompt", "generation")]
_MAX_SAMPLES = 4096  # parsing that many holds up a reclaim for some tens of milliseconds


async def watch_gateways(names: Sequence[Address], core: Core, act: Act) -> None:
    silent: list[str] = []
    async with page_session() as session:
        while True:
            reports = await read_gateways(session, names)
            before, silent = silent, sorted(str(a) for a, each in reports.items() if each is None)
            if silent and silent != before:
                log.warning("cannot read a gateway's metrics", addresses=silent[:AT_ONCE])
            answers = [each or GatewayReport() for each in reports.values()]
            if core.observe_gateways(answers, time.monotonic()):
                act([])
            suspects = core.engines_reported_hung(answers)[:AT_ONCE]
            counts = await asyncio.gather(*(_count_tokens(session, each) for each in suspects))
            tokens = {each.name: count for each, count in zip(suspects, counts, strict=True)}
            if drains := core.observe_hangs(tokens, time.monotonic()):
                act(drains)
            asleep = core.leadership.desired.sleep.any_asleep
            await asyncio.sleep(_WHILE_ASLEEP if asleep else _INTERVAL)


async def read_gateways(
    session: aiohttp.ClientSession, names: Sequence[Address]
) -> dict[Address, GatewayReport | None]:
    """None stands for a name with no address, or for an address with no usable answer."""

    async def read(name: Address) -> dict[Address, GatewayReport | None]:
        if not (addresses := await _resolve(name)):
            return {name: None}
        pages = await asyncio.gather(*(read_page(session, each, _PATH) for each in addresses))
        return dict(zip(addresses, map(read_report, pages), strict=True))

    return {k: v for each in await asyncio.gather(*map(read, names)) for k, v in each.items()}


async def _resolve(name: Address) -> set[Address]:
    with suppress(OSError):
        async with asyncio.timeout(TIMEOUT):
            lookup = asyncio.get_running_loop().getaddrinfo
            found = await lookup(name.host or "127.0.0.1", name.port, type=socket.SOCK_STREAM)
        # A pod with two families would count twice, and may answer on only one.
        family = min(each[0] for each in found)
        return {Address(str(each[4][0]), name.port) for each in found if each[0] == family}
    return set()


def read_report(page: bytes | None) -> GatewayReport | None:
    if page is None or (samples := _samples(page, _GAUGES)) is None:
        return None
    fields = (
        {labels.get(label, ""): value for name, labels, value in samples if name == gauge}
        for gauge, label in _GAUGES.items()
    )
    return GatewayReport(*fields)


async def _count_tokens(session: aiohttp.ClientSession, engine: Borrower) -> float | None:
    page = await read_page(session, engine.address, "/metrics")
    samples = _samples(page, _TOKENS) if page else None
    return sum(count for *_, count in samples) if samples else None


def _samples(page: bytes, names: Collection[str]) -> list[tuple[str, dict[str, str], float]] | None:
    """None unless all of them are sound. Other lines are not parsed."""
    starts = tuple(f"{name}{after}".encode() for name in names for after in "{ ")
    lines = [line for line in page.split(b"\n") if line.startswith(starts)]
    if len(lines) > _MAX_SAMPLES or any(len(line) > 4096 for line in lines):
        return None
    try:
        families = text_string_to_metric_families(b"\n".join(lines).decode())
        found = [(s.name, s.labels, float(s.value)) for each in families for s in each.samples]
    except (ValueError, IndexError, OverflowError):
        return None
    return found if all(value >= 0 for *_, value in found) else None
