"""A cluster with no I/O and a clock of its own, which drives the operator's core."""

import itertools
import math
from datetime import UTC, datetime

import attrs

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.priority_classes import PRIORITY_CLASSES
from gpupoold.api.records import Node, Shape, Tenant, Waiting, gpus_of
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.workload import InferenceWorkload, WorkloadSpec
from gpupoold.api.schema.convert import structure, unstructure
from gpupoold.policy import actions
from gpupoold.policy.core import Core
from gpupoold.policy.drains import DrainRequest
from gpupoold.policy.settings import OperatorSettings

MONDAY_NOON = datetime(2027, 1, 4, 12, tzinfo=UTC).timestamp()
NEVER = Waiting(preempts=False, verdict="Unschedulable")


def strict(set_aside):
    """Lets an exception in a decision fail the test, where the operator would only log it."""

    def reraise(_, error):
        raise error

    set_aside.on_error = reraise
    return set_aside


class World:
    """Nothing happens by itself: a test plays scheduler and kubelet, and calls `think`."""

    def __init__(self, **nodes):
        self.now = 0.0
        self.core = Core("ours", OperatorSettings())
        strict(self.core.observed.set_aside)
        self.ledger, self.reclaim = self.core.ledger, self.core.leadership.reclaimer
        # The cluster's objects, by name.
        self.nodes, self.pools, self.workloads, self.tenants = {}, {}, {}, {}
        # What the core has asked for.
        self.starts, self.drains, self.events, self.waits = [], [], [], []
        self.waited = []
        self.statuses, self.progress, self.timers = {}, {}, {}
        self._suffixes = map(str, itertools.count())
        for priority_class in PRIORITY_CLASSES:
            self.observe(None, priority_class)
        self.act(self.core.take_over(self.now))
        for name, gpus in nodes.items():
            self.node(name, gpus)

    def node(self, name, gpus, **fields):
        room = {"cpu": 128_000, "memory": 2 << 40, "pods": 110, NVIDIA_GPU: gpus}
        return self._put(self.nodes, name, Node(name, room, **fields))

    def pool(self, name="pool", **spec):
        spec = {"workloads": {"inference": True}, "preemption": {"cooldown": "0s"}, **spec}
        pool = GPUPool(name, "ours", name, spec=structure(spec, PoolSpec))
        return self._put(self.pools, name, pool)

    def workload(self, name, replicas, **spec):
        spec = structure({"model": name, "replicas": replicas, **spec}, WorkloadSpec)
        return self._put(self.workloads, name, InferenceWorkload(name, "ours", name, spec=spec))

    def tenant(self, name, gpus, *, node="", waiting=NEVER, requests=None, **fields):
        amounts = {"pods": 1, NVIDIA_GPU: gpus, **(requests or {})}
        shape = Shape({name: n for name, n in amounts.items() if n or not requests})
        tenant = Tenant(name, name, shape, node, waiting=None if node else waiting, **fields)
        return self._put(self.tenants, name, tenant)

    def change(self, name, **fields):
        """Changes the tenant, pool, workload or node of that name."""
        objects = self._holding(name)
        return self._put(objects, name, attrs.evolve(objects[name], **fields))

    def remove(self, name):
        self.observe(self._holding(name).pop(name), None)
        return self

    def bind(self, name, node):
        self.change(name, node=node, waiting=None)

    def watches(self, **fields):
        self.core.observe_watches(attrs.evolve(self.core.observed.watches, **fields))
        return self

    def update(self, name, **fields):
        """Shows a borrower's pod in the watch."""
        old = self.ledger.borrower(name)
        self.observe(old if old.uid else None, attrs.evolve(old, uid=name, **fields))

    def start_all(self):
        for name in [each.name for each in self.ledger.live.values() if not each.ready]:
            self.update(name, bound=True, ready=True)

    def as_released(self):
        """Makes every borrower one of an earlier release, which is not moved to a second node."""
        for name in list(self.ledger.live):
            self.update(name, movable=False)
        return self

    def end_drains(self, *names):
        for name in names or list(self.ledger.drains):
            self.observe(self.ledger.borrower(name), None)

    def think(self, after=0):
        """Lets the core decide, and returns the reasons of the drains that it began."""
        self.now += after
        before = len(self.drains)
        self._reclaim()
        if error := self.lend().error:
            raise error
        self._reclaim()
        return [drain.reason for drain in self.drains[before:]]

    def lend(self):
        step = self.core.lend(self.now, MONDAY_NOON + self.now, self._suffixes)
        self.act(step.actions)
        return step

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

    def send(self, name, after=0):
        """Answers a drain's requests as for a pod that stays, and returns them."""
        self.now += after
        if self.timers.get(name, math.inf) <= self.now:
            del self.timers[name]
            self.act(self.core.timer_fired(name, self.now))
        sent = []
        while due := self.core.next_request(name):
            sent.append(due[0])
            if due[0] is DrainRequest.CHECK:
                self.act(self.core.checked(name, self.now, exists=True))
            else:
                self.act(self.core.deleted(name, self.now))
        return sent

    def store_statuses(self):
        """Shows in the watch what the core last asked to be written."""
        for name, status in list(self.statuses.items()):
            self.change(name, status=unstructure(status))
        return self

    def view(self):
        return self.core.view(self.now, MONDAY_NOON + self.now)

    def lent(self, node=None, workload=None):
        """GPUs of borrowers that are not draining."""
        live = self.ledger.live.values()
        return gpus_of(b for b in live if node in (None, b.node) and workload in (None, b.workload))

    def observe(self, old, new):
        self.act(self.core.observe(old, new, self.now))

    def act(self, todo):
        for action in todo:
            match action:
                case actions.Create(start):
                    self.starts.append(start)
                case actions.Delete(drain):
                    if all(drain.borrower.name != each.borrower.name for each in self.drains):
                        self.drains.append(drain)
                case actions.SetTimer(name, at):
                    self.timers[name] = at
                case actions.SetStatus(statuses, progress):
                    self.statuses, self.progress = statuses, progress
                case actions.Event(_, cause):
                    self.events.append(cause.why)
                case actions.TenantBound(waited):
                    self.waits.append(waited)
                case actions.TenantWaited():
                    self.waited.append(action)

    def _holding(self, name):
        kinds = (self.tenants, self.pools, self.workloads, self.nodes)
        return next(objects for objects in kinds if name in objects)

    def _put(self, objects, name, new):
        old, objects[name] = objects.get(name), new
        self.observe(old, new)
        return self

    def _reclaim(self):
        for _ in range(1000):
            step = self.core.reclaim(self.now)
            self.act(step.actions)
            if step.wake > self.now:
                return
        raise AssertionError("reclaim never comes to rest")
