"""A cluster as a hub sees it, with no Kubernetes behind it: it takes replies and gives reports."""

import itertools
from collections import Counter

from gpupoold.api.names import DrainReason
from gpupoold.api.sync import BorrowerReport, NodeReport, PoolReport, Report, WorkloadReport

CARDS = 8  # on each node


class ReportingCluster:
    """A replica takes one GPU. It is placed at once, and is ready after one further sync."""

    def __init__(self, name, gpus, *, interval=30):
        self.name = name
        self.gpus = gpus
        self.interval = interval
        self.capacity = gpus
        self.unfit = set()  # workloads that fit none of its cards
        self.failing = set()  # workloads that seem to fit, and never start
        self.assigned = {}
        self.running = Counter()
        self.ready = Counter()
        self.drains = Counter()  # by reason
        self._unreported = []
        self._serial = itertools.count()

    def apply(self, entries):
        self.assigned = {entry["name"]: entry["replicas"] for entry in entries}
        for name, count in list(self.running.items()):
            self._drain(name, count - self.assigned.get(name, 0), DrainReason.SCALE_DOWN)
        self.ready = self.running.copy()
        self._place()

    def tenants_take(self, gpus):
        """Sets how many GPUs tenants hold in all."""
        self.capacity = self.gpus - gpus
        for name in list(self.running):
            self._drain(name, -self._free(), DrainReason.TENANT_RECLAIM)
        self._place()

    def report(self):
        replicas = [(name, i) for name, count in self.running.items() for i in range(count)]
        running = tuple(
            BorrowerReport(f"{name}-{i:05}", name, self._node(at), 1, i < self.ready[name])
            for at, (name, i) in enumerate(replicas)
        )
        nodes = tuple(
            NodeReport(
                self._node(first),
                min(CARDS, self.gpus - first),
                idle=max(0, min(CARDS, self.capacity - first)),
                lent=max(0, min(CARDS, len(running) - first)),
                product="NVIDIA-H100-80GB-HBM3",
            )
            for first in range(0, self.gpus, CARDS)
        )
        draining, self._unreported = tuple(self._unreported), []
        pool = PoolReport("pool", self.capacity, "nvidia.com/gpu", nodes, running, draining)
        return Report(self.name, (pool,), tuple(map(self._answer, self.assigned)), self.interval)

    def _answer(self, name):
        assigned = self.assigned[name]
        if name in self.unfit:
            return WorkloadReport(name, assigned, reason="no card has the memory")
        reason = "cannot be placed" if self.running[name] < assigned else ""
        return WorkloadReport(name, assigned, self.capacity, self._free(), reason=reason)

    def _node(self, gpu):
        return f"gpu-{gpu // CARDS:03}.{self.name}.internal"

    def _free(self):
        return self.capacity - self.running.total()

    def _place(self):
        for name, assigned in self.assigned.items():
            if name not in self.unfit | self.failing:
                self.running[name] += min(assigned - self.running[name], self._free())

    def _drain(self, name, count, reason):
        for _ in range(min(count, self.running[name])):
            self.running[name] -= 1
            self.drains[reason] += 1
            pod = f"{name}-gone-{next(self._serial)}"
            self._unreported.append(BorrowerReport(pod, name, self._node(0), 1, reason=reason))
        self.ready &= self.running
