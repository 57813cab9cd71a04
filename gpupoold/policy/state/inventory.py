"""Each pool's nodes, the state of their GPUs, and how many of those may be lent."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import attrs

from gpupoold.api.records import RESIZABLE, Node, Resources, Selector
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.cards import hardware
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.flaps import Flaps
from gpupoold.policy.state.ledger import MAX_GPUS, Ledger, NodeInfo, add
from gpupoold.policy.state.nodes import flavor_of, skip_reason
from gpupoold.policy.state.ownership import Claim, Rival, claims, rank
from gpupoold.policy.state.set_aside import SetAside
from gpupoold.policy.state.yielded import Yielded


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


class Inventory:
    """Follows the ledger, and counts a node again only when it has changed."""

    def __init__(self, ledger: Ledger, set_aside: SetAside, flaps: Flaps, yielded: Yielded) -> None:
        self.pools: dict[str, PoolInventory] = {}  # in the order in which they are given nodes
        self.version = 0  # grows with each change that could matter to lending
        self.deadlines = Deadlines[str]()  # when a node's cooldown, rest or hold ends
        self._ledger = ledger
        self._set_aside = set_aside
        self._flaps, self._yielded = flaps, yielded
        self._assumed_until: dict[PoolInventory, float] = {}
        self._changed = ledger.subscribe()
        self._preempting_flavors: Mapping[str, Selector] = {}
        self._unlent = frozenset[tuple[str, str]]()
        # By node: its record, and the pools that selected it, each with its hardware there.
        self._selected: dict[str, tuple[Node, list[tuple[Claim, Hashable]]]] = {}

    def set_pools(self, pools: Iterable[GPUPool]) -> None:
        ordered = sorted(pools, key=rank)
        known = [(pool.record.uid, pool.spec, rank(pool.record)) for pool in self.pools.values()]
        if [(pool.uid, pool.spec, rank(pool)) for pool in ordered] == known:
            for pool in ordered:
                self.pools[pool.name].record = pool
            return
        self.pools = {pool.name: PoolInventory(pool) for pool in ordered}
        self._ledger.gpu_resources |= {pool.spec.resource_name for pool in ordered}
        self._selected.clear()
        self._changed.update(self._ledger.nodes)

    def set_preempting_flavors(self, flavors: Mapping[str, Selector]) -> None:
        """The nodes of each ResourceFlavor in which Kueue preempts for room."""
        if flavors is not self._preempting_flavors and flavors != self._preempting_flavors:
            self._changed.update(self._ledger.nodes)
        self._preempting_flavors = flavors

    def set_unlent(self, unlent: frozenset[tuple[str, str]]) -> None:
        """The nodes, each with a resource, that kube-scheduler's sample could miss."""
        self._changed.update(node for node, _ in unlent ^ self._unlent)
        self._unlent = unlent

    def assume_gpus(self, pool: PoolInventory, gpus: int, until: float) -> None:
        """Until then, or until a pool is edited, nothing drains for the pool's having fewer."""
        if gpus > pool.allocatable:
            pool.assumed, self._assumed_until[pool] = gpus, until
            self.deadlines.set("", until)

    def recount(self, nodes: Iterable[str]) -> None:
        self._changed.update(nodes)

    def refresh(self, now: float, most: int | None = None) -> bool:
        """Counts up to `most` of the nodes that changed, and says whether that was all."""
        self._changed.update(self.deadlines.due(now))
        for pool, until in list(self._assumed_until.items()):
            if now < until:
                self.deadlines.set("", until)
            else:
                pool.assumed, self.version = 0, self.version + 1
                del self._assumed_until[pool]
        for _ in range(min(len(self._changed), most or len(self._changed))):
            name = self._changed.pop()
            with self._set_aside.guard("node", name, f"node {name}"):  # which is then in no pool
                self._recount(name, now)
        return not self._changed

    def _recount(self, name: str, now: float) -> None:
        known, selecting = self._selected.pop(name, (None, []))
        before = [self.pools[claim.pool.name].remove(name) for claim, _ in selecting]
        info = self._ledger.nodes.get(name)
        node = self._flaps.as_before(info.node, now) if info and info.node else None
        if info and node is not info.node and node == known:
            node = known
        self.version += node is not known
        if not info or not node:
            return
        if node is not known:
            found = claims([pool.record for pool in self.pools.values()], node)
            selecting = [(each, hardware(node, each.pool.spec.resource_name)) for each in found]
        self._selected[name] = node, selecting
        for claim, kind in selecting:
            pool = self.pools[claim.pool.name]
            if claim.owns:
                pool.add(counted := self._count(pool.record, info, node, kind, now))
                # Beside a free GPU, any change may have made room for a replica's CPU or memory.
                self.version += counted not in before or counted.gpus.free > 0
            if claim.rival:
                pool.elsewhere[name] = claim.rival

    def _count(
        self, pool: GPUPool, info: NodeInfo, node: Node, kind: Hashable, now: float
    ) -> PoolNode:
        resource, cooldown = pool.spec.resource_name, pool.spec.preemption.cooldown
        allocatable = node.allocatable.get(resource, 0)
        skip = skip_reason(pool, node, info.tenants.values())
        if allocatable > MAX_GPUS:
            allocatable, skip = 0, skip or Why.TOO_MANY_GPUS(MAX_GPUS)
        flavor = flavor_of(node, self._preempting_flavors) if allocatable and not skip else ""
        if flavor and not pool.spec.preemption.allow_kueue_evictions:
            skip = Why.KUEUE_PREEMPTS(flavor)
        if not skip and (node.name, resource) in self._unlent:
            skip = Why.SAMPLING()
        tenant = min(allocatable, info.tenancy.get(resource, 0))
        lent = sum(b.gpus for b in info.live.values() if b.resource == resource)
        leaving = (*info.draining.values(), *info.stuck.values())
        draining = sum(b.gpus for b in leaving if b.resource == resource)
        unused = max(0, allocatable - tenant - lent - draining)
        if resting := now < info.resting_until:
            self.deadlines.set(node.name, info.resting_until)
        standing = self._flaps.standing(node.name, resource, now)
        self.deadlines.set(node.name, standing.changes_at)
        cools: dict[str, int] = {}
        if skip or resting:
            gpus = GPUs(tenant, lent, draining, skipped=unused)
        else:
            lost = allocatable - (info.node or node).allocatable.get(resource, 0)  # while in doubt
            unreserved = max(0, min(unused, info.unreserved(resource) + lost))
            ends = [t + cooldown for t in info.vacated.get(resource, ()) if t + cooldown > now]
            if ends:
                self.deadlines.set(node.name, min(ends))
            for left_at, amounts in self._yielded.cooling(node.name):
                if left_at + cooldown > now:
                    self.deadlines.set(node.name, left_at + cooldown)
                    add(cools, amounts)
            cooling = unreserved if standing.hold else min(unreserved, len(ends))
            gpus = GPUs(tenant, lent, draining, unused - unreserved, cooling, unreserved - cooling)
        crowded = any(map(info.shortfall, RESIZABLE))
        return PoolNode(
            node.name,
            node,
            info,
            resource,
            gpus,
            allocatable,
            skip,
            resting,
            kind,
            crowded,
            flavor,
            standing.hold,
            standing.in_doubt,
            standing.ready_since,
            cools,
        )
