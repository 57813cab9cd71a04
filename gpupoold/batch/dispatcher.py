"""Sends the lines that the scheduler picks, and records each answer or puts the line back."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

import attrs
import structlog

from gpupoold.batch.batches import Batches
from gpupoold.batch.directory import StorageError, in_another_thread
from gpupoold.batch.gateway_client import GatewayClient, Reply, Retry
from gpupoold.batch.input_file import Line, read_body
from gpupoold.batch.metrics import BatchMetrics
from gpupoold.batch.records import Batch
from gpupoold.batch.results import Result, answered, unanswered
from gpupoold.batch.scheduler import GROWS_EVERY, Queue, Scheduler

log = structlog.get_logger(__name__)

MODEL_MAY_RETURN = 60.0  # seconds, as when its workload is deleted and made again
# How long nothing is sent once nothing is under way. The first two hold for all teams. None is
# long, since the gateway asks for replicas only while it keeps hearing of the backlog.
_OF_MODEL = {Retry.NO_CAPACITY: 1.0, Retry.UNAVAILABLE: 1.0}
_OF_TEAM = {
    Retry.RATE_LIMITED: 1.0,
    Retry.ENGINE_FAILED: 0.5,
    Retry.UNAUTHORIZED: 5.0,
    Retry.MODEL_NOT_FOUND: 5.0,
    Retry.STORAGE: 5.0,
}
_LONGEST_PAUSE = 20
_BETWEEN_WARNINGS = 60.0


@attrs.define(eq=False)
class _Group:
    """Results that are committed together."""

    results: list[Result] = attrs.field(factory=list)
    error: Exception | None = None


@attrs.define(eq=False)
class _Run:
    """What one batch has under way."""

    on_done: Callable[[], None]
    queues: list[Queue]
    tasks: set[asyncio.Task[None]] = attrs.field(factory=set)
    unanswered: set[asyncio.Task[None]] = attrs.field(factory=set)  # of those
    group: _Group = attrs.field(factory=_Group)  # the next
    committing: asyncio.Lock = attrs.field(factory=asyncio.Lock)


class Dispatcher:
    def __init__(
        self, scheduler: Scheduler, batches: Batches, gateway: GatewayClient, metrics: BatchMetrics
    ) -> None:
        self._scheduler = scheduler
        self._batches = batches
        self._gateway = gateway
        self._metrics = metrics
        self._runs: dict[str, _Run] = {}
        self._wake = asyncio.Event()
        self._warned: dict[Retry, float] = {}

    @asynccontextmanager
    async def running(self, batch: Batch, on_done: Callable[[], None]) -> AsyncIterator[None]:
        """At its end it hangs up on the lines that have no answer, and records those that do."""
        counts = await self._batches.counts(batch.id)
        queues = [self._scheduler.add(batch, model, left) for model, left in counts.items()]
        run = self._runs[batch.id] = _Run(on_done, queues)
        self._wake.set()
        try:
            yield
        finally:
            del self._runs[batch.id]
            for queue in queues:
                queue.is_open = False
            for task in run.unanswered:
                task.cancel()
            try:
                await asyncio.gather(*run.tasks, return_exceptions=True)
            finally:
                for queue in queues:
                    self._scheduler.remove(queue)

    async def run(self) -> None:
        scheduler = self._scheduler
        while True:
            self._wake.clear()
            while queue := scheduler.next(now := time.monotonic()):
                if line := queue.pop(now):
                    self._start(self._runs[queue.batch.id], queue, line)
                else:
                    await self._read_page(queue)
            with suppress(TimeoutError):
                async with asyncio.timeout(GROWS_EVERY if scheduler.shares else None):
                    await self._wake.wait()

    async def _read_page(self, queue: Queue) -> None:
        try:
            lines = await self._batches.next_lines(
                queue.batch.id, queue.share.model, queue.last_read
            )
        except StorageError as error:
            self._slow_down(queue, Reply(Retry.STORAGE, str(error)))
        else:
            if queue.is_open:
                queue.add(lines)

    def _start(self, run: _Run, queue: Queue, line: Line) -> None:
        place = ExitStack()  # among those under way
        self._scheduler.begin(queue.share, line)
        place.callback(self._scheduler.end, queue.share, line)
        task = asyncio.create_task(self._carry(run, queue, line, place.close))
        run.tasks.add(task)
        run.unanswered.add(task)
        place.callback(run.unanswered.discard, task)
        place.callback(self._wake.set)
        task.add_done_callback(lambda _: place.close())
        task.add_done_callback(run.tasks.discard)

    async def _carry(self, run: _Run, queue: Queue, line: Line, leave: Callable[[], None]) -> None:
        """It leaves its place as soon as it has an answer, so that no engine waits for the disk."""
        batch = queue.batch
        try:
            path = self._batches.directory.files / batch.input_file_id
            body = await in_another_thread(partial(read_body, path, line))
            async with self._gateway.send(
                batch, body, self._scheduler.backlog(line.model)
            ) as reply:
                leave()
                del body
                if result := self._result_of(queue, line, reply):
                    await self._record(run, queue, result)
        except Exception as error:
            leave()
            if not isinstance(error, StorageError):
                log.exception("a line failed", batch=batch.id, line=line.number)
            self._slow_down(queue, Reply(Retry.STORAGE, str(error)))
            queue.put_back(line, first=False)

    def _result_of(self, queue: Queue, line: Line, reply: Reply) -> Result | None:
        """None if the line is to be sent again."""
        now, retry = time.monotonic(), reply.retry
        if retry is Retry.MODEL_NOT_FOUND:
            queue.unknown_since = queue.unknown_since or now
            retry = None if now - queue.unknown_since >= MODEL_MAY_RETURN else retry
        elif reply.status == 200:
            queue.unknown_since = None
        if retry is Retry.ENGINE_FAILED:
            if queue.try_again(line, now):
                self._slow_down(queue, reply)
                return None
        elif retry:
            self._slow_down(queue, reply)
            queue.put_back(line, first=retry is Retry.NO_CAPACITY)
            return None
        if reply.status:
            return answered(line, reply.status, reply.request_id, reply.body)
        return unanswered(line, "request_failed", f"The request failed: {reply.cause}.")

    def _slow_down(self, queue: Queue, reply: Reply) -> None:
        share, retry, now = queue.share, reply.retry, time.monotonic()
        assert retry
        self._metrics.retries.add(1, {"reason": retry.value})
        if retry in _OF_MODEL:
            share.of_model.refused(now, _OF_MODEL[retry])
        elif retry is Retry.STORAGE:
            share.stores_at = now + _OF_TEAM[retry]
        else:
            share.own.refused(now, max(_OF_TEAM[retry], min(reply.retry_after, _LONGEST_PAUSE)))
        is_expected = retry in (Retry.NO_CAPACITY, Retry.RATE_LIMITED)
        if not is_expected and now - self._warned.get(retry, -math.inf) >= _BETWEEN_WARNINGS:
            self._warned[retry] = now
            fields = {"batch": queue.batch.id, "reason": retry.value, "cause": reply.cause}
            log.warning("lines will be sent again", **fields)

    async def _record(self, run: _Run, queue: Queue, result: Result) -> None:
        """Those that come during one commit share the next."""
        (group := run.group).results.append(result)
        async with run.committing:
            if group is run.group:
                run.group = _Group()
                try:
                    await self._batches.record(queue.batch.id, group.results)
                except Exception as error:
                    group.error = error
        if group.error:
            raise StorageError(str(group.error))
        queue.recorded(result.line, time.monotonic())
        self._metrics.count_lines(queue.batch, "completed" if result.succeeded else "failed", 1)
        if not any(each.left for each in run.queues):
            run.on_done()
