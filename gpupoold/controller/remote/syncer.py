"""Keeps the desired state of a remote control plane, and knows when that plane is lost."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress

import attrs
import structlog

from gpupoold.api.names import Connection, DrainReason
from gpupoold.api.records import Borrower
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.sync import Malformed, Report, decode_reply
from gpupoold.controller.remote.client import ControlPlane, SyncFailed
from gpupoold.controller.remote.watchdog import Watchdog
from gpupoold.policy.lending.allowlist import Allowlist, Assignment, RemoteSettings
from gpupoold.policy.report.sync_message import Capacity, compose
from gpupoold.telemetry.metrics import Metrics
from gpupoold.telemetry.traces import tracer

log = structlog.get_logger(__name__)

_JITTER = 0.1  # of the interval, either way, so that a fleet does not keep step
_SETTLE = 0.25  # seconds: the drains of one reclaim go in one report
_REST = 20  # times as long as the last report took to build, so that a large cluster sends fewer
_MAX_UNREPORTED = 5000
_UNTRIED = "no sync yet"


@attrs.frozen
class RemoteOptions:
    plane: ControlPlane
    cluster: str
    allow_models: tuple[str, ...]
    interval: float = 30
    disconnect_timeout: float = 600

    @property
    def request_timeout(self) -> float:
        return min(10, max(self.interval, 3))


class Remote:
    """Nothing waits for this class: the operator reads its attributes after each `on_change`."""

    def __init__(
        self,
        options: RemoteOptions,
        settings: RemoteSettings,
        report: Callable[[], Capacity],
        metrics: Metrics,
        on_change: Callable[[], None],
    ) -> None:
        self.cause = _UNTRIED  # why the last one failed
        self.last_sync: float | None = None  # Unix time
        self.waiting_since: float | None = None  # stands in for last_sync until there is one
        self._options = options
        self._allowlist = Allowlist(options.allow_models, settings)
        self._inventory = report
        self._on_change = on_change
        self._watchdog: Watchdog | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._assignment: Assignment | None = None
        self._reply = b""
        # An idle borrower is gone in a second, so its drain is kept until a sync has carried it.
        self._unreported = deque[tuple[Borrower, DrainReason]](maxlen=_MAX_UNREPORTED)
        self._news = asyncio.Event()
        self._answered = -math.inf
        self._cost = 0.0
        self._syncs = metrics.meter.create_counter("gpupoold_syncs", description="Syncs tried")
        for outcome in ("success", "failure"):
            self._syncs.add(0, {"outcome": outcome})
        metrics.gauge("gpupoold_connection", "1 for the leader's connection state", self._states)
        metrics.gauge(
            "gpupoold_refused_workloads",
            "Workloads of the control plane that are refused",
            lambda: [(len(self.refused), {})],
        )

    @property
    def tried(self) -> bool:
        return self.cause != _UNTRIED

    @property
    def specs(self) -> Mapping[str, WorkloadSpec] | None:
        return self._assignment.specs if self._assignment else None

    @property
    def refused(self) -> Mapping[str, str]:
        return self._assignment.refused if self._assignment else {}

    @property
    def connection(self) -> Connection:
        return self._watchdog.state if self._watchdog else Connection.DEGRADED

    def surplus(self, running: Iterable[Borrower], broken: Container[str] = ()) -> list[Borrower]:
        """Those of a refused, broken or still unknown workload that must drain all the same."""
        return self._allowlist.surplus(self._assignment, running, broken)

    def drained(self, borrower: Borrower, reason: DrainReason) -> None:
        self._unreported.append((borrower, reason))
        self._news.set()

    async def run(
        self, last_sync: float | None, waiting_since: float | None = None, draining: bool = False
    ) -> None:
        """Syncs while leading, from what the pools' status holds. The caches must be filled."""
        self.cause = _UNTRIED
        self._resume(last_sync, waiting_since, draining)
        try:
            while True:
                await self._sync()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._pause()):
                        await self._news.wait()
                    await asyncio.sleep(max(_SETTLE, _REST * self._cost))
        finally:
            self._disarm()
            self._watchdog, self._assignment, self._reply = None, None, b""

    def _resume(self, last_sync: float | None, waiting_since: float | None, draining: bool) -> None:
        wall = time.time()
        # A stored time in the future is stored again as now, or each restart would reset the count.
        since = min(wall, last_sync or waiting_since or wall)
        self.last_sync, self.waiting_since = (since, None) if last_sync else (None, since)
        self._watchdog = Watchdog.resume(
            self._options.disconnect_timeout, _now(), silent_for=wall - since, fired=draining
        )
        self._on_change()

    async def _sync(self) -> None:
        assert self._watchdog
        self._news.clear()
        drains = list(self._unreported)
        options, began = self._options, time.thread_time()
        report = compose(
            options.cluster, options.interval, self._inventory(), self._assignment, drains
        )
        self._cost = time.thread_time() - began
        try:
            with tracer.start_as_current_span("sync"):
                await self._fetch(report)
        except SyncFailed as error:
            if str(error) != self.cause:
                log.warning("sync failed", cause=str(error))
            self.cause = str(error)
            self._become(self._watchdog.failed(_now()))
        else:
            for drain in drains:
                if self._unreported and self._unreported[0] is drain:
                    self._unreported.popleft()
            self.cause, self.last_sync, self.waiting_since = "", time.time(), None
            self._become(self._watchdog.succeeded(_now()))
        self._syncs.add(1, {"outcome": "failure" if self.cause else "success"})

    async def _fetch(self, report: Report) -> None:
        reply = await self._options.plane.exchange(report, self._options.request_timeout)
        if self._assignment and reply == self._reply:
            return
        try:
            # In a thread: a reply of hundreds of workloads must not hold up a reclaim.
            judged = await asyncio.to_thread(lambda: self._allowlist.judge(decode_reply(reply)))
        except Malformed as error:
            raise SyncFailed(f"the reply is malformed: {error}") from None
        for name, why in judged.refused.items() - self.refused.items():
            log.warning("workload refused", workload=name, cause=why)
        # The plane assigns by what we say of each workload, so it should hear soon. Once an
        # interval at most, or a plane could keep us syncing without a pause.
        if judged != self._assignment and _now() - self._answered >= self._options.interval:
            self._answered = _now()
            self._news.set()
        self._assignment, self._reply = judged, reply

    def _become(self, watchdog: Watchdog) -> None:
        if watchdog.state is not self.connection:
            log.info("connection changed", connection=watchdog.state, cause=self.cause)
        self._watchdog = watchdog
        self._disarm()
        if watchdog.state is Connection.DEGRADED:
            self._alarm = asyncio.get_running_loop().call_at(
                watchdog.deadline, self._become, watchdog.fired()
            )
        self._on_change()

    def _disarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def _pause(self) -> float:
        return self._options.interval * random.uniform(1 - _JITTER, 1 + _JITTER)

    def _states(self) -> list[tuple[float, dict[str, str]]]:
        current = self._watchdog.state if self._watchdog else None
        return [(int(state is current), {"state": state.value}) for state in Connection]


def _now() -> float:
    return asyncio.get_running_loop().time()
