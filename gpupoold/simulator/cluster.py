"""Plays the API server and the kubelets: shows the core each pod and node, and does as it asks."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.priority_classes import PRIORITY_CLASSES
from gpupoold.api.records import (
    Borrower,
    Node,
    Requirement,
    Resources,
    Shape,
    Tenant,
    Toleration,
    Waiting,
)
from gpupoold.history.records import Job
from gpupoold.policy.actions import Action, Create, Delete
from gpupoold.policy.observed import Record
from gpupoold.policy.settings import OperatorSettings
from gpupoold.policy.state.ledger import Drain
from gpupoold.simulator.core import SimulatedCore
from gpupoold.simulator.scenario import NAMESPACE, Scenario
from gpupoold.simulator.scheduler import NOTHING, Host, Placement, Scheduler, Size
from gpupoold.simulator.tally import Tally

_REFUSED = Waiting(preempts=False, verdict="Unschedulable")
_BRIEF = 300  # seconds in the queue, such as behind a job that a drain has made late


@attrs.frozen
class Delays:
    start: float  # from a borrower's creation until it is ready
    drain: float  # from its delete until it is gone, unless its grace period is shorter


@attrs.define(eq=False)
class _Run:
    """A job that has its nodes."""

    job: Job
    since: float
    pods: list["_Pod"] = attrs.Factory(list)
    unbound: int = 0


@attrs.define(eq=False)
class _Pod:
    run: _Run
    host: Host
    size: Size
    shown: Tenant | None = None


class Cluster:
    def __init__(
        self,
        scenario: Scenario,
        settings: OperatorSettings,
        delays: Delays,
        nodes: list[Node],
        start: float,
    ) -> None:
        """`nodes` are all that it will ever have."""
        self.now, self.core = start, SimulatedCore(NAMESPACE, settings)
        self.tally = Tally(self.core, start)
        self._delays = delays
        self._resource_of = scenario.resource_of
        self.scheduler = Scheduler([_size(n.allocatable, self._resource_of(n)) for n in nodes])
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._suffixes = map(str, self._numbers)
        self._unbound = defaultdict[Host, list[_Pod]](list)
        self._borrowers: dict[str, Borrower] = {}
        self._draining = set[str]()
        self._wake = -math.inf
        self.core.observed.set_aside.on_error = _reraise
        for record in list[Record]([*PRIORITY_CLASSES, *scenario.pools, *scenario.workloads]):
            self._show(None, record)
        self.core.take_over(start)

    def at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time, next(self._numbers), event))

    def run_before(self, time: float) -> None:
        while (due := min(self._wake, self._timers[0][0] if self._timers else math.inf)) < time:
            self._go_to(due)

    def _go_to(self, time: float) -> None:
        if time > self.now:
            self.tally.advance(time)
            self.now = time
        while self._timers and self._timers[0][0] <= self.now:
            heapq.heappop(self._timers)[2]()
        while (reclaim := self.core.reclaim(self.now)).actions or reclaim.wake <= self.now:
            self._act(reclaim.actions)
        plan = self.core.lend(self.now, self.now, self._suffixes)
        if plan.error:
            raise plan.error
        self._act(plan.actions)
        self._wake = self.now if plan.actions else min(reclaim.wake, plan.wake)

    # Nodes.

    def set_node(self, name: str, node: Node | None) -> None:
        host = self.scheduler.hosts.setdefault(name, Host(name))
        if not node and (info := self.core.ledger.nodes.get(name)):
            for borrower in [*info.live, *info.draining]:
                self._borrower_gone(borrower)
        self._show(host.node, node)
        self._count(host, -1)
        host.node, host.resource = node, self._resource_of(node) if node else host.resource
        host.allocatable = _size(node.allocatable, host.resource) if node else NOTHING
        self._count(host, 1)
        self._room_freed(host)
        self._dequeue()

    def _count(self, host: Host, sign: int) -> None:
        self.tally.total += sign * host.allocatable.gpus
        self.tally.tenant += sign * min(host.tenant, host.allocatable.gpus)

    # Tenants.

    def submit(self, job: Job) -> None:
        if placement := self.scheduler.submit(job):
            self._begin(job, placement)

    def _dequeue(self) -> None:
        for job, placement in self.scheduler.dequeue():
            self.tally.queued += self.now - job.start > _BRIEF
            self._begin(job, placement)

    def _begin(self, job: Job, placement: Placement) -> None:
        run = _Run(job, self.now, unbound=len(placement))
        if job.node:  # the history says when it ended, and the next one there counts on that
            self.at(max(self.now, job.start + job.duration), partial(self._end, run))
        for host, size in placement:
            run.pods.append(pod := _Pod(run, host, size))
            if host.has_free(size):
                self._bind(pod)
            else:
                self._unbound[host].append(pod)
                self._show_tenant(pod, _shape(host.resource, size, host.name), waiting=_REFUSED)

    def _bind(self, pod: _Pod) -> None:
        host, run = pod.host, pod.run
        self._hold(pod, 1)
        self._show_tenant(pod, _shape(host.resource, pod.size), node=host.name)
        run.unbound -= 1
        if not run.unbound:
            if self.now > run.since:
                self.tally.waits.append(self.now - run.since)
            if not run.job.node:
                self.at(self.now + run.job.duration, partial(self._end, run))

    def _end(self, run: _Run) -> None:
        for pod in run.pods:
            if pod in self._unbound[pod.host]:
                self._unbound[pod.host].remove(pod)
            else:
                self._hold(pod, -1)
            self._show(pod.shown, None)
            self.scheduler.promise(pod.host, pod.size, -1)
            self._room_freed(pod.host)
        run.pods.clear()
        self._dequeue()

    def _hold(self, pod: _Pod, sign: int) -> None:
        self._count(host := pod.host, -1)
        host.used, host.tenant = host.used.plus(pod.size, sign), host.tenant + sign * pod.size.gpus
        self._count(host, 1)

    def _room_freed(self, host: Host) -> None:
        self.scheduler.changed(host)
        for pod in list(self._unbound[host]):
            if host.has_free(pod.size):
                self._unbound[host].remove(pod)
                self._bind(pod)

    def _show_tenant(
        self, pod: _Pod, shape: Shape, node: str = "", waiting: Waiting | None = None
    ) -> None:
        name = pod.shown.name if pod.shown else f"tenant-{next(self._numbers)}"
        old, pod.shown = pod.shown, Tenant(name, name, shape, node, waiting=waiting)
        self._show(old, pod.shown)

    # Borrowers.

    def _act(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Create):
                self._create(self.core.ledger.live[action.start.name])
            elif isinstance(action, Delete):
                self._delete(action.drain)

    def _create(self, planned: Borrower) -> None:
        name, host = planned.name, self.scheduler.hosts[planned.node]
        self._show_borrower(attrs.evolve(planned, uid=name, bound=True))
        self._lend(host, planned, 1)
        self.scheduler.changed(host)
        self.tally.starts[planned.workload] += 1
        self.at(self.now + self._delays.start, partial(self._ready, name))

    def _ready(self, name: str) -> None:
        if (borrower := self._borrowers.get(name)) and name not in self._draining:
            self._show_borrower(attrs.evolve(borrower, ready=True, ready_since=self.now))
            self.tally.serving += borrower.gpus

    def _delete(self, drain: Drain) -> None:
        if (name := drain.borrower.name) in self._draining:
            return
        self._stop_serving(borrower := self._borrowers[name])
        self.core.deleted(name, self.now)
        self.tally.reclaims += drain.reason is DrainReason.TENANT_RECLAIM
        gone = self.now + min(self._delays.drain, borrower.grace)
        self.at(gone, partial(self._borrower_gone, name))

    def _stop_serving(self, borrower: Borrower) -> None:
        host = self.scheduler.hosts[borrower.node]
        self._draining.add(borrower.name)
        host.lent, host.draining = host.lent - borrower.gpus, host.draining + borrower.gpus
        self.scheduler.changed(host)
        self.tally.serving -= borrower.gpus * borrower.ready

    def _borrower_gone(self, name: str) -> None:
        if not (borrower := self._borrowers.pop(name, None)):
            return  # with its node
        if name not in self._draining:
            self._stop_serving(borrower)
        self._draining.remove(name)
        host = self.scheduler.hosts[borrower.node]
        host.lent, host.draining = host.lent + borrower.gpus, host.draining - borrower.gpus
        self._lend(host, borrower, -1)
        self._show(borrower, None)
        self._room_freed(host)

    def _lend(self, host: Host, borrower: Borrower, sign: int) -> None:
        host.used = host.used.plus(_size(borrower.shape.requests, borrower.resource), sign)
        host.lent += sign * borrower.gpus
        self.tally.lent += sign * borrower.gpus

    def _show_borrower(self, borrower: Borrower) -> None:
        old, self._borrowers[borrower.name] = self._borrowers.get(borrower.name), borrower
        self._show(old, borrower)

    def _show(self, old: Record | None, new: Record | None) -> None:
        self._act(self.core.observe(old, new, self.now))


def _size(amounts: Resources, resource: str) -> Size:
    return Size(amounts.get(resource, 0), amounts.get("cpu", 0), amounts.get("memory", 0))


@lru_cache(maxsize=4096)
def _shape(resource: str, size: Size, awaited_node: str = "") -> Shape:
    amounts = {"pods": 1, resource: size.gpus, "cpu": size.cpu, "memory": size.memory}
    requests = {name: amount for name, amount in amounts.items() if amount}
    if not awaited_node:
        return Shape(requests)
    pin = Requirement("metadata.name", "In", (awaited_node,))
    return Shape(requests, node_selector=(pin,), tolerations=(Toleration(operator="Exists"),))


def _reraise(_name: str, error: Exception) -> None:
    """The operator sets an object aside and goes on, but a result made that way would be wrong."""
    raise error
