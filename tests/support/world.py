"""A cluster with no I/O and a clock of its own, on which the policy runs as in the operator."""

import itertools
from datetime import UTC, datetime

import attrs

from gpupoold.api.names import NVIDIA_GPU, DrainReason
from gpupoold.api.records import Node, Shape, Tenant, Waiting
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import structure
from gpupoold.borrower.record import as_borrower
from gpupoold.policy.demand.tracker import Demands
from gpupoold.policy.lending.availability import lead_time, take_stance
from gpupoold.policy.lending.limits import plan_departures
from gpupoold.policy.lending.planner import plan_lending
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.lending.snapshot import Desired, Snapshot, Wanted
from gpupoold.policy.lending.workloads import resolve
from gpupoold.policy.reclaim.reclaimer import Reclaimer, ReclaimSettings
from gpupoold.policy.state.health import Health
from gpupoold.policy.state.inventory import Inventory
from gpupoold.policy.state.ledger import Ledger

MONDAY_NOON = datetime(2027, 1, 4, 12, tzinfo=UTC).timestamp()
NEVER = Waiting(preempts=False, verdict="Unschedulable")


class World:
    """Nothing happens by itself: a test plays scheduler and kubelet, and calls `think`."""

    def __init__(self, **nodes):
        self.now = 0.0
        self.ledger, self.demands, self.health = Ledger(), Demands(), Health()
        self.inventory = Inventory(self.ledger)
        self.reclaim = Reclaimer(self.ledger, self.demands, ReclaimSettings())
        self.pools, self.workloads, self.stable, self.tenants, self.availability = (
            {},
            {},
            {},
            {},
            {},
        )
        self.hold, self.shown, self.watched_since = None, None, 0
        self.starts, self.drains, self.unplaced = [], [], {}
        self._numbers = map(str, itertools.count())
        for name, gpus in nodes.items():
            self.node(name, gpus)

    def node(self, name, gpus, **fields):
        info = self.ledger.nodes.get(name)
        room = {"cpu": 128_000, "memory": 2 << 40, "pods": 110, NVIDIA_GPU: gpus}
        self.ledger.node_changed(info and info.node, Node(name, room, **fields))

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
        snapshot = self.snapshot()
        self._drain(plan_departures(snapshot).drains)
        plan = plan_lending(snapshot, Sizer(), self.reclaim.protected(), self._numbers)
        for start in plan.starts:
            self.ledger.put_borrower(as_borrower(start, snapshot.wall))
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

    def snapshot(self):
        wall = MONDAY_NOON + self.now
        self.inventory.set_pools(self.pools.values())
        self.inventory.refresh(self.now)
        self.availability = {
            name: take_stance(
                view,
                wall,
                lead=lead_time(view.pool.spec.preemption.grace_period, len(self.ledger.live)),
                last=self.availability.get(name),
                hold=self.hold,
                disconnected="",
            )
            for name, view in self.inventory.pools.items()
        }
        wanted = {}
        for name, each in self.workloads.items():
            stable = self.stable.get(name, each)
            wanted[name] = Wanted(
                each, each.replicas, None if stable.revision == each.revision else stable
            )
        state = self.ledger, self.inventory, self.health, Desired(wanted), self.availability
        return Snapshot(*state, self.now, wall, self.shown, self.watched_since)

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
            if drain.reason is DrainReason.UNHEALTHY:
                self.health.record_failure(drain.borrower, drain.detail, self.now)
            if self.ledger.begin_drain(drain):
                self.drains.append(drain)
        self.inventory.refresh(self.now)
