"""Decodes in a child process whatever is too much for one turn of the event loop.

A thread would not help, since decoders hold the GIL. A process pool would copy each body under the
GIL too, whereas pickle moves large bytes between a pipe and their object without it.
"""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import structlog

from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.pacer import TURN, FairQueue, Pacer

log = structlog.get_logger(__name__)

T = TypeVar("T")


class Worker:
    """Its process starts when it is first needed, and runs one call at a time."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._busy = False
        self._queue = FairQueue()
        self._process: subprocess.Popen[bytes] | None = None

    async def run(self, cost: int, function: Callable[[bytes], T], data: bytes) -> T:
        if cost <= TURN:
            await self._pacer.admit(cost)
            return function(data)
        await self._acquire(cost)
        # A caller that is cancelled cannot stop the call, so the next waits until that ends.
        outcome: list[Any] = []
        loop = asyncio.get_running_loop()
        call = loop.run_in_executor(None, lambda: outcome.append(self._call(function, data)))
        call.add_done_callback(lambda _: self._release())
        await asyncio.shield(call)
        # An error that this frame still referred to would keep `data` until the next full GC.
        if isinstance(outcome[0], Exception):
            raise outcome.pop()
        result: T = outcome.pop()
        return result

    async def close(self) -> None:
        if self._process:
            self._process.kill()
        await self._acquire(0)
        await asyncio.to_thread(self._stop)
        self._release()

    async def _acquire(self, cost: int) -> None:
        if self._busy:
            admitted = self._queue.join(cost)
            try:
                await admitted
            except asyncio.CancelledError:
                if not admitted.cancelled():
                    self._release()
                raise
        self._busy = True

    def _release(self) -> None:
        self._busy = self._queue.admit_next() is not None

    def _call(self, function: Callable[[bytes], T], data: bytes) -> object:
        try:
            if not self._process or self._process.poll() is not None:
                self._stop()
                self._process = _start()
            assert self._process.stdin and self._process.stdout
            pickle.dump((function, data), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            log.warning("a decoding process has ended", cause=type(error).__name__)
            self._stop()
            message = "The gateway cannot decode a body of this size just now."
            return RequestError(503, "overloaded", message, retry_after=1)

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:  # which closes its pipes, and waits for it
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    """It gets no signal that is meant for the gateway, and ends when its input does."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "gpupoold.gateway.worker_process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )
