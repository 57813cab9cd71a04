"""Seeded days of faults and tenants, after each step of which the same things must hold."""

import os
import random

import pytest

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.priority_classes import PriorityClass
from gpupoold.api.records import Taint
from gpupoold.policy.state.inventory import Inventory
from gpupoold.policy.state.sampling import Sampling
from tests.support.world import World

SEEDS = range(int(os.environ.get("CHURN_SEEDS", "4")))  # set it higher for a longer search
GPUS = 4
LABELS = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "lend": "yes"}
ROOM = {"cpu": 128_000, "memory": 2 << 40, "pods": 110}
FAULTS = [
    {"allocatable": ROOM},
    {"allocatable": ROOM | {NVIDIA_GPU: GPUS - 1}},
    {"ready": False},
    {"taints": (Taint("node.cilium.io/agent-not-ready", "NoSchedule"),)},
    {"labels": {"lend": "yes"}},
    {"pressure": "DiskPressure"},
    {"cordoned": True},
]
CAPACITIES = [{}, {"maxUtilizationPct": 10}, {"reserveGPUs": 3}, {"maxGPUs": 9}]
PRIORITIES = [0, 0, 0, 1000, -5, -1_000_000_250]


class Day(World):
    """Things happen on the `busy` nodes. The `full` ones put the cluster above 100."""

    def __init__(self, seed, busy, full):
        super().__init__()
        self.pick, self.busy = random.Random(seed), [f"busy-{n}" for n in range(busy)]
        self.capacity = self.pick.choice(CAPACITIES)
        self.observe(None, PriorityClass("urgent", 1000, preempts=True))
        for name in (*self.busy, *(f"full-{n}" for n in range(full))):
            self.mend(name)
            if name not in self.busy:
                self.tenant(f"on-{name}", GPUS, node=name)
        self.pool(nodeSelector=LABELS, capacity=self.capacity, preemption={"cooldown": "60s"})
        self.workload("chat", 3, qos="high", cpu="30").workload("batch", 999, qos="low", cpu="30")
        self.jobs = []

    def mend(self, name):
        self.node(name, GPUS, labels=LABELS)

    def step(self, number):
        pick = self.pick
        node, what = pick.choice(self.busy), pick.random()
        if what < 0.2:
            self.change(node, **pick.choice(FAULTS))
        elif what < 0.5:
            self.mend(pick.choice([*filter(self.is_ill, self.busy)] or [node]))
        elif what < 0.75:
            gpus, cpu = pick.choice([(0, 60), (1, 1), (1, 60), (2, 1), (3, 1), (4, 1)])
            self.jobs.append(name := f"job-{number}")
            self.tenant(name, gpus, requests={"cpu": cpu * 1000}, priority=pick.choice(PRIORITIES))
        elif what < 0.95 and self.jobs:
            self.remove(self.jobs.pop(pick.randrange(len(self.jobs))))
        else:
            self.core.stand_by()
            self.core.observed.tidy(self.now)
            self.act(self.core.take_over(self.now))

    def is_ill(self, name):
        node = self.nodes[name]
        return node != type(node)(name, ROOM | {NVIDIA_GPU: GPUS}, labels=LABELS)

    def think(self, after=0):
        before = len(self.starts)
        reasons = super().think(after)
        if starts := self.starts[before:]:
            self.check_starts(starts)
        return reasons

    def check_starts(self, starts):
        gpus = len(self.nodes) * GPUS
        held = sum(each.gpus for each in self.ledger.borrowers())
        assert held <= self.capacity.get("maxGPUs", gpus)
        assert held <= gpus * self.capacity.get("maxUtilizationPct", 100) // 100
        usable = filter(self.takes_pods, self.nodes)
        free = sum(max(0, self.ledger.nodes[name].spare[NVIDIA_GPU]) for name in usable)
        assert free >= self.capacity.get("reserveGPUs", 0)
        for start in starts:
            assert self.takes_pods(start.node)
            assert min(self.ledger.nodes[start.node].spare.values()) >= 0

    def takes_pods(self, name):
        node = self.nodes[name]
        return node.ready and not (node.taints or node.cordoned) and NVIDIA_GPU in node.allocatable

    def fits(self, job, node, *, with_borrowers):
        info, asked = self.ledger.nodes[node], self.tenants[job].shape.requests
        pods = [*info.tenants.values(), *(info.live.values() if with_borrowers else ())]
        return self.takes_pods(node) and all(
            amount + sum(pod.shape.requests.get(name, 0) for pod in pods)
            <= info.node.allocatable.get(name, 0)
            for name, amount in asked.items()
        )

    def waiting(self):
        return [job for job in self.jobs if not self.tenants[job].node]

    def schedule(self):
        """Binds what fits, where its room was cleared if any was. No time passes."""
        for job in self.waiting():
            kept = [n for n in self.busy if job in self.ledger.nodes[n].reservations]
            fitting = (n for n in (*kept, *self.busy) if self.fits(job, n, with_borrowers=True))
            if node := next(fitting, None):
                self.bind(job, node)
                return self.settle().schedule()
        return self

    def check(self):
        for job in self.waiting():
            if NVIDIA_GPU in self.tenants[job].shape.requests:
                assert not any(self.fits(job, n, with_borrowers=False) for n in self.busy), job
        ranks = [
            t.priority for t in self.tenants.values() if t.node and NVIDIA_GPU in t.shape.requests
        ]
        assert all(each.priority < min(ranks, default=0) for each in self.ledger.live.values())
        changes = len(self.starts), len(self.drains)
        self.watches().settle()  # another plan, with nothing new
        assert (len(self.starts), len(self.drains)) == changes
        self.check_counts()

    def check_counts(self):
        observed, pool = self.core.observed, self.pools["pool"]
        fresh = Inventory(self.ledger, observed.set_aside, observed.flaps, observed.yielded)
        fresh.set_pools([pool])
        fresh.set_unlent(observed.sampling.unlent)
        fresh.refresh(self.now)
        kept, counted = observed.inventory.pools["pool"], fresh.pools["pool"]
        assert (kept.nodes, kept.gpus, kept.lendable()) == (
            counted.nodes,
            counted.gpus,
            counted.lendable(),
        )
        sampling = Sampling(self.ledger, observed.flaps)
        sampling.configure([pool.spec], 1000)
        sampling.refresh(self.now)
        assert sampling._counted == observed.sampling._counted
        for each in (fresh, sampling):
            self.ledger.unsubscribe(each._changed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("busy", "full", "steps"), [(4, 0, 120), (16, 170, 25)])
def test_no_tenant_waits_no_limit_is_passed_and_lending_comes_back(seed, busy, full, steps):
    day = Day(seed, busy, full)
    at_first = day.settle().lent()
    for number in range(steps):
        day.step(number)
        day.settle().schedule().check()
        day.settle(after=day.pick.choice([0.5, 2, 20, 45, 200])).schedule().check()

    for job in day.jobs:
        day.remove(job)
    for name in day.busy:
        day.mend(name)
    for name in list(day.tenants)[:5]:  # the nodes to spare that a sample needs
        day.remove(name)
    assert day.settle().settle(after=200).settle(after=3600).lent() >= at_first > 0
