"""Chooses nodes for jobs as a bin-packing scheduler would, and keeps count of what is on them.

A job gets nodes once all of its pods would fit but for borrowers. Until then it is queued, and
later jobs that fit go ahead of it. Which borrowers leave for it is the core's decision.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import attrs

from gpupoold.api.records import Node
from gpupoold.history.records import Job


class Size(NamedTuple):
    gpus: int
    cpu: int
    memory: int

    def plus(self, other: "Size", sign: int = 1) -> "Size":
        gpus, cpu, memory = other
        return Size(self.gpus + sign * gpus, self.cpu + sign * cpu, self.memory + sign * memory)

    def holds(self, other: "Size") -> bool:
        return self.gpus >= other.gpus and self.cpu >= other.cpu and self.memory >= other.memory


NOTHING = Size(0, 0, 0)


@attrs.define(eq=False)
class Host:
    """A node, with what is on it. It outlasts the node, since tenants may."""

    name: str
    node: Node | None = None
    resource: str = ""  # under which it offers GPUs
    allocatable: Size = NOTHING
    promised: Size = NOTHING  # to tenants, bound or not
    used: Size = NOTHING  # by bound tenants, and borrowers
    tenant: int = 0  # GPUs, as are the next two
    lent: int = 0
    draining: int = 0

    def has_idle(self, size: Size) -> bool:
        return self.allocatable.holds(self.promised.plus(size))

    def has_free(self, size: Size) -> bool:
        return self.allocatable.holds(self.used.plus(size))


class _GPUs(NamedTuple):
    """Those of a node that no tenant has been promised."""

    idle: int
    free: int
    free_after_drains: int


Placement = list[tuple[Host, Size]]


class Scheduler:
    def __init__(self, nodes: Collection[Size]) -> None:
        """`nodes` are all that the cluster will ever have."""
        self.hosts: dict[str, Host] = {}
        self._nodes = nodes
        self._alike = defaultdict[_GPUs, dict[Host, None]](dict)  # the last to change comes last
        self._filed: dict[Host, _GPUs] = {}
        self._queues: dict[tuple[object, ...], deque[Job]] = {}  # of jobs that ask for the same
        self._pods: dict[Size, list[Size]] = {}

    @property
    def queued(self) -> int:
        return sum(map(len, self._queues.values()))

    def changed(self, host: Host) -> None:
        if before := self._filed.pop(host, None):
            del self._alike[before][host]
            if not self._alike[before]:
                del self._alike[before]
        idle = host.allocatable.gpus - host.promised.gpus
        if idle > 0 and host.node and host.node.ready and not host.node.cordoned:
            left = idle - host.lent
            self._filed[host] = now = _GPUs(idle, left - host.draining, left)
            self._alike[now][host] = None

    def pods_of(self, job: Job) -> list[Size]:
        """As few as the nodes allow. There are none if it would not fit even an empty cluster."""
        whole = Size(job.gpus, job.cpu, job.memory)
        if job.node:
            return [whole]
        if whole not in self._pods:
            self._pods[whole] = _split(whole, self._nodes)
        return self._pods[whole]

    def submit(self, job: Job) -> Placement | None:
        """Its nodes, if it need not queue."""
        key = job.gpus, job.cpu, job.memory, job.node
        if key not in self._queues and (placement := self._place(job)):
            return placement
        self._queues.setdefault(key, deque()).append(job)
        return None

    def dequeue(self) -> Iterator[tuple[Job, Placement]]:
        """The queued jobs that fit by now, oldest first."""
        untried = dict(self._queues)
        while untried:
            key, queue = min(untried.items(), key=lambda each: each[1][0].start)
            if placement := self._place(queue[0]):
                yield queue.popleft(), placement
            if not (placement and queue):
                del untried[key]
            if not queue:
                del self._queues[key]

    def promise(self, host: Host, size: Size, sign: int = 1) -> None:
        host.promised = host.promised.plus(size, sign)
        self.changed(host)

    def _place(self, job: Job) -> Placement | None:
        pods, placement = self.pods_of(job), Placement()
        if len(pods) > 1 and self._slots(pods[0].gpus) < len(pods) - 1:
            return None
        for size in pods:
            host = self.hosts.get(job.node) if job.node else self._best(size)
            if not (host and host.has_idle(size)):
                for each in placement:
                    self.promise(*each, -1)
                return None
            self.promise(host, size)
            placement.append((host, size))
        return placement

    def _slots(self, gpus: int) -> int:
        return sum(each.idle // gpus * len(hosts) for each, hosts in self._alike.items())

    def _best(self, size: Size) -> Host | None:
        gpus = size.gpus

        def rank(each: _GPUs) -> tuple[bool, bool, int, int]:
            # 1. free room  2. room that is being freed  3. the tightest fit  4. the fewest victims
            return each.free < gpus, each.free_after_drains < gpus, each.idle, -each.free

        for kind in sorted((each for each in self._alike if each.idle >= gpus), key=rank):
            for host in reversed(self._alike[kind]):  # which has the newest borrowers
                if host.has_idle(size):
                    return host
        return None


def _split(job: Size, nodes: Collection[Size]) -> list[Size]:
    def part(gpus: int) -> Size:
        return Size(gpus, job.cpu * gpus // job.gpus, job.memory * gpus // job.gpus)

    for each in sorted({min(node.gpus, job.gpus) for node in nodes if node.gpus}, reverse=True):
        whole, rest = divmod(job.gpus, each)
        slots = sum(node.gpus // each for node in nodes if node.holds(part(each)))
        if slots >= math.ceil(job.gpus / each):
            return [part(each)] * whole + [part(rest)] * bool(rest)
    return []
