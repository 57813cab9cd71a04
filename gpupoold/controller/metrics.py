import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from gpupoold.api.names import DrainReason
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.status import PoolStatus
from gpupoold.controller.informers import Informers
from gpupoold.kube.queue import WorkQueue
from gpupoold.policy.actions import (
    Action,
    DrainEnded,
    Event,
    Progress,
    SetStatus,
    Statuses,
    TenantBound,
)
from gpupoold.policy.core import Core
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.gpus import held, nodes_with_pending, pool_gpus, serving
from gpupoold.policy.state.errors import REASONS
from gpupoold.policy.state.resources import condition_since
from gpupoold.telemetry.metrics import Metrics

_SECONDS = (0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 45, 60, 120, 300)
_Sample = tuple[float, dict[str, str]]


class _Served(NamedTuple):
    gpu_seconds: float = 0
    gpus: float = 0  # that serve now


class OperatorMetrics:
    def __init__(self, metrics: Metrics, core: Core, informers: Informers) -> None:
        self.queues: list[WorkQueue] = []
        self._core = core
        self._informers = informers
        self._statuses: Statuses = {}
        self._workloads: Mapping[str, Progress] = {}
        self._rates: dict[str, tuple[int, int, int]] = {}  # idle, lent and serving GPUs by pool
        self._served: dict[tuple[str, str], _Served] = {}  # by workload and model
        self._accrued = 0.0
        counter, gauge = metrics.counter, metrics.gauge
        histogram, total = partial(metrics.histogram, buckets=_SECONDS), partial(gauge, total=True)

        def single(name: str, text: str, read: Callable[[], float]) -> None:
            gauge(name, text, lambda: [(read(), {})])

        self._starts = counter("gpupoold_starts", "Borrowers created")
        self._drains = counter("gpupoold_drains", "Drains begun")
        self._forced = counter("gpupoold_forced_deletes", "Drains that were forced")
        self._idle = counter("gpupoold_idle_gpu_seconds", "GPU time that no tenant held")
        self._lent = counter("gpupoold_lent_gpu_seconds", "GPU time that borrowers held")
        self._serving = counter("gpupoold_serving_gpu_seconds", "GPU time of ready borrowers")
        self._drain_duration = histogram(
            "gpupoold_drain_duration_seconds", "From a drain's start until the pod is gone"
        )
        self._tenant_wait = histogram(
            "gpupoold_tenant_wait_seconds", "Until a tenant that needed a drain was bound"
        )
        single("gpupoold_tasks", "Asynchronous tasks", lambda: len(asyncio.all_tasks()))
        single("gpupoold_leader", "1 while this process leads", lambda: int(core.leading))
        single(
            "gpupoold_drain_overdue_seconds",
            "How far the oldest drain is past its grace period",
            lambda: core.leadership.drains.overdue(time.monotonic()),
        )
        single(
            "gpupoold_tenant_waiting_seconds",
            "The longest that a tenant has now been waiting for borrowers to leave",
            lambda: core.leadership.reclaimer.longest_wait(time.monotonic()),
        )
        single(
            "gpupoold_set_aside_objects",
            "Objects that cannot be read or judged, in whole or in part",
            lambda: len(core.observed.set_aside.notes()),
        )
        gauge("gpupoold_gpus", "GPUs by state", self._gpus)
        gauge("gpupoold_pool_phase", "1 for each pool's present phase", self._phases)
        gauge("gpupoold_pool_paused_seconds", "For how long a pool has been paused", self._pauses)
        gauge("gpupoold_workload_replicas", "Each workload's replicas by state", self._replicas)
        gauge("gpupoold_workload_failure", "1 for why its replicas fail", self._failures)
        gauge(
            "gpupoold_workload_down",
            "1 while no replica is ready, and no lack of GPUs explains it",
            lambda: [(int(each.down), labels) for each, labels in self._labelled()],
        )
        gauge(
            "gpupoold_workload_other_names",
            "1 for each served name after its first, and for each LoRA adapter",
            lambda: [
                (1, {**labels, "model": name})
                for each, labels in self._labelled()
                for name in each.other_names
            ],
        )
        gauge(
            "gpupoold_workload_rollout_halted",
            "1 while its present spec fails, and is not rolled out",
            lambda: [(int(each.halted), labels) for each, labels in self._labelled()],
        )
        total(
            "gpupoold_workload_serving_gpu_seconds",
            "GPU time of its ready replicas",
            lambda: [
                (served.gpu_seconds, {"workload": name, "model": model})
                for (name, model), served in self._served.items()
            ],
        )
        gauge("gpupoold_watch_age_seconds", "Since a watch last showed life", self._watch_ages)
        for kind in ("events", "lists", "failures"):
            total(f"gpupoold_watch_{kind}", f"Informers' {kind}", partial(self._watch_counts, kind))
        gauge(
            "gpupoold_queue_depth",
            "Keys that wait for work",
            lambda: [(len(queue), {"queue": queue.name}) for queue in self.queues],
        )
        total(
            "gpupoold_queue_retries",
            "Work that failed and was queued again",
            lambda: [(queue.retries, {"queue": queue.name}) for queue in self.queues],
        )

    def count(self, action: Action) -> None:
        match action:
            case Event(borrower, cause) if cause.why.drain:
                self._drains.add(1, {"pool": borrower.pool, "reason": cause.why.drain.value})
            case Event(borrower, cause) if cause.why in (Why.LENT, Why.LENT_SHARE):
                self._starts.add(1, {"pool": borrower.pool})
            case Event(borrower, cause) if cause.why is Why.FORCE_DELETED:
                self._forced.add(1, {"pool": borrower.pool})
            case DrainEnded(seconds):
                self._drain_duration.record(seconds)
            case TenantBound(waited):
                self._tenant_wait.record(waited)
            case SetStatus(statuses, workloads):
                self._statuses, self._workloads = statuses, workloads
                self._accrue()

    def stand_by(self) -> None:
        self.queues, self._statuses, self._workloads = [], {}, {}
        self._accrue()

    def _accrue(self) -> None:
        """Adds the GPU time since the last call. Only a leader counts, so replicas add up."""
        now = time.monotonic()
        for name, rates in self._rates.items():
            for counter, gpus in zip((self._idle, self._lent, self._serving), rates, strict=True):
                counter.add(gpus * (now - self._accrued), {"pool": name})
        pools = self._core.observed.inventory.pools if self._core.leading else {}
        for name in pools.keys() - self._rates.keys():
            # A counter that first appears at 1 shows no increase to an alert.
            self._forced.add(0, {"pool": name})
            for reason in DrainReason:
                self._drains.add(0, {"pool": name, "reason": reason.value})
        self._accrue_workloads(now - self._accrued)
        self._accrued = now
        pending, ready = nodes_with_pending(self._core.ledger), serving(self._core.ledger)
        self._rates = {
            name: (pool.idle, held(pool_gpus(pool, pending)), ready[name])
            for name, pool in pools.items()
        }

    def _accrue_workloads(self, seconds: float) -> None:
        earlier, self._served = self._served, {}
        for name, each in self._workloads.items():
            replicas = self._core.ledger.replicas.of(name)
            gpus = replicas.gpus - sum(pod.fraction for pod in replicas.unsettled.values())
            was = earlier.get((name, each.model), _Served())
            self._served[name, each.model] = _Served(was.gpu_seconds + was.gpus * seconds, gpus)

    def _gpus(self) -> Iterator[_Sample]:
        pending = nodes_with_pending(self._core.ledger)
        for name, pool in self._core.observed.inventory.pools.items():
            for state, count in pool_gpus(pool, pending).items() if name in self._rates else ():
                yield count, {"pool": name, "state": state}

    def _labelled(self) -> Iterator[tuple[Progress, dict[str, str]]]:
        for name, each in self._workloads.items():
            yield each, {"workload": name, "model": each.model}

    def _replicas(self) -> Iterator[_Sample]:
        for each, labels in self._labelled():
            yield each.desired, labels | {"state": "desired"}
            yield each.bound, labels | {"state": "bound"}
            yield each.ready, labels | {"state": "ready"}
            yield each.updated, labels | {"state": "updated"}

    def _failures(self) -> Iterator[_Sample]:
        for each, labels in self._labelled():
            present = each.failure and each.failure.reason
            for reason in REASONS:
                yield int(reason == present), labels | {"reason": reason}

    def _phases(self) -> Iterator[_Sample]:
        for name, pool in self._core.observed.inventory.pools.items():
            if isinstance(status := self._statuses.get(pool.record.uid), PoolStatus):
                for phase in ("Active", "Draining", "Inactive", "Invalid"):
                    yield int(phase == status.phase), {"pool": name, "phase": phase}

    def _pauses(self) -> Iterator[_Sample]:
        """From the stored status, so that every replica agrees and a restart resets nothing."""
        for name, pool in self._core.observed.resources.served(GPUPool).items():
            since = condition_since(pool, "Paused")
            yield max(0, time.time() - since) if since else 0, {"pool": name}

    def _watch_ages(self) -> Iterator[_Sample]:
        for informer in self._informers.all:
            if informer.fresh or informer in self._informers.required:
                yield time.monotonic() - informer.last_contact, {"resource": informer.name}

    def _watch_counts(self, kind: str) -> list[_Sample]:
        return [(i.counts[kind], {"resource": i.name}) for i in self._informers.all if i.counts]
