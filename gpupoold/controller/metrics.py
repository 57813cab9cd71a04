"""The operator's metrics."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from opentelemetry.metrics import CallbackOptions, Observation

from gpupoold.api.names import DrainReason
from gpupoold.controller.informers import Cluster
from gpupoold.kube.queue import WorkQueue
from gpupoold.telemetry.metrics import Metrics

_SECONDS = (0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 45, 60, 120, 300)
_Sample = tuple[float, dict[str, str]]


class Instruments:
    def __init__(self, metrics: Metrics, cluster: Cluster) -> None:
        self._cluster = cluster
        self._rates: dict[str, tuple[int, int]] = {}  # idle and lent GPUs by pool
        self._accrued = 0.0
        meter = metrics.meter
        counter = meter.create_counter
        histogram = partial(meter.create_histogram, explicit_bucket_boundaries_advisory=_SECONDS)
        self.starts = counter("gpupoold_starts", description="Borrowers created")
        self.drains = counter("gpupoold_drains", description="Drains begun")
        self.forced_deletes = counter(
            "gpupoold_forced_deletes", description="Drains that were forced"
        )
        self.drain_duration = histogram(
            "gpupoold_drain_duration_seconds",
            description="From a drain's start until the pod is gone",
        )
        self.tenant_wait = histogram(
            "gpupoold_tenant_wait_seconds",
            description="Until a tenant that needed a drain was bound",
        )
        self._idle = counter(
            "gpupoold_idle_gpu_seconds", description="GPU time that no tenant held"
        )
        self._lent = counter(
            "gpupoold_lent_gpu_seconds", description="GPU time that borrowers held"
        )
        metrics.gauge("gpupoold_gpus", "GPUs by state", self._gpus)
        metrics.gauge(
            "gpupoold_tasks", "Asynchronous tasks", lambda: [(len(asyncio.all_tasks()), {})]
        )
        metrics.gauge("gpupoold_watch_age_seconds", "Since a watch last showed life", self._ages)
        for kind in ("events", "lists", "failures"):
            meter.create_observable_counter(
                f"gpupoold_watch_{kind}",
                [partial(self._counts, kind)],
                description=f"Informers' {kind}",
            )
        self._metrics = metrics

    def watch_queues(self, queues: Callable[[], Iterable[WorkQueue]]) -> None:
        self._metrics.gauge(
            "gpupoold_queue_depth",
            "Keys that wait for work",
            lambda: [(len(queue), {"queue": queue.name}) for queue in queues()],
        )
        self._metrics.meter.create_observable_counter(
            "gpupoold_queue_retries",
            [lambda _: [Observation(queue.retries, {"queue": queue.name}) for queue in queues()]],
            description="Work that failed and was queued again",
        )

    def accrue(self, *, leading: bool = True) -> None:
        """Adds the GPU time since the last call. Only a leader counts, so replicas add up."""
        now = time.monotonic()
        for pool, (idle, lent) in self._rates.items():
            self._idle.add(idle * (now - self._accrued), {"pool": pool})
            self._lent.add(lent * (now - self._accrued), {"pool": pool})
        pools = self._cluster.inventory.pools if leading else {}
        for pool in pools.keys() - self._rates.keys():
            # A counter that first appears at 1 shows no increase to an alert.
            self.forced_deletes.add(0, {"pool": pool})
            for reason in DrainReason:
                self.drains.add(0, {"pool": pool, "reason": reason.value})
        self._accrued = now
        self._rates = {
            name: (view.idle, view.totals["lent"] + view.totals["draining"])
            for name, view in pools.items()
        }

    def _gpus(self) -> Iterator[_Sample]:
        for name, view in self._cluster.inventory.pools.items():
            if name in self._rates:
                for state, count in view.gpus._asdict().items():
                    yield count, {"pool": name, "state": state}

    def _ages(self) -> Iterator[_Sample]:
        for informer in (*self._cluster.required, *self._cluster.schedulers):
            if informer in self._cluster.required or informer.fresh:
                yield time.monotonic() - informer.last_contact, {"resource": informer.name}

    def _counts(self, kind: str, _: CallbackOptions) -> Iterable[Observation]:
        return [
            Observation(informer.counts[kind], {"resource": informer.name})
            for informer in (*self._cluster.required, *self._cluster.schedulers)
            if informer.counts
        ]
