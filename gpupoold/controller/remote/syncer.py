"""Reports to a remote control plane at intervals, and tells the core what came of each sync."""

import asyncio
import math
import random
import time
from collections import deque
from contextlib import suppress
from datetime import datetime
from typing import Any

import attrs
import structlog

from gpupoold.api.names import Connection
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import KNOWN_FIELDS
from gpupoold.api.sync import Malformed, Report, decode_reply
from gpupoold.controller.informers import Act
from gpupoold.controller.remote.client import SyncClient, SyncFailed
from gpupoold.controller.remote.watchdog import Watchdog
from gpupoold.policy.actions import Event
from gpupoold.policy.core import Core
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.report.sync_report import sync_report
from gpupoold.policy.specs.allowlist import Allowlist, Assignment, RemoteSettings
from gpupoold.policy.state.ledger import Drain
from gpupoold.telemetry.metrics import Metrics
from gpupoold.telemetry.traces import tracer

log = structlog.get_logger(__name__)

_JITTER = 0.1  # of the interval, either way, so that a fleet does not keep step
_SETTLE = 0.25  # seconds: the drains of one reclaim go in one report
_PAUSE_FACTOR = 20  # times as long as a report took to build, so that a large cluster sends fewer
_MAX_UNREPORTED = 5000


@attrs.frozen
class RemoteOptions:
    client: SyncClient
    cluster: str
    allow_models: tuple[str, ...]
    interval: float = 30
    disconnect_timeout: float = 600

    @property
    def request_timeout(self) -> float:
        return min(10, max(self.interval, 3))


class Syncer:
    def __init__(
        self, options: RemoteOptions, settings: RemoteSettings, core: Core, metrics: Metrics
    ) -> None:
        self.state = SyncState(options.allow_models)
        self._options = options
        self._allowlist = Allowlist(options.allow_models, settings)
        self._core = core
        self._act: Act | None = None  # while it runs
        self._alarm: asyncio.TimerHandle | None = None
        self._reply = b""
        # An idle borrower is gone in a second, so its drain is kept until a sync has carried it.
        self._unreported = deque[Drain](maxlen=_MAX_UNREPORTED)
        self._news = asyncio.Event()  # the next sync should not wait for the interval
        self._hurried = -math.inf  # when a changed reply last counted as news
        self._cost = 0.0  # of building the last report
        self._syncs = metrics.counter("gpupoold_syncs", "Syncs tried", ("success", "failure"))
        metrics.gauge("gpupoold_connection", "1 for the leader's connection state", self._states)
        metrics.gauge(
            "gpupoold_refused_workloads",
            "Workloads of the control plane that are refused",
            lambda: [(len(self.state.assignment.refused) if self.state.assignment else 0, {})],
        )

    def note(self, event: Event) -> None:
        if event.cause.why.drain:
            self._unreported.append(Drain(*event))
            self._news.set()

    async def run(self, act: Act) -> None:
        """Syncs while this process leads. The informers must have listed everything."""
        self._act = act
        try:
            self._resume()
            while True:
                await self._sync()
                pause = self._options.interval * random.uniform(1 - _JITTER, 1 + _JITTER)
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._news.wait()
                    await asyncio.sleep(max(_SETTLE, _PAUSE_FACTOR * self._cost))
        finally:
            if self._alarm:
                self._alarm.cancel()
            self.state, self._act = SyncState(self._options.allow_models), None

    def _resume(self) -> None:
        """Carries on the watchdog's count from what an earlier leader stored in pools' status."""
        stored = [pool.status for pool in self._core.observed.resources.served(GPUPool).values()]

        def times(field: str) -> list[float]:
            return [at for each in stored if (at := _unix_time(each.get(field, "")))]

        wall, last_sync = time.time(), max(times("lastSyncTime"), default=None)
        # A stored time in the future is stored again as now, or each restart would reset the count.
        since = min(wall, last_sync or min(times("awaitingSyncSince"), default=wall))
        fired = any(each.get("connection") == Connection.DRAINING for each in stored)
        timeout = self._options.disconnect_timeout
        self._watchdog = Watchdog.resume(timeout, _now(), silent_for=wall - since, fired=fired)
        self._publish(**{"last_sync" if last_sync else "waiting_since": since})

    async def _sync(self) -> None:
        self._news.clear()
        options, drains, began = self._options, list(self._unreported), time.thread_time()
        pools, workloads = sync_report(self._core.view(time.monotonic(), time.time()), drains)
        report = Report(options.cluster, pools, workloads, options.interval, KNOWN_FIELDS)
        self._cost = time.thread_time() - began
        try:
            with tracer.start_as_current_span("sync"):
                assignment = await self._exchange(report)
        except SyncFailed as error:
            if str(error) != self.state.error:
                log.warning("sync failed", cause=str(error))
            self._advance(self._watchdog.failed(_now()), error=str(error))
        else:
            for drain in drains:
                if self._unreported and self._unreported[0] is drain:
                    self._unreported.popleft()
            times = {"last_sync": time.time(), "waiting_since": None}
            self._advance(self._watchdog.succeeded(_now()), "", assignment=assignment, **times)
        self._syncs.add(1, {"outcome": "failure" if self.state.error else "success"})

    async def _exchange(self, report: Report) -> Assignment:
        reply = await self._options.client.exchange(report, self._options.request_timeout)
        if (last := self.state.assignment) and reply == self._reply:
            return last
        try:
            # A thread reads it, since a reply of hundreds of workloads must not hold up a reclaim.
            judged = await asyncio.to_thread(lambda: self._allowlist.judge(decode_reply(reply)))
        except Malformed as error:
            raise SyncFailed(f"the reply is malformed: {error}") from None
        for name, why in judged.refused.items() - (last.refused.items() if last else ()):
            log.warning("workload refused", workload=name, cause=why)
        # The control plane assigns by what we say of each workload, so it should hear soon. That
        # happens once an interval at most, or it could keep us syncing without a pause.
        if judged != last and _now() - self._hurried >= self._options.interval:
            self._hurried = _now()
            self._news.set()
        self._reply = reply
        return judged

    def _advance(self, watchdog: Watchdog, error: str, **changes: Any) -> None:
        if watchdog.state is not self._watchdog.state:
            log.info("connection changed", connection=watchdog.state, cause=error)
        self._watchdog = watchdog
        if self._alarm:
            self._alarm.cancel()
        if watchdog.state is Connection.DEGRADED:
            self._alarm = asyncio.get_running_loop().call_at(
                watchdog.deadline, self._advance, watchdog.fired(), error
            )
        self._publish(tried=True, error=error, **changes)

    def _publish(self, **changes: Any) -> None:
        assert self._act
        self.state = attrs.evolve(self.state, connection=self._watchdog.state, **changes)
        self._core.observe_sync(self.state)
        self._act([])

    def _states(self) -> list[tuple[float, dict[str, str]]]:
        current = self.state.connection if self._act else None
        return [(int(state is current), {"state": state.value}) for state in Connection]


def _unix_time(text: str) -> float | None:
    """Others may write a status too, so what is no time counts as none."""
    try:
        return max(0, datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z").timestamp())
    except ValueError:
        return None


def _now() -> float:
    return asyncio.get_running_loop().time()
