"""Tells people what happened to a borrower: a log line at once, and an Event on its pool."""

import structlog

from gpupoold.api import Json
from gpupoold.api.names import DrainReason
from gpupoold.controller.writer import Writer
from gpupoold.kube.client import ApiError
from gpupoold.kube.queue import WorkQueue
from gpupoold.objects.events import pool_event
from gpupoold.policy.actions import Event, NodesLost

log = structlog.get_logger(__name__)

_BACKLOG = 5000  # Events past this are only logged
# What the log calls each Event but a drain. All but the first are warnings.
_LOGGED_AS = {
    "Lent": "lend",
    "FailedCreate": "lend refused",
    "ForceDeleted": "force-delete",
    "DrainStuck": "drain stuck",
}


class Recorder:
    def __init__(self, writer: Writer, namespace: str) -> None:
        self.queue = WorkQueue("events")
        self._writer = writer
        self._namespace = namespace
        self._unsent: dict[str, Json] = {}

    def record(self, happened: Event) -> None:
        borrower, cause = happened
        reason = cause.why.drain or cause.why.reason
        verb = _LOGGED_AS.get(reason, "drain")
        warning = verb not in ("lend", "drain") or reason is DrainReason.UNHEALTHY
        (log.warning if warning else log.info)(
            f"would {verb}" if self._writer.dry_run else verb,
            reason=reason,
            borrower=borrower.name,
            pool=borrower.pool,
            workload=borrower.workload,
            node=borrower.node,
            gpus=borrower.gpus,
            detail=str(cause),
        )
        message = f"{borrower.name} on {borrower.node}: {cause}"
        self._add(borrower.pool, borrower.pool_uid, reason, message, warning=warning)

    def record_loss(self, lost: NodesLost) -> None:
        """The status writer logs it."""
        self._add(lost.pool.name, lost.pool.uid, "Overlap", lost.message, warning=lost.warning)

    def _add(self, pool: str, uid: str, reason: str, message: str, *, warning: bool) -> None:
        if len(self._unsent) < _BACKLOG:
            event = pool_event(self._namespace, pool, uid, reason, message, warning=warning)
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
