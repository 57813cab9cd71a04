"""A queue of keys that need work."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog

from gpupoold.kube.client import ApiError

log = structlog.get_logger(__name__)

_FIRST_RETRY = 0.05


class WorkQueue:
    """A key is queued once however often it is added, and is never worked on twice at a time.

    A key whose work fails comes back by itself after a back-off, and adding it does not hurry that.
    """

    def __init__(self, name: str, *, longest_retry: float = 30) -> None:
        self.name = name
        self.retries = 0
        self.failing_since: dict[str, float] = {}  # by key, until its work succeeds
        self._longest_retry = longest_retry
        self._ready = asyncio.Queue[str]()
        self._needed: set[str] = set()
        self._busy: set[str] = set()  # being worked on, or pausing after it
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._delays: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._needed)

    @property
    def working(self) -> bool:
        return bool(self._needed or self._busy)

    def add(self, key: str) -> None:
        if key not in self._needed:
            self._needed.add(key)
            if key not in self._busy:
                self._ready.put_nowait(key)

    def add_after(self, key: str, delay: float) -> None:
        """Replaces any earlier `add_after` of the key."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if delay <= 0:
            self.add(key)
        elif delay < math.inf:
            # The event loop's timers count whole milliseconds, and must not fire early.
            loop = asyncio.get_running_loop()
            self._timers[key] = loop.call_later(delay + 0.001, self.add_after, key, 0)

    async def run(self, work: Callable[[str], Awaitable[float | None]], workers: int = 1) -> None:
        """`work` may return a pause: seconds before that key is worked on again."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(workers):
                    tasks.create_task(self._serve(work))
        finally:
            for timer in self._timers.values():
                timer.cancel()

    async def _serve(self, work: Callable[[str], Awaitable[float | None]]) -> NoReturn:
        while True:
            key = await self._ready.get()
            self._needed.remove(key)
            self._busy.add(key)
            try:
                pause = await work(key)
                self._delays.pop(key, None)
                self.failing_since.pop(key, None)
            except Exception as error:
                pause = self._failed(key, error)
            if pause:
                asyncio.get_running_loop().call_later(pause, self._finish, key)
            else:
                self._finish(key)
                await asyncio.sleep(0)  # work that never awaits must not starve the other loops

    def _finish(self, key: str) -> None:
        self._busy.remove(key)
        if key in self._needed:
            self._ready.put_nowait(key)

    def _failed(self, key: str, error: Exception) -> float:
        self.retries += 1
        self._needed.add(key)
        last = self._delays.get(key)
        delay = self._delays[key] = min(last * 2, self._longest_retry) if last else _FIRST_RETRY
        self.failing_since.setdefault(key, time.monotonic())
        if not isinstance(error, ApiError):
            if not last:
                log.error("work failed", queue=self.name, key=key, exc_info=error)
            return delay
        if not last:
            log.warning("retrying", queue=self.name, key=key, status=error.status, cause=str(error))
        return max(error.retry_after, delay * random.uniform(0.5, 1))
