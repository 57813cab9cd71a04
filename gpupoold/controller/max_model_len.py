"""Asks each engine once how long its context is, since that can depend on its card."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Annotated

import msgspec

from gpupoold.controller.informers import Act
from gpupoold.controller.pages import AT_ONCE, page_session, read_page
from gpupoold.policy.core import Core

_INTERVAL = 2.0
_RETRY = 60.0  # for an engine that gave no answer


class _Card(msgspec.Struct):
    max_model_len: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None  # not an adapter's


class _List(msgspec.Struct):
    data: Annotated[list[_Card], msgspec.Meta(max_length=1024)]


async def measure_max_model_len(core: Core, act: Act) -> None:
    lengths: dict[str, int | None] = {}  # by UID, as is the next
    ask_at: dict[str, float] = {}
    async with page_session() as session:
        while True:
            ready = {b.uid: b for b in core.ledger.live.values() if b.ready and b.address}
            ask_at, now = {uid: ask_at.get(uid, 0) for uid in ready}, time.monotonic()
            lengths = {uid: each for uid, each in lengths.items() if uid in ready}
            due = sorted((uid for uid in ready if ask_at[uid] <= now), key=ask_at.__getitem__)
            asked = [read_page(session, ready[uid].address, "/v1/models") for uid in due[:AT_ONCE]]
            for uid, page in zip(due, await asyncio.gather(*asked), strict=False):
                ask_at[uid] = now + _RETRY if page is None else math.inf
                lengths[uid] = read_max_model_len(page or b"")
            least: dict[str, int] = {}
            for uid, length in lengths.items():
                if length:
                    least[ready[uid].workload] = min(length, least.get(ready[uid].workload, length))
            if core.observe_max_model_len(least):
                act([])
            await asyncio.sleep(_INTERVAL)


def read_max_model_len(page: bytes) -> int | None:
    with suppress(ValueError, RecursionError):
        cards = msgspec.json.decode(page, type=_List).data
        return min(filter(None, (each.max_model_len for each in cards)), default=None)
    return None
