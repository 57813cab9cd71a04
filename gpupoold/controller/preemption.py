"""The only part that deletes. It has its own queues, so a reclaim waits for nothing else."""

import asyncio
import math
import time
from collections import defaultdict

import attrs

from gpupoold.controller.informers import Act
from gpupoold.controller.timer_wheel import TimerWheel
from gpupoold.controller.writer import Writer
from gpupoold.kube.queue import WorkQueue
from gpupoold.policy.actions import Delete, SetTimer
from gpupoold.policy.core import Core
from gpupoold.policy.drains import DrainRequest
from gpupoold.telemetry.traces import tracer

# A tenant may be waiting, so a silent connection is given up on early. But an admission webhook
# may take 30 s, so a delete that has used up its time gets twice as much.
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 4, 32


@attrs.define
class _Sender:
    """Keeps the requests for one borrower in order."""

    lock: asyncio.Lock = attrs.Factory(asyncio.Lock)
    timeout: int = _SHORTEST_TIMEOUT


class PreemptionEngine:
    def __init__(self, core: Core, writer: Writer, act: Act, on_reclaim: Act) -> None:
        self._core = core
        self._writer = writer
        self._act = act
        self._on_reclaim = on_reclaim
        self.decisions = WorkQueue("reclaim", longest_retry=1)
        # A window that closes on thousands of borrowers must not stand in a tenant's way.
        self._urgent = WorkQueue("urgent-drains", longest_retry=1)
        self._routine = WorkQueue("drains", longest_retry=2)
        self.queues = (self.decisions, self._urgent, self._routine)
        self._wheel = TimerWheel()
        self._senders = defaultdict[str, _Sender](_Sender)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.decisions.run(self._reclaim))
            tasks.create_task(self._urgent.run(self._send_in_order, workers=16))
            tasks.create_task(self._routine.run(self._send_in_order, workers=8))
            tasks.create_task(self._wheel.run(self._timer_fired))

    def wake(self) -> None:
        self.decisions.add("tenants")

    def add(self, action: Delete | SetTimer) -> None:
        if isinstance(action, Delete):
            (self._urgent if action.urgent else self._routine).add(action.drain.borrower.name)
        elif action.at < math.inf:
            self._wheel.set(*action)
        else:  # the drain has ended
            self._wheel.cancel(action.borrower)
            self._senders.pop(action.borrower, None)

    def is_reclaiming(self) -> bool:
        return self._urgent.working or self._core.leadership.reclaimer.is_deciding()

    async def _reclaim(self, key: str) -> None:
        actions, wake, _ = self._core.reclaim(time.monotonic())
        self._on_reclaim(actions)
        self.decisions.add_after(key, wake - time.monotonic())

    def _timer_fired(self, name: str) -> None:
        self._act(self._core.timer_fired(name, time.monotonic()))

    async def _send_in_order(self, name: str) -> None:
        for each in self._core.delete_order(name):
            if each in self._core.ledger.drains:
                async with (sender := self._senders[each]).lock:
                    await self._send(each, sender)

    async def _send(self, name: str, sender: _Sender) -> None:
        while due := self._core.next_request(name):
            request, drain = due
            if request is DrainRequest.CHECK:
                exists = await self._writer.exists(name)
                self._act(self._core.checked(name, time.monotonic(), exists=exists))
                continue
            began, force = time.monotonic(), request is DrainRequest.FORCE_DELETE
            attributes = {"borrower": name, "reason": drain.reason or ""}
            try:
                with tracer.start_as_current_span("drain", attributes=attributes):
                    await self._writer.delete(drain, force=force, timeout=sender.timeout)
            finally:
                twice = round(2 * (time.monotonic() - began))
                sender.timeout = min(max(_SHORTEST_TIMEOUT, twice), _LONGEST_TIMEOUT)
            self._act(self._core.deleted(name, time.monotonic()))
