"""A simulated container, and how long a kubelet takes to end one.

The delays were measured on a real kubelet; docs/sandbox.md has the table.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import StrEnum

from gpupoold.sandbox.engine import SimulatedEngine

KILLED = 137
_SIGNAL = 0.1  # from the decision to signal a process until it has reacted
_LEAST_GRACE = 2  # between SIGTERM and SIGKILL, whatever is left of the grace period
# From the death of the process until the kubelet reports it.
_TEARDOWN = 1.4
_TEARDOWN_AFTER_KILL = 1.9


class Behaviour(StrEnum):
    NORMAL = "normal"
    IGNORES_SIGTERM = "ignores-sigterm"
    PRESTOP_OVERRUNS = "prestop-overruns"
    NEVER_EXITS = "never-exits"  # not even SIGKILL ends it, as with a hung driver
    CRASHES = "crashes"
    NEVER_READY = "never-ready"
    UNATTENDED = "unattended"  # as if its node had no kubelet


class Container:
    """One run of a pod's process. `speed` divides the kubelet's delays, but no grace period."""

    def __init__(self, speed: float, engine: SimulatedEngine | None = None) -> None:
        self.engine = engine
        self.exit_code: int | None = None
        self.message = ""
        self._speed = speed
        self._dead = asyncio.Event()

    def exit(self, code: int, message: str = "") -> None:
        if self.exit_code is None:
            self.exit_code, self.message = code, message
            self._dead.set()

    async def run(self) -> None:
        """Returns when the process is dead. Cancelling kills it."""
        if not self.engine:
            await self._dead.wait()
            return
        engine_exit = asyncio.ensure_future(self.engine.exited())
        engine_exit.add_done_callback(lambda _: self.exit(0))
        try:
            await self._dead.wait()
        finally:
            engine_exit.cancel()
            await self.engine.kill()

    async def stop(
        self, grace: float, behaviour: Behaviour, pre_stop: Callable[[], Awaitable[None]]
    ) -> None:
        """Runs the hook, then sends SIGTERM and SIGKILL. Returns when the process is dead."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + grace
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await (asyncio.Future() if behaviour is Behaviour.PRESTOP_OVERRUNS else pre_stop())
        left = max(deadline - clock(), _LEAST_GRACE)
        await asyncio.sleep(_SIGNAL / self._speed)
        if behaviour is Behaviour.NEVER_EXITS:
            await self._dead.wait()
        elif behaviour not in (Behaviour.IGNORES_SIGTERM, Behaviour.PRESTOP_OVERRUNS):
            if self.engine:
                self.engine.sigterm()
            else:
                self.exit(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(left):
                await self._dead.wait()
        self.exit(KILLED)

    async def tear_down(self) -> None:
        delay = _TEARDOWN_AFTER_KILL if self.exit_code == KILLED else _TEARDOWN
        await asyncio.sleep(delay / self._speed)
