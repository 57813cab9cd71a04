"""Runs a long-lived command until it is told to stop."""

import asyncio
import resource
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop

from gpupoold.telemetry.traces import exporting_traces


def run_until_stopped(work: Coroutine[Any, Any, None]) -> None:
    """SIGTERM and SIGINT cancel `work`, which cleans up as it unwinds. A second cuts that short."""

    async def main() -> None:
        asyncio.get_running_loop().set_exception_handler(_report)
        task = asyncio.create_task(work)
        for stop in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    _raise_descriptor_limit()
    with exporting_traces():
        uvloop.run(main())


def _raise_descriptor_limit() -> None:
    # Many shells allow only 1,024, and each server's connections are limited to a share of them.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 16 if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # uvloop reports a TLS handshake that was given up on, which whoever gave up has dealt with.
    if not context["message"].startswith("Fatal error on SSL"):
        loop.default_exception_handler(context)
