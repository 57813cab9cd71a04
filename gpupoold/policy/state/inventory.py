"""Gives each node to its pools, and works out the state of its GPUs there."""

from collections.abc import Hashable, Iterable, Mapping

from gpupoold.api.names import is_device_resource
from gpupoold.api.records import RESIZABLE, Node, Selector, gpus_of
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.cards import hardware
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.flaps import Flaps
from gpupoold.policy.state.ledger import MAX_GPUS, Ledger
from gpupoold.policy.state.node_info import NodeInfo, add
from gpupoold.policy.state.nodes import flavor_of, skip_reason
from gpupoold.policy.state.ownership import Claim, claims, rank
from gpupoold.policy.state.pool_inventory import GPUs, PoolInventory, PoolNode
from gpupoold.policy.state.set_aside import SetAside
from gpupoold.policy.state.two_ways import lent_by_earlier, other_way
from gpupoold.policy.state.yielded import Yielded

_NO_NODE = ""  # the key of a deadline that is a pool's


class Inventory:
    """Follows the ledger, and counts a node again only when it has changed."""

    def __init__(self, ledger: Ledger, set_aside: SetAside, flaps: Flaps, yielded: Yielded) -> None:
        self.pools: dict[str, PoolInventory] = {}  # in the order in which they are given nodes
        self.version = 0  # grows with each change that could matter to lending
        self.deadlines = Deadlines[str]()  # when a node's cooldown, rest or hold ends
        # Nodes with a borrower that its pool may have no place for there, or that has lost a card.
        self.misplacing = set[str]()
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
        self._ledger.gpu_resources |= {pool.spec.resource for pool in ordered}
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
            self.deadlines.set(_NO_NODE, until)

    def recount(self, nodes: Iterable[str]) -> None:
        self._changed.update(nodes)

    def refresh(self, now: float, most: int | None = None) -> bool:
        """Counts up to `most` of the nodes that changed, and says whether that was all."""
        self._changed.update(self.deadlines.due(now))
        for pool, until in list(self._assumed_until.items()):
            if now < until:
                self.deadlines.set(_NO_NODE, until)
            else:
                pool.assumed, self.version = 0, self.version + 1
                del self._assumed_until[pool]
        for _ in range(min(len(self._changed), most or len(self._changed))):
            name = self._changed.pop()
            with self._set_aside.guard("node", name, f"node {name}"):  # which is then in no pool
                self.misplacing.add(name)
                self._recount(name, now)
                if not self._misplaces(name):
                    self.misplacing.remove(name)
        return not self._changed

    def _misplaces(self, name: str) -> bool:
        if not (info := self._ledger.nodes.get(name)):
            return False
        for pool_name, resource in {(each.pool, each.resource) for each in info.live.values()}:
            node = pool.nodes.get(name) if (pool := self.pools.get(pool_name)) else None
            if not node or node.skip or node.resource != resource:
                return True
            if is_device_resource(resource) and info.holdings.lost:
                return True
        return False

    def _recount(self, name: str, now: float) -> None:
        known, selecting = self._selected.pop(name, (None, []))
        before = [self.pools[claim.pool.name].remove(name) for claim, _ in selecting]
        info = self._ledger.nodes.get(name)
        node = self._flaps.as_before(info.node, now) if info and info.node else None
        if info and node is not info.node and node == known:
            node = known  # a fault is hidden by a new copy each time, which is no change
        self.version += node is not known
        if not info or not node:
            return
        if node is not known:
            found = claims([pool.record for pool in self.pools.values()], node)
            selecting = [(each, hardware(node, each.pool.spec.resource)) for each in found]
        self._selected[name] = node, selecting
        owners = [claim.pool for claim, _ in selecting if claim.owns]
        for claim, kind in selecting:
            pool = self.pools[claim.pool.name]
            if claim.owns:
                taken = lent_by_earlier(pool.record, owners, info)
                pool.add(counted := self._count(pool.record, info, node, kind, taken, now))
                # Beside a free or shared GPU, any change may have made room for CPU or memory.
                has_room = counted.gpus.free or any(each.share for each in info.live.values())
                self.version += counted not in before or bool(has_room)
            if claim.rival:
                pool.elsewhere[name] = claim.rival

    def _count(
        self,
        pool: GPUPool,
        info: NodeInfo,
        node: Node,
        kind: Hashable,
        taken: Cause | None,
        now: float,
    ) -> PoolNode:
        """`node` is as it was before any passing fault, and `info.node` as it is."""
        resource = pool.spec.resource
        allocatable = node.allocatable.get(resource, 0)
        skip, flavor = (taken, "") if taken else self._why_skipped(pool, info, node)
        if allocatable > MAX_GPUS:
            allocatable = 0
        tenant = min(allocatable, info.tenants_hold(resource))
        lent = gpus_of(b for b in info.live.values() if b.resource == resource)
        borrowers = *info.live.values(), *info.draining.values(), *info.stuck.values()
        draining = gpus_of(b for b in borrowers if b.resource == resource) - lent
        draining += info.left_behind(resource)
        unused = max(0, allocatable - tenant - lent - draining)
        if resting := now < info.resting_until:
            self.deadlines.set(node.name, info.resting_until)
        standing = self._flaps.standing(node.name, resource, now)
        self.deadlines.set(node.name, standing.changes_at)
        cooling: dict[str, int] = {}
        if skip or resting:
            gpus = GPUs(tenant, lent, draining, skipped=unused)
        else:
            lost = allocatable - (info.node or node).allocatable.get(resource, 0)  # while in doubt
            unreserved = max(0, min(unused, info.unreserved(resource) + lost))
            cooling = self._cooling(pool, info, now)
            vacated = cooling.pop(resource, 0)
            free = 0 if standing.hold else max(0, unreserved - vacated)
            gpus = GPUs(tenant, lent, draining, unused - unreserved, unreserved - free, free)
        return PoolNode(
            name=node.name,
            record=node,
            info=info,
            resource=resource,
            gpus=gpus,
            allocatable=allocatable,
            skip=skip,
            resting=resting,
            hardware=kind,
            crowded=any(map(info.shortfall, RESIZABLE)),
            preempting_flavor=flavor,
            hold=standing.hold,
            in_doubt=standing.in_doubt,
            ready_since=standing.ready_since,
            cooling=cooling,
        )

    def _why_skipped(self, pool: GPUPool, info: NodeInfo, node: Node) -> tuple[Cause | None, str]:
        """With the flavor in which Kueue may evict a tenant there, if no other cause is first."""
        resource = pool.spec.resource
        allocatable = node.allocatable.get(resource, 0)
        skip = skip_reason(pool, node, info.tenants.values())
        if skip := skip or other_way(resource, node, info, self._ledger.catalog):
            return skip, ""
        if allocatable > MAX_GPUS:
            return Why.TOO_MANY_GPUS(MAX_GPUS), ""
        flavor = flavor_of(node, self._preempting_flavors) if allocatable else ""
        if flavor and not pool.spec.preemption.allow_kueue_evictions:
            return Why.KUEUE_PREEMPTS(flavor), flavor
        return Why.SAMPLING() if (node.name, resource) in self._unlent else None, flavor

    def _cooling(self, pool: GPUPool, info: NodeInfo, now: float) -> dict[str, int]:
        """What tenants have left within the pool's cooldown."""
        resource, cooling = pool.spec.resource, dict[str, int]()
        gpus = ((left_at, {resource: 1}) for left_at in info.vacated.get(resource, ()))
        for left_at, amounts in (*gpus, *self._yielded.cooling(info.name)):
            if (ends := left_at + pool.spec.preemption.cooldown) > now:
                self.deadlines.set(info.name, ends)
                add(cooling, amounts)
        return cooling
