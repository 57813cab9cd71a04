"""Seeded histories that mix rollouts, closes, prefetches, tenants and restarts."""

import os
import random
from collections import Counter

import pytest

from gpupoold.api.names import NVIDIA_GPU, Connection
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.specs.allowlist import Allowlist
from gpupoold.policy.state.replica_index import ReplicaIndex
from gpupoold.settings.units import format_time
from tests.support.serving_world import ServingWorld
from tests.support.world import MONDAY_NOON

SEEDS = range(int(os.environ.get("HISTORY_SEEDS", "8")))  # set it higher for a longer search
NODES = {"a": ("x", 4), "b": ("x", 2), "c": ("y", 4)}  # each one's zone and GPUs


def in_zone(zone):
    term = {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"spec": {"affinity": {"nodeAffinity": required}}}


class History(ServingWorld):
    def __init__(self, seed):
        super().__init__()
        self.pick, self.under_hub = random.Random(seed), seed % 4 == 0
        self.specs = {"chat": {"replicas": 3}, "code": {"replicas": 1}}
        self.limits = {"cache": {"enabled": True}, "capacity": {"maxGPUs": 10}}
        for name, (zone, gpus) in NODES.items():
            self.node(name, gpus, labels={"zone": zone})
        self.apply()

    def apply(self):
        self.pool(**self.limits)
        if self.under_hub:
            shares = [{"name": name, "model": name, **spec} for name, spec in self.specs.items()]
            assignment = Allowlist(("*",)).judge(shares)
            self.core.observe_sync(SyncState(("*",), assignment, Connection.CONNECTED, tried=True))
            return
        for name, spec in self.specs.items():
            status = self.workloads[name].status if name in self.workloads else {}
            self.workload(name, **spec).change(name, status=status)

    def step(self, number):
        pick = self.pick
        spec = self.specs[pick.choice(sorted(self.specs))]
        match pick.randrange(13):
            case 0:
                spec["model"] = f"v{pick.randrange(3)}"
            case 1:
                spec["replicas"] = pick.randrange(6)
            case 2:
                spec |= pick.choice([{"gpus": 1}, {"gpus": 2}, {"qos": "low"}, {"qos": "high"}])
            case 3 if not self.under_hub:
                spec["rollout"] = {"enabledReplicas": pick.choice([None, 0, 1, 2])}
            case 4 if not self.under_hub:
                spec["podTemplate"] = in_zone(pick.choice("xy"))
            case 5 if not self.under_hub:
                spec["autoscaling"] = {"minReplicas": 1}
            case 6:
                self.limits["capacity"] = {"maxGPUs": pick.randint(3, 10)}
            case 7:
                self.limits["preemption"] = {"gracePeriod": f"{pick.randint(11, 60)}s"}
            case 8:
                start = MONDAY_NOON + self.now + pick.choice([120, 300, 900, 3000])
                start, end = (format_time(start + each)[:16] for each in (0, 600))
                blackouts = [{"start": start, "end": end}] * pick.choice([0, 1, 1])
                self.limits["schedule"] = {"blackouts": blackouts}
            case 9:
                self.restart()
            case 10 if self.tenants:
                self.remove(pick.choice(sorted(self.tenants)))
            case 10 | 11:
                cpu = pick.choice([1000, 128_000])
                self.tenant(f"job-{number}", pick.choice([1, 2, 4]), requests={"cpu": cpu})
            case 12:
                self.quota = pick.choice([3, 5, 99])
        self.apply()

    def restart(self):
        super().restart()
        if self.under_hub:  # as the operator does before its first plan
            self.core.observe_sync(SyncState(("*",)))
        return self

    def think(self, after=0):
        before = len(self.starts)
        reasons = super().think(after)
        assert self.core.next_plan > self.now, "it spins"
        if any(each.size.gpus for each in self.starts[before:]):
            held = sum(each.gpus for each in self.ledger.borrowers())
            assert held <= self.limits["capacity"]["maxGPUs"]
        close = self.view().availability["pool"].closes_at
        assert all(each.fetch or each.closes_at == close for each in self.starts[before:])
        self.schedule()
        self.check_index()
        return reasons

    def fits(self, job, node, borrowers):
        info = self.ledger.nodes[node]
        pods = [job, *info.tenants.values(), *borrowers]
        return all(
            sum(pod.shape.requests.get(name, 0) for pod in pods) <= info.node.allocatable[name]
            for name in ("cpu", NVIDIA_GPU)
        )

    def waiting(self):
        return [each for each in self.tenants.values() if not each.node]

    def schedule(self):
        for job in self.waiting():
            kept = [node for node in NODES if job.name in self.ledger.nodes[node].reservations]
            for node in (*kept, *NODES):
                if self.fits(job, node, [b for b in self.ledger.borrowers() if b.node == node]):
                    self.bind(job.name, node)
                    break

    def check_index(self):
        """It is kept up change by change, and must equal one that is made afresh."""
        fresh, kept = ReplicaIndex(), self.ledger.replicas
        for each in self.ledger.live.values():
            fresh.changed(None, each)
        assert vars(kept) == vars(fresh)

    def check_tenants(self):
        for job in self.waiting():
            assert not any(self.fits(job, node, ()) for node in NODES), job

    def check_rest(self):
        changes = len(self.drains), set(self.ledger.live)
        self.run(1800, step=60)
        assert changes == (len(self.drains), set(self.ledger.live))
        for name, wanted in self.view().desired.wanted.items():
            assert len(self.replicas(name)) <= wanted.replicas
            assert all(each.ready for each in self.replicas(name))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_tenant_waits_no_cap_is_passed_and_every_rollout_ends(seed):
    history = History(seed)
    for number in range(25):
        history.step(number)
        history.run(seconds := history.pick.choice([5, 15, 40, 70, 200]))
        if seconds > 15:
            history.check_tenants()
    history.limits["schedule"] = {}
    history.apply()
    history.run(5400, step=30).check_rest()

    for job in list(history.tenants):
        history.remove(job)
    history.quota, history.limits["capacity"] = 99, {"maxGPUs": 10}
    for spec in history.specs.values():
        spec |= {"rollout": {}, "replicas": min(spec["replicas"], 2), "gpus": 1}
    history.apply()
    history.run(5400, step=30).check_rest()
    for name, wanted in history.view().desired.wanted.items():
        revisions = Counter(each.revision for each in history.replicas(name))
        assert revisions == +Counter({wanted.workload.revision: wanted.replicas})
        assert history.progress[name].complete
        assert not (history.progress[name].failure or history.progress[name].down)
