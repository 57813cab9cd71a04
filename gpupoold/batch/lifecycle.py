"""Takes each batch from its validation to its end. Every step begins from what is stored."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

import structlog

from gpupoold.batch.batches import Batches
from gpupoold.batch.directory import NoRoom, StorageError
from gpupoold.batch.dispatcher import Dispatcher
from gpupoold.batch.gateway_client import GatewayClient, Reply, Retry
from gpupoold.batch.input_file import MAX_PROBLEMS, InputFile, Line
from gpupoold.batch.metrics import BatchMetrics
from gpupoold.batch.records import UNFINISHED, Batch, Problem, Status
from gpupoold.gateway.auth.authenticator import BATCH_KEY

log = structlog.get_logger(__name__)

_PAUSE = 2.0  # seconds before a step that failed is tried again
_CLOCK_CHECK = 30.0  # a deadline is on the wall clock, which may jump
_LINES_AT_ONCE, _BYTES_AT_ONCE = 1000, 4 << 20  # so that results can be recorded in between
_REFUSED = (
    "The gateway does not let the batch service send requests for you. Its administrator must "
    f"give both the same keys, with one named {BATCH_KEY} if callers sign in with tokens."
)


class _NotYet(Exception):
    pass


class Lifecycle:
    def __init__(
        self,
        batches: Batches,
        dispatcher: Dispatcher,
        gateway: GatewayClient,
        metrics: BatchMetrics,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._batches = batches
        self._dispatcher = dispatcher
        self._gateway = gateway
        self._metrics = metrics
        self._tasks = tasks
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._changed: dict[str, asyncio.Event] = {}
        # One team's many files hold up no other team's.
        self._validating = WeakValueDictionary[str, asyncio.Lock]()

    def start(self, batch: Batch) -> None:
        self._changed[batch.id] = asyncio.Event()
        self._metrics.statuses[batch.id] = batch.status
        self._followers[batch.id] = self._tasks.create_task(self._follow(batch.id))

    def stop(self) -> None:
        for task in self._followers.values():
            task.cancel()

    def wake(self, id: str) -> None:
        if changed := self._changed.get(id):
            changed.set()

    async def _follow(self, id: str) -> None:
        changed, problem = self._changed[id], ""
        while True:
            changed.clear()
            try:
                if (batch := await self._batches.get(id)).status not in UNFINISHED:
                    break
                self._metrics.statuses[id] = batch.status
                await self._step(batch, changed)
            except Exception as error:
                if isinstance(error, StorageError):
                    self._metrics.retries.add(1, {"reason": Retry.STORAGE.value})
                if problem != (problem := str(error)):
                    expected = isinstance(error, StorageError | _NotYet)
                    log.warning(
                        "a batch has to wait", batch=id, cause=problem, exc_info=not expected
                    )
                await _wait(changed, _PAUSE)
        del self._followers[id], self._changed[id], self._metrics.statuses[id]
        self._metrics.ended.add(1, {"outcome": batch.status.value})
        counts = {"completed": batch.output.lines, "failed": batch.errors.lines}
        log.info("a batch has ended", batch=id, status=batch.status.value, **counts)

    async def _step(self, batch: Batch, changed: asyncio.Event) -> None:
        may_run = batch.status is not Status.CANCELLING and time.time() < batch.expires_at
        if not batch.total:
            async with self._validating.setdefault(batch.owner, asyncio.Lock()):
                await self._validate(batch, may_run)
        elif may_run and batch.left:
            async with self._dispatcher.running(batch, changed.set):
                while not changed.is_set() and (rest := batch.expires_at - time.time()) > 0:
                    await _wait(changed, min(rest, _CLOCK_CHECK))
        else:
            ended = await self._batches.finish(batch.id)
            self._metrics.count_lines(batch, ended.status.value, batch.left)

    async def _validate(self, batch: Batch, may_run: bool) -> None:
        """One that will not run needs no gateway, but its lines still get their errors."""
        models = await self._gateway.models(batch.submitter) if may_run else None
        if not isinstance(models, Reply):
            problems = await self._add_lines(batch, models)
        elif models.retry is Retry.UNAUTHORIZED:
            problems = [Problem("gateway_unauthorized", _REFUSED)]
        else:
            raise _NotYet(f"cannot ask the gateway for its models: {models.cause}")
        if not problems:
            try:
                await self._batches.accept(batch.id)
            except NoRoom as error:
                problems = [Problem("storage_full", f"There is no room for the results: {error}.")]
        if problems:
            await self._batches.refuse(batch.id, problems)

    async def _add_lines(self, batch: Batch, models: set[str] | None) -> list[Problem]:
        directory, problems = self._batches.directory, list[Problem]()
        if not (path := directory.files / batch.input_file_id).exists():
            return [Problem("file_not_found", "The input file is gone.", "input_file_id")]
        await self._batches.forget_lines(batch.id)  # of a validation that was cut short
        items = InputFile(path, batch.endpoint, models).read()
        while len(problems) < MAX_PROBLEMS and (some := await directory.run(partial(_some, items))):
            problems += (each for each in some if isinstance(each, Problem))
            lines = [each for each in some if isinstance(each, Line)]
            problems += await self._batches.add_lines(batch.id, lines)
        return sorted(problems, key=lambda each: each.line or 0)[:MAX_PROBLEMS]


def _some(items: Iterator[Line | Problem]) -> list[Line | Problem]:
    some, size = [], 0
    for each in items:
        some.append(each)
        size += each.length if isinstance(each, Line) else _BYTES_AT_ONCE
        if len(some) >= _LINES_AT_ONCE or size >= _BYTES_AT_ONCE:
            break
    return some


async def _wait(event: asyncio.Event, timeout: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
