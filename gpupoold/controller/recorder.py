"""Tells people what happened to a borrower: a log line at once, and an Event on its pool."""

import structlog

from gpupoold.api.records import Borrower
from gpupoold.controller.writer import Writer
from gpupoold.kube.client import ApiError, Json
from gpupoold.kube.queue import WorkQueue
from gpupoold.objects.events import pool_event

log = structlog.get_logger(__name__)

_BACKLOG = 5000  # Events past this are only logged


class Recorder:
    def __init__(self, writer: Writer, namespace: str, *, dry_run: bool) -> None:
        self.queue = WorkQueue("events")
        self._writer = writer
        self._namespace = namespace
        self._dry_run = dry_run
        self._unsent: dict[str, Json] = {}

    def record(
        self, borrower: Borrower, verb: str, reason: str, detail: str, *, warning: bool = False
    ) -> None:
        (log.warning if warning else log.info)(
            f"would {verb}" if self._dry_run else verb,
            reason=reason,
            borrower=borrower.name,
            pool=borrower.pool,
            workload=borrower.workload,
            node=borrower.node,
            gpus=borrower.gpus,
            detail=detail,
        )
        if len(self._unsent) < _BACKLOG:
            message = f"{borrower.name} on {borrower.node}: {detail}"
            event = pool_event(
                self._namespace, borrower.pool, borrower.pool_uid, reason, message, warning=warning
            )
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
