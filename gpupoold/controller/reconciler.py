"""Has the core plan the lending whenever something has changed, at a pace that spares reclaims."""

import asyncio
import itertools
import math
import secrets
import time

from gpupoold.controller.informers import Act
from gpupoold.controller.preemption import PreemptionEngine
from gpupoold.kube.queue import WorkQueue
from gpupoold.policy.core import Core
from gpupoold.telemetry.traces import tracer

_NODES_AT_ONCE = 50  # about a millisecond of counting
# A plan blocks the event loop, so a pause twenty times as long follows each. A reclaim that is
# under way may delay the next plan by as much again.
_PAUSE_FACTOR = 20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


def _pause_after(began: float) -> float:
    return min((time.monotonic() - began) * _PAUSE_FACTOR, _LONGEST_PAUSE)


class Reconciler:
    def __init__(self, core: Core, preemption: PreemptionEngine, on_plan: Act) -> None:
        self.queue = WorkQueue("lending", longest_retry=1)
        self._core = core
        self._preemption = preemption
        self._on_plan = on_plan
        self._suffixes = (secrets.token_hex(4) for _ in itertools.count())
        self._longest_delay = 0.0
        self._put_off_until = math.inf

    def wake(self) -> None:
        self.queue.add("cluster")

    async def run(self) -> None:
        await self.queue.run(self._reconcile)

    async def _reconcile(self, key: str) -> float:
        core = self._core
        while not core.catch_up(time.monotonic(), _NODES_AT_ONCE):  # noqa: ASYNC110 (it only yields)
            await asyncio.sleep(0)
        began = time.monotonic()
        if core.is_plan_due(began):
            self._put_off_until = min(self._put_off_until, began + self._longest_delay)
            if began < self._put_off_until and self._preemption.is_reclaiming():
                self.queue.add(key)
                return _SHORTEST_PAUSE / 4
            with tracer.start_as_current_span("plan"):
                step = core.lend(began, time.time(), self._suffixes)
                self._on_plan(step.actions)
                if step.error:
                    raise step.error  # the queue logs it, and tries again
            self._put_off_until, self._longest_delay = math.inf, _pause_after(began)
            self._preemption.wake()
        self.queue.add_after(key, core.next_plan - time.monotonic())
        return max(_SHORTEST_PAUSE, _pause_after(began))
