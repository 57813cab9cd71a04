"""What the hub remembers of a cluster: figures from its last report, and what it is assigned."""

import math
from collections import Counter
from collections.abc import Iterable

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.sync import Report, WorkloadReport

# How long a cluster is passed over that said it had room for a workload and then placed none.
DOUBT = 300.0
# Three syncs in a row may be missed, whatever the cluster's interval.
_SILENT_INTERVALS = 4
# After this many intervals a sync has been missed, whatever the jitter.
LATE = 1.5
_REASONS = frozenset(DrainReason)

GPU_KINDS = ("total", "idle", "capacity", "lent")


@attrs.define
class Budget:
    """A cluster's GPUs that are neither lent nor promised. All its shares draw on it."""

    spare: int = 0


@attrs.define
class Share:
    """One workload in one cluster."""

    budget: Budget
    said: WorkloadReport
    asked: float  # when the cluster was first told of the workload, until it answers
    assigned: int = 0
    granted: int = 0  # in the last reply, which lags behind `assigned`
    placed: int = 0
    ready: int = 0
    stuck: bool = False  # it has tried, and cannot place all that it was told to
    doubted_until: float = -math.inf

    @property
    def promised(self) -> int:
        """GPUs that its replicas still to be started are going to take."""
        return 0 if self.stuck else max(0, self.assigned - self.placed) * self.said.gpus

    def assign(self, replicas: int) -> None:
        self.budget.spare += self.promised
        self.assigned = replicas
        self.budget.spare -= self.promised


@attrs.define
class Cluster:
    heard: float = -math.inf
    interval: float = 0
    nodes: int = 0
    gpus: dict[str, int] = attrs.Factory(lambda: dict.fromkeys(GPU_KINDS, 0))
    drains: Counter[str] = attrs.Factory(Counter)  # seen since the hub started, by reason
    draining: frozenset[str] = frozenset()  # a drain can be in several reports
    shares: dict[str, Share] = attrs.Factory(dict)  # by workload
    budget: Budget = attrs.Factory(Budget)

    def live(self, now: float, silence_timeout: float) -> bool:
        silence = now - self.heard
        return silence <= silence_timeout or silence <= _SILENT_INTERVALS * self.interval

    def about_to_answer(self, workload: str, now: float) -> bool:
        """It has never said how many replicas fit, and is not late in doing so."""
        share = self.shares.get(workload)
        return now - (share.asked if share else self.heard) < LATE * self.interval

    def hear(self, report: Report, workloads: Iterable[str], now: float) -> None:
        """Takes in the figures. Of assignments, it only withdraws what no longer fits."""
        nodes = [node for pool in report.pools for node in pool.nodes]
        running = [borrower for pool in report.pools for borrower in pool.running]
        draining = [borrower for pool in report.pools for borrower in pool.draining]
        self.heard, self.interval, self.nodes = now, report.interval, len(nodes)
        self.drains.update(
            b.reason for b in draining if b.reason in _REASONS and b.name not in self.draining
        )
        self.draining = frozenset(borrower.name for borrower in draining)
        self.gpus = {
            "total": sum(node.gpus for node in nodes),
            "idle": sum(node.idle for node in nodes),
            "capacity": sum(pool.capacity for pool in report.pools),
            "lent": sum(borrower.gpus for borrower in running),
        }
        placed = Counter(borrower.workload for borrower in running)
        ready = Counter(borrower.workload for borrower in running if borrower.ready)
        replaced = Counter(b.workload for b in draining if b.reason == DrainReason.SPEC_CHANGED)
        reports = {workload.name: workload for workload in report.workloads}

        before, self.shares = self.shares, {}
        for name in workloads:
            # An operator that has only just started knows no assignment but what it runs.
            said = reports.get(name) or WorkloadReport(name, placed[name])
            share = self.shares[name] = before.get(name) or Share(self.budget, said, now)
            if name in reports:
                share.asked = -math.inf
            # Its last answer stands for one report more, or a restart would lose what is scaled in.
            capacity = (said if name in reports else share.said).capacity
            share.said, share.placed, share.ready = said, placed[name], ready[name]
            # One that is being replaced leaves its GPUs to its successor.
            held = share.placed + replaced[name]
            share.stuck = bool(said.reason) and held < said.assigned
            if share.stuck and said.room:
                share.doubted_until = now + DOUBT
            share.assigned = min(share.assigned, max(capacity, held))
        promised = sum(share.promised for share in self.shares.values())
        self.budget.spare = self.gpus["capacity"] - self.gpus["lent"] - promised
