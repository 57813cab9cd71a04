"""A cluster with no I/O and a clock of its own, on which the policy runs as in the operator."""

import itertools
from datetime import UTC, datetime

import attrs

from gpupoold.api.convert import structure
from gpupoold.api.names import NVIDIA_GPU, Reason
from gpupoold.api.pool import GPUPool, PoolSpec
from gpupoold.api.records import Node, Shape, Tenant, Waiting
from gpupoold.api.workload import WorkloadSpec
from gpupoold.policy.demands import Demands
from gpupoold.policy.health import Health
from gpupoold.policy.ledger import Ledger
from gpupoold.policy.lending import as_borrower, plan_lending
from gpupoold.policy.limits import plan_departures
from gpupoold.policy.reclaim import Reclaim, ReclaimSettings
from gpupoold.policy.situation import Desired, Situation, Wanted
from gpupoold.policy.sizing import Sizer
from gpupoold.policy.stance import lead_time, take_stance
from gpupoold.policy.survey import Survey
from gpupoold.policy.workloads import resolve

MONDAY_NOON = datetime(2027, 1, 4, 12, tzinfo=UTC).timestamp()
NEVER = Waiting(preempts=False, verdict="Unschedulable")


class World:
    """Nothing happens by itself: a test plays scheduler and kubelet, and calls `think`."""

    def __init__(self, **nodes):
        self.now = 0.0
        self.ledger, self.demands, self.health = Ledger(), Demands(), Health()
        self.survey = Survey(self.ledger)
        self.reclaim = Reclaim(self.ledger, self.demands, ReclaimSettings(), self.now)
        self.pools, self.workloads, self.stable, self.tenants, self.stances = {}, {}, {}, {}, {}
        self.hold, self.shown, self.watched_since = None, None, 0
        self.starts, self.drains, self.unplaced = [], [], {}
        self._numbers = map(str, itertools.count())
        for name, gpus in nodes.items():
            self.node(name, gpus)

    def node(self, name, gpus, **fields):
        book = self.ledger.books.get(name)
        room = {"cpu": 128_000, "memory": 2 << 40, "pods": 110, NVIDIA_GPU: gpus}
        self.ledger.node_changed(book and book.node, Node(name, room, **fields))

    def pool(self, name="pool", **spec):
        spec = {"workloads": {"inference": True}, "preemption": {"cooldown": "0s"}, **spec}
        self.pools[name] = GPUPool(name, "ours", name, spec=structure(spec, PoolSpec))
        return self

    def workload(self, name, replicas, **spec):
        spec = structure({"model": name, "replicas": replicas, **spec}, WorkloadSpec)
        self.workloads[name] = resolve(name, spec, {})
        return self

    def tenant(self, name, gpus, *, node="", waiting=NEVER, **fields):
        shape = Shape({"pods": 1, NVIDIA_GPU: gpus})
        self._set(
            name, Tenant(name, name, shape, node, waiting=None if node else waiting, **fields)
        )

    def change(self, name, **fields):
        self._set(name, attrs.evolve(self.tenants[name], **fields))

    def bind(self, name, node):
        self.change(name, node=node, waiting=None)

    def remove(self, name):
        self._set(name, None)
        del self.tenants[name]

    def _set(self, name, new):
        old, self.tenants[name] = self.tenants.get(name), new
        self.ledger.tenant_changed(old, new, self.now)
        self.demands.tenant_changed(old, new)

    def update(self, name, **fields):
        """Of a borrower."""
        old = self.ledger.borrower(name)
        new = attrs.evolve(old, uid=name, **fields)
        self.health.observe(old if old.uid else None, new, self.now)
        self.ledger.put_borrower(new)

    def start_all(self):
        for name in [each.name for each in self.ledger.live.values() if not each.ready]:
            self.update(name, bound=True, ready=True)

    def end_drains(self):
        for name, drain in list(self.ledger.drains.items()):
            self.health.observe(drain.borrower, None, self.now)
            self.ledger.drop_borrower(name)

    def think(self, after=0):
        """One round of reclaim and of lending. Returns the reasons of the drains that it began."""
        self.now += after
        before = len(self.drains)
        self._reclaim()
        situation = self.situation()
        self._drain(plan_departures(situation).drains)
        plan = plan_lending(situation, Sizer(), self.reclaim.guard(), self._numbers)
        for start in plan.starts:
            self.ledger.put_borrower(as_borrower(start, situation.wall))
        self.starts += plan.starts
        self._drain(plan.drains)
        self.unplaced = plan.unplaced
        self.stable |= {each.name: each for each in plan.rolled_out}
        self._reclaim()
        return [drain.reason for drain in self.drains[before:]]

    def settle(self, after=0):
        """Thinks, while every start comes up and every drain ends, until nothing more changes."""
        self.now += after
        for _ in range(200):
            self.think()
            if not self.ledger.drains and all(each.ready for each in self.ledger.live.values()):
                return self
            self.end_drains()
            self.start_all()
        raise AssertionError("it flaps")

    def situation(self):
        wall = MONDAY_NOON + self.now
        self.survey.set_pools(self.pools.values())
        self.survey.refresh(self.now)
        self.stances = {
            name: take_stance(
                view,
                wall,
                lead=lead_time(view.pool.spec.preemption.grace_period, len(self.ledger.live)),
                last=self.stances.get(name),
                hold=self.hold,
                disconnected="",
            )
            for name, view in self.survey.pools.items()
        }
        wanted = {}
        for name, each in self.workloads.items():
            stable = self.stable.get(name, each)
            wanted[name] = Wanted(
                each, each.replicas, None if stable.revision == each.revision else stable
            )
        state = self.ledger, self.survey, self.health, Desired(wanted), self.stances
        return Situation(*state, self.now, wall, self.shown, self.watched_since)

    def lent(self, node=None, workload=None):
        """GPUs of borrowers that are not draining."""
        live = self.ledger.live.values()
        return sum(
            b.gpus for b in live if node in (None, b.node) and workload in (None, b.workload)
        )

    def _reclaim(self):
        for _ in range(1000):
            self._drain(self.reclaim.step(self.now))
            if self.reclaim.wake > self.now:
                return
        raise AssertionError("reclaim never comes to rest")

    def _drain(self, drains):
        for drain in drains:
            if drain.reason is Reason.UNHEALTHY:
                self.health.record_failure(drain.borrower, drain.detail, self.now)
            if self.ledger.begin_drain(drain):
                self.drains.append(drain)
        self.survey.refresh(self.now)
