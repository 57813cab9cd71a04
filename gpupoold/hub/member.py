"""What the hub remembers of a cluster: figures from its last report, and what it is assigned."""

import math
from collections import Counter
from collections.abc import Iterable

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.sync import Report, WorkloadReport

_BACKOFF = 300.0  # seconds that we avoid a cluster that reported room and then placed nothing
_SILENT_INTERVALS = 4  # so a cluster may miss three syncs in a row
LATE = 1.5  # intervals after which a sync has been missed, whatever the jitter
_REASONS = frozenset(DrainReason)

GPU_KINDS = ("total", "idle", "capacity", "lent")


@attrs.define(eq=False)
class Share:
    """One workload in one cluster."""

    cluster: "MemberCluster"
    report: WorkloadReport
    announced: float  # when the cluster was first told of the workload; -inf once it has answered
    assigned: int = 0
    sent: int = 0  # `assigned` as of our last reply
    placed: int = 0
    ready: int = 0
    stuck: bool = False  # the cluster has tried and failed to place all of them
    backoff_until: float = -math.inf

    @property
    def promised(self) -> int:
        """The GPUs that its unstarted replicas will take."""
        starting = self.assigned - self.report.unneeded - self.placed
        return 0 if self.stuck else max(0, starting) * self.report.gpus

    def assign(self, replicas: int) -> None:
        self.cluster.spare += self.promised
        self.assigned = replicas
        self.cluster.spare -= self.promised


@attrs.define(eq=False)
class MemberCluster:
    last_sync: float = -math.inf
    interval: float = 0
    nodes: int = 0
    gpus: dict[str, int] = attrs.Factory(lambda: dict.fromkeys(GPU_KINDS, 0))
    drains: Counter[str] = attrs.Factory(Counter)  # seen since the hub started, by reason
    draining: frozenset[str] = frozenset()  # a drain can be in several reports
    shares: dict[str, Share] = attrs.Factory(dict)  # by workload
    spare: int = 0  # GPUs that are neither lent nor promised

    def live(self, now: float, silence_timeout: float) -> bool:
        silence = now - self.last_sync
        return silence <= silence_timeout or silence <= _SILENT_INTERVALS * self.interval

    def about_to_answer(self, workload: str, now: float, patience: float) -> bool:
        """Whether its first report on the workload is still to come, and not yet late."""
        share = self.shares.get(workload)
        waited = now - (share.announced if share else self.last_sync)
        return waited < min(LATE * self.interval, patience)

    def update(self, sync: Report, workloads: Iterable[str], now: float) -> None:
        """Records a report, and withdraws any assigned replicas that no longer fit."""
        nodes = [node for pool in sync.pools for node in pool.nodes]
        running = [borrower for pool in sync.pools for borrower in pool.running]
        draining = [borrower for pool in sync.pools for borrower in pool.draining]
        self.last_sync, self.interval, self.nodes = now, sync.interval, len(nodes)
        self.drains.update(
            b.reason for b in draining if b.reason in _REASONS and b.name not in self.draining
        )
        self.draining = frozenset(borrower.name for borrower in draining)
        self.gpus = {
            "total": sum(node.gpus for node in nodes),
            "idle": sum(node.idle for node in nodes),
            "capacity": sum(pool.capacity for pool in sync.pools),
            "lent": sum(borrower.gpus for borrower in running),
        }
        placed = Counter(borrower.workload for borrower in running)
        ready = Counter(borrower.workload for borrower in running if borrower.ready)
        replaced = Counter(b.workload for b in draining if b.reason == DrainReason.SPEC_CHANGED)
        reports = {workload.name: workload for workload in sync.workloads}

        before, self.shares = self.shares, {}
        for name in workloads:
            # An operator that has only just started knows no assignment but what it runs.
            report = reports.get(name) or WorkloadReport(name, placed[name])
            share = self.shares[name] = before.get(name) or Share(self, report, now)
            if name in reports:
                share.announced = -math.inf
            # A restarted operator omits the workload once. We keep its last capacity, or the
            # replicas that its autoscaler has scaled in would be withdrawn.
            capacity = (report if name in reports else share.report).capacity
            share.report, share.placed, share.ready = report, placed[name], ready[name]
            # A borrower that is being replaced leaves its GPUs to its successor.
            held = share.placed + replaced[name]
            share.stuck = bool(report.reason) and held < report.assigned
            if share.stuck and report.room:
                share.backoff_until = now + _BACKOFF
            share.assigned = min(share.assigned, max(capacity, held))
        promised = sum(share.promised for share in self.shares.values())
        self.spare = self.gpus["capacity"] - self.gpus["lent"] - promised
