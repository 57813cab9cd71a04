"""Reloads files when they change. It polls, which also works on mounted ConfigMaps and Secrets."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog

from gpupoold.settings.errors import UserError

log = structlog.get_logger(__name__)

T = TypeVar("T")


async def watch_files(
    read: Callable[[], T],
    loaded: T,
    reload: Callable[[T], Awaitable[None]],
    failure: str,
    interval: float = 1,
) -> None:
    """Calls `reload` whenever `read` returns something other than what was last `loaded`.

    A change must be read twice in a row, since a file may be half written. A UserError from
    either function is logged once, as `failure`, and the watch goes on.
    """
    previous, logged = loaded, ""
    while True:
        await asyncio.sleep(interval)
        try:
            current = await asyncio.to_thread(read)
            settled, previous = current == previous, current
            if settled and current != loaded:
                loaded, logged = current, ""
                await reload(current)
        except UserError as error:
            if str(error) != logged:
                log.error(failure, cause=(logged := str(error)))
