"""Tells people what happened: to a borrower in the log and on its pool, to a workload on itself."""

import time
from collections.abc import Iterable, Mapping

import msgspec
import structlog

from gpupoold.api import Json
from gpupoold.api.names import DrainReason
from gpupoold.api.records.waits import Wait
from gpupoold.api.resources.crds import POOL, WORKLOAD
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.controller.writer import Writer
from gpupoold.kube.client import ApiError
from gpupoold.kube.queue import WorkQueue
from gpupoold.objects.events import event_on
from gpupoold.policy.actions import Event, NodesLost
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.workload_events import news

log = structlog.get_logger(__name__)

_BACKLOG = 5000  # Events past this are only logged
_BURST, _INTERVAL = 20, 60.0  # of Events that could go on for ever: so many, then one so often
# What the log calls each Event but a drain. All but the routine ones are warnings.
_LOGGED_AS = {
    "Lent": "lend",
    "Prefetching": "prefetch",
    "Prefetched": "prefetched",
    "PrefetchStopped": "prefetch stopped",
    "FailedCreate": "lend refused",
    "ForceDeleted": "force-delete",
    "DrainStuck": "drain stuck",
    "PrefetchFailed": "prefetch failed",
}
_ROUTINE = "drain", "lend", "prefetch", "prefetched", "prefetch stopped"


class RateLimit:
    """A token bucket for each key."""

    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}
        self._swept = 0.0

    def allows(self, key: str, now: float) -> bool:
        if now > self._swept + _INTERVAL:
            self._swept, self._full_at = now, {k: t for k, t in self._full_at.items() if t > now}
        full_at = max(now, self._full_at.get(key, now)) + _INTERVAL
        if allowed := full_at <= now + _BURST * _INTERVAL:
            self._full_at[key] = full_at
        return allowed


class Recorder:
    def __init__(self, writer: Writer, namespace: str) -> None:
        self.queue = WorkQueue("events")
        self._writer = writer
        self._namespace = namespace
        self._unsent: dict[str, Json] = {}
        self._limit = RateLimit()

    def record(self, happened: Event) -> None:
        borrower, cause = happened
        if cause.why is Why.CREATE_REFUSED and not self._allows(borrower.pool_uid):
            return
        reason = cause.why.drain or cause.why.reason
        verb = _LOGGED_AS.get(reason, "drain")
        warning = verb not in _ROUTINE or reason is DrainReason.UNHEALTHY
        (log.warning if warning else log.info)(
            f"would {verb}" if self._writer.dry_run else verb,
            reason=reason,
            borrower=borrower.name,
            pool=borrower.pool,
            workload=borrower.workload or borrower.prefetches,
            node=borrower.node,
            gpus=borrower.gpus,
            detail=str(cause),
        )
        message = f"{borrower.name} on {borrower.node}: {cause}"
        pool = self._namespace, borrower.pool, borrower.pool_uid
        self._add(event_on(POOL, *pool, reason, message, warning=warning))

    def record_wait(self, wait: Wait, pools: Mapping[str, str]) -> None:
        """`pools` are the borrowers', with their UIDs."""
        log.info(
            "tenant waited",
            tenant=wait.tenant,
            controller=wait.controller,
            jobs=wait.jobs,
            bound=wait.bound,
            waited_seconds=wait.waited_seconds,
            ours_seconds=wait.ours_seconds,
            drain_count=wait.drain_count,
            drains=[msgspec.structs.asdict(each) for each in wait.drains],
        )
        drains = ", ".join(f"{each.borrower} on {each.node}" for each in wait.drains)
        for pool in pools.items():
            subject = self._namespace, *pool
            self._add(event_on(POOL, *subject, "TenantWaited", f"{wait}: {drains}", warning=False))

    def record_loss(self, lost: NodesLost) -> None:
        """The status writer logs it."""
        pool = self._namespace, lost.pool.name, lost.pool.uid
        self._add(event_on(POOL, *pool, "Overlap", lost.message, warning=lost.warning))

    def conditions_changed(
        self, workload: InferenceWorkload, before: Iterable[Json], after: Iterable[Json]
    ) -> None:
        if workload.namespace != self._namespace:  # we may record no Event there
            return
        for reason, message, warning in news(before, after):
            if self._allows(workload.uid):
                subject = workload.namespace, workload.name, workload.uid
                self._add(event_on(WORKLOAD, *subject, reason, message, warning=warning))

    def _allows(self, uid: str) -> bool:
        return self._limit.allows(uid, time.monotonic())

    def _add(self, event: Json) -> None:
        if len(self._unsent) < _BACKLOG:
            self._unsent[event["metadata"]["name"]] = event
            self.queue.add(event["metadata"]["name"])

    async def run(self) -> None:
        await self.queue.run(self._send)

    async def _send(self, name: str) -> None:
        try:
            await self._writer.event(self._unsent[name])
        except ApiError as error:
            if error.status not in (400, 403, 422):
                raise
            log.warning("cannot record an event", cause=str(error))
        del self._unsent[name]
