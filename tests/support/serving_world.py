"""A `World` that plays admission and the kubelet too, in which starts and drains take time."""

import math
from collections import Counter

import attrs

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.priority_classes import PRIORITY_CLASSES
from gpupoold.api.schema.convert import unstructure
from gpupoold.policy.core import Core
from gpupoold.policy.lending.recheck import quota_rechecks
from gpupoold.policy.settings import OperatorSettings
from tests.support.world import MONDAY_NOON, World, strict

_QUOTA_LAG = 3  # seconds for which a quota goes on counting a pod that is gone


class ServingWorld(World):
    def __init__(self, **nodes):
        super().__init__(**nodes)
        self.start_takes, self.drain_takes = 60, 10
        self.quota = math.inf  # of GPUs
        self.counted = lambda pod: True  # by that quota, which may have scopes
        self.broken = lambda pod: False
        # For each workload, since `watch`: the fewest that were ready, and the most pods.
        self.fewest, self.most = {}, Counter()
        self._began, self._gone = {}, []

    def watch(self):
        self.fewest, self.most = {}, Counter()
        self.starts.clear()
        self.drains.clear()
        return self

    def run(self, seconds, step=5):
        for _ in range(seconds // step):
            self.think(step)
            self._measure()
            while self._play():
                self.think()
                self._measure()
        return self

    def restart(self):
        """A new process, which has only the cluster's objects."""
        pods = [each for each in self.ledger.borrowers() if each.uid]
        pods = [attrs.evolve(each, deleting=each.name in self.ledger.drains) for each in pods]
        for name, workload in self.workloads.items():
            if name in self.statuses:
                status = unstructure(self.statuses[name])
                self.workloads[name] = attrs.evolve(workload, status=status)
        self.core = Core("ours", OperatorSettings())
        strict(self.core.observed.set_aside)
        self.ledger, self.reclaim = self.core.ledger, self.core.leadership.reclaimer
        kinds = (self.nodes, self.pools, self.workloads, self.tenants)
        for record in (*PRIORITY_CLASSES, *(r for kind in kinds for r in kind.values()), *pods):
            self.observe(None, record)
        self.act(self.core.take_over(self.now))
        return self

    def replicas(self, workload="chat"):
        return [each for each in self.ledger.live.values() if each.workload == workload]

    def models(self, workload="chat"):
        return Counter(each.model for each in self.replicas(workload))

    def spread(self, workload="chat"):
        return Counter(each.node for each in self.replicas(workload))

    def said(self, kind, workload="chat"):
        return next((c for c in self.statuses[workload].conditions if c.type == kind), None)

    def _measure(self):
        self.most |= Counter(each.workload for each in self.ledger.live.values() if each.uid)
        for name in self.workloads:
            ready = sum(each.ready for each in self.replicas(name))
            self.fewest[name] = min(ready, self.fewest.get(name, ready))

    def _play(self):
        """Whether anything happened."""
        events = 0
        for start in [each for each in self.starts if self.ledger.is_unseen(each.name)]:
            events += 1
            if refusal := self._refusal(start):
                self.act(self.core.create_refused(start, refusal, self.now, MONDAY_NOON + self.now))
            else:
                self.update(start.name, bound=True)
        for name, drain in [(n, each) for n, each in self.ledger.drains.items() if not each.stuck]:
            if self.now >= self._began.setdefault(("drain", name), self.now) + self.drain_takes:
                events += 1
                self._gone.append((self.now, drain.borrower))
                self.end_drains(name)
        for pod in [each for each in self.ledger.live.values() if not (each.ready or each.failed)]:
            if self.now >= self._began.setdefault(("start", pod.name), self.now) + self.start_takes:
                events += 1
                ready = {"ready": True, "ready_since": MONDAY_NOON + self.now}
                self.update(pod.name, **{"failed": True} if self.broken(pod) else ready)
        if self.now % 15 == 0 and not events:
            for start in list(quota_rechecks(self.view())):
                self.core.quota_answered(start, self._refusal(start), self.now)
        return events

    def _refusal(self, start):
        lately = [pod for at, pod in self._gone if self.now < at + _QUOTA_LAG]
        pods = [each for each in (*self.ledger.borrowers(), *lately) if each.uid]
        used, name = sum(each.gpus for each in pods if self.counted(each)), f"requests.{NVIDIA_GPU}"
        if used + start.size.gpus <= self.quota or not self.counted(start.workload):
            return None
        return (
            f'pods "{start.name}" is forbidden: exceeded quota: few, requested:'
            f" {name}={start.size.gpus}, used: {name}={used}, limited: {name}={self.quota}"
        )
