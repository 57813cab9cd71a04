"""One pool's nodes, the state of their GPUs, and how many of those may be lent."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import attrs

from gpupoold.api.records import Node, Resources
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.reasons import Cause
from gpupoold.policy.state.node_info import NodeInfo, add
from gpupoold.policy.state.ownership import Rival


class GPUs(NamedTuple):
    """Every GPU is in exactly one of these states."""

    tenant: int = 0
    lent: int = 0
    draining: int = 0
    kept: int = 0  # for a waiting tenant
    cooling: int = 0  # after a tenant, or a fault of their node
    free: int = 0
    skipped: int = 0


@attrs.frozen
class PoolNode:
    """A node, as one pool sees it."""

    name: str
    record: Node = attrs.field(eq=False)
    info: NodeInfo
    resource: str  # that the pool lends
    gpus: GPUs
    allocatable: int
    skip: Cause | None  # why borrowers must leave it
    resting: bool  # after a forced delete
    hardware: Hashable
    crowded: bool  # borrowers hold CPU or memory that a resized tenant needs
    preempting_flavor: str  # in which Kueue may evict a tenant here, unless it is skipped anyway
    hold: Cause | None  # why it gets no new borrower, during a fault or after one
    in_doubt: bool  # it has a fault, and is counted as it was before
    ready_since: float
    cooling: Resources  # all but GPUs

    def lendable(self, resource: str, *, after_drains: bool) -> int:
        """What new borrowers may take here. It is negative if tenants are owed some."""
        cooling = self.gpus.cooling if resource == self.resource else self.cooling.get(resource, 0)
        room = self.info.unreserved(resource) - cooling
        return room + self.info.being_drained(resource) if after_drains else room


class PoolInventory:
    def __init__(self, record: GPUPool) -> None:
        self.record, self.name, self.spec = record, record.name, record.spec
        self.nodes: dict[str, PoolNode] = {}
        # Indexes of those, so that no plan has to visit them all.
        self.with_room: dict[str, PoolNode] = {}  # GPUs to lend, now or after a drain
        self.withheld: dict[str, PoolNode] = {}  # idle GPUs that are not for lending
        self.overfull: dict[str, PoolNode] = {}
        self.preempting: dict[str, PoolNode] = {}  # in such a flavor of Kueue's
        self.elsewhere: dict[str, Rival] = {}  # selected nodes that another pool has
        self.allocatable = 0
        self.assumed = 0  # the GPUs that an earlier leader counted, while they may yet be back
        self._totals = Counter[str]()
        self._in_doubt = Counter[str]()  # the part of those that is on nodes in doubt

    @property
    def gpus(self) -> GPUs:
        return GPUs(**self._totals)

    @property
    def idle(self) -> int:
        return self.allocatable - self._totals["tenant"]

    @property
    def in_doubt(self) -> bool:
        return self.assumed > self.allocatable or any(self._in_doubt.values())

    @property
    def cap(self) -> int:
        return self._cap(max(self.allocatable, self.assumed))

    def _cap(self, gpus: int) -> int:
        capacity = self.spec.capacity
        share = gpus * capacity.max_utilization_pct // 100
        return share if capacity.max_gpus is None else min(share, capacity.max_gpus)

    @property
    def limit(self) -> int:
        """The most GPUs that borrowers may hold."""
        usable = self.idle - self._totals["skipped"] + max(0, self.assumed - self.allocatable)
        return max(0, min(self.cap, usable - self.spec.capacity.reserve_gpus))

    def lendable(self, *, after_drains: bool = False, strays: int = 0, unusable: int = 0) -> int:
        """How many more GPUs the cap and the reserve let it lend. It may be negative.

        `strays` are the GPUs of its borrowers on nodes that have left it, which still count.
        `unusable` are free or draining GPUs that the caller knows cannot be lent.
        """
        gpus = self.gpus
        under_limit = min(self.limit, self.cap - strays) - gpus.lent - gpus.draining
        beyond_reserve = gpus.free + gpus.cooling - unusable - self.spec.capacity.reserve_gpus
        if self.in_doubt and not after_drains:  # a start must be right if those nodes are lost, too
            doubt = self._in_doubt
            lent = gpus.lent + gpus.draining - doubt["lent"] - doubt["draining"]
            cap = self._cap(self.allocatable - doubt["allocatable"])
            under_limit = min(under_limit, cap - strays - lent)
            beyond_reserve -= doubt["cooling"]
        return min(under_limit, beyond_reserve) + gpus.draining * after_drains

    def add(self, node: PoolNode) -> None:
        name, gpus = node.name, node.gpus
        self.nodes[name] = node
        self._count(node, 1)
        if (gpus.free or gpus.draining) and not (node.skip or node.resting or node.hold):
            self.with_room[name] = node
        if node.skip or node.resting or node.hold or node.cooling or gpus.kept or gpus.cooling:
            self.withheld[name] = node
        if node.crowded or gpus.tenant + gpus.lent > node.allocatable:
            self.overfull[name] = node
        if node.preempting_flavor:
            self.preempting[name] = node

    def remove(self, name: str) -> PoolNode | None:
        if node := self.nodes.pop(name, None):
            self._count(node, -1)
        for index in (
            self.with_room,
            self.withheld,
            self.overfull,
            self.preempting,
            self.elsewhere,
        ):
            index.pop(name, None)
        return node

    def _count(self, node: PoolNode, sign: int) -> None:
        self.allocatable += sign * node.allocatable
        for state, count in zip(GPUs._fields, node.gpus, strict=True):
            if count:
                self._totals[state] += sign * count
        if node.in_doubt:
            add(self._in_doubt, {**node.gpus._asdict(), "allocatable": node.allocatable}, sign)
