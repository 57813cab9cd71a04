"""The batch service's metrics. A model is a label only once the gateway has listed it."""

import time
from collections import Counter
from collections.abc import Iterator

from gpupoold.batch.gateway_client import Retry
from gpupoold.batch.records import UNFINISHED, Batch, Status
from gpupoold.batch.scheduler import Scheduler
from gpupoold.gateway.teams.membership import DEFAULT
from gpupoold.telemetry.metrics import Metrics

_Samples = Iterator[tuple[float, dict[str, str]]]


class BatchMetrics(Metrics):
    def __init__(self, scheduler: Scheduler, cap: int) -> None:
        super().__init__()
        self.statuses: dict[str, Status] = {}  # of the unfinished batches
        self.stored = 0
        self._scheduler = scheduler
        self._lines = self.counter("gpupoold_batch_requests", "Lines that were recorded, by how.")
        self.retries = self.counter("gpupoold_batch_retries", "Steps that are tried again, by why.")
        ends = [each.value for each in Status if each not in UNFINISHED]
        self.ended = self.counter("gpupoold_batch_ended", "Batches that have ended, by how.", ends)
        for reason in Retry:
            self.retries.add(0, {"reason": reason.value})
        for outcome in ends:
            self._lines.add(0, {"team": DEFAULT, "outcome": outcome})
        for name, description, samples in (
            ("pending_requests", "Lines of running batches with no result yet.", self._pending),
            ("requests_in_flight", "Lines that the gateway has not answered.", self._in_flight),
            ("batches", "Batches that have not ended.", self._batches),
            ("late_batches", "Batches that will miss their windows at their pace.", self._late),
            ("stored_bytes", "What counts toward --max-size.", lambda: [(self.stored, {})]),
            ("max_bytes", "The value of --max-size.", lambda: [(cap, {})]),
        ):
            self.gauge(f"gpupoold_batch_{name}", description, samples)

    def count_lines(self, batch: Batch, outcome: str, count: int) -> None:
        self._lines.add(count, {"team": batch.submitter.team, "outcome": outcome})

    def _pending(self) -> _Samples:
        counts = Counter[tuple[str, str]]()
        for share in self._scheduler.shares.values():
            for queue in share.queues:
                counts[queue.batch.submitter.team, share.model] += queue.left
        return ((n, {"team": team, "model": model}) for (team, model), n in counts.items())

    def _in_flight(self) -> _Samples:
        counts = {each.model: each.of_model.open for each in self._scheduler.shares.values()}
        return ((n, {"model": model}) for model, n in counts.items())

    def _batches(self) -> _Samples:
        counts = Counter(self.statuses.values())
        return ((counts[each], {"status": each.value}) for each in UNFINISHED)

    def _late(self) -> _Samples:
        late = self._scheduler.late(time.monotonic(), time.time())
        counts = Counter({each.id: each.submitter.team for each in late}.values())
        return ((counts[team], {"team": team}) for team in {DEFAULT, *counts})
