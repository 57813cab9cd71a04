"""Each pool's nodes and the state of their GPUs, kept up to date node by node."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import attrs

from gpupoold.api.records import RESIZABLE, Node, Toleration
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.cards import hardware
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.selectors import untolerated
from gpupoold.policy.state.ledger import Ledger, NodeInfo
from gpupoold.policy.state.nodes import selects, skip_reason


class GPUs(NamedTuple):
    """Every GPU is in exactly one of these states."""

    tenant: int = 0
    lent: int = 0
    draining: int = 0
    kept: int = 0  # for a waiting tenant
    cooling: int = 0
    free: int = 0
    skipped: int = 0


@attrs.frozen
class PoolNode:
    """A node, as one pool sees it."""

    info: NodeInfo
    gpus: GPUs
    allocatable: int
    skip: str  # why borrowers must leave, if they must
    resting: bool  # after a forced delete
    hardware: Hashable
    crowded: bool  # borrowers hold CPU or memory that a tenant here has grown into

    @property
    def order(self) -> tuple[bool, bool, int, str]:
        """Nodes of one kind are filled in this order."""
        return self.gpus.tenant > 0, not self.gpus.lent, self.gpus.free, self.info.name


@attrs.define(eq=False)
class PoolInventory:
    pool: GPUPool
    sites: dict[str, PoolNode] = attrs.Factory(dict)
    roomy: dict[str, PoolNode] = attrs.Factory(
        dict
    )  # those with GPUs to lend, now or after a drain
    noteworthy: dict[str, PoolNode] = attrs.Factory(dict)  # those with idle GPUs not for lending
    overfull: dict[str, PoolNode] = attrs.Factory(dict)
    elsewhere: dict[str, str] = attrs.Factory(dict)  # selected nodes, with the pool they belong to
    totals: Counter[str] = attrs.Factory(Counter)  # the fields of GPUs, and "allocatable"

    @property
    def gpus(self) -> GPUs:
        return GPUs(*(self.totals[state] for state in GPUs._fields))

    @property
    def idle(self) -> int:
        return self.totals["allocatable"] - self.totals["tenant"]

    @property
    def cap(self) -> int:
        capacity = self.pool.spec.capacity
        share = self.totals["allocatable"] * capacity.max_utilization_pct // 100
        return share if capacity.max_gpus is None else min(share, capacity.max_gpus)

    @property
    def limit(self) -> int:
        """The most that borrowers may hold."""
        usable = self.idle - self.totals["skipped"]
        return max(0, min(self.cap, usable - self.pool.spec.capacity.reserve_gpus))


class Inventory:
    def __init__(self, ledger: Ledger) -> None:
        self.pools: dict[str, PoolInventory] = {}  # in the order in which they are given nodes
        self.version = 0  # grows with each change that could matter to lending
        self._ledger = ledger
        self._touched = ledger.subscribe()
        self._deadlines = Deadlines[str]()
        self._selected: dict[str, tuple[Node, list[tuple[PoolInventory, Hashable]]]] = {}

    @property
    def wake(self) -> float:
        return self._deadlines.next

    def set_pools(self, pools: Iterable[GPUPool]) -> None:
        # An invalid pool comes last, so that a selector that cannot be trusted takes nothing away.
        ordered = sorted(pools, key=lambda pool: (bool(pool.problem), pool.created, pool.name))
        if [(p.uid, p.spec) for p in ordered] == [
            (view.pool.uid, view.pool.spec) for view in self.pools.values()
        ]:
            for pool in ordered:
                self.pools[pool.name].pool = pool
            return
        self.pools = {pool.name: PoolInventory(pool) for pool in ordered}
        self._ledger.gpu_resources |= {pool.spec.resource_name for pool in ordered}
        self._selected.clear()
        self._touched.update(self._ledger.nodes)

    def refresh(self, now: float, most: int | None = None) -> bool:
        """Looks again at the nodes that changed. False if `most` were not all of them."""
        self._touched.update(self._deadlines.due(now))
        for _ in range(min(len(self._touched), most or len(self._touched))):
            self._survey(self._touched.pop(), now)
        return not self._touched

    def _survey(self, name: str, now: float) -> None:
        known, selecting = self._selected.pop(name, (None, []))
        before = [_remove(view, name) for view, _ in selecting]
        info = self._ledger.nodes.get(name)
        node = info.node if info else None
        self.version += node is not known
        if not info or not node:
            return
        if node is not known:
            selecting = [
                (view, hardware(node, view.pool.spec.resource_name))
                for view in self.pools.values()
                if selects(view.pool, node) and _has_gpus(node, view.pool)
            ]
        self._selected[name] = node, selecting
        owners: dict[str, str] = {}
        for view, kind in selecting:
            owner = owners.setdefault(view.pool.spec.resource_name, view.pool.name)
            if owner == view.pool.name:
                site = self._site(view.pool, info, node, kind, now)
                _insert(view, site)
                # Beside a free GPU, any change may have made room for a replica's CPU or memory.
                self.version += site not in before or site.gpus.free > 0
            else:
                view.elsewhere[name] = owner

    def _site(
        self, pool: GPUPool, info: NodeInfo, node: Node, kind: Hashable, now: float
    ) -> PoolNode:
        resource, cooldown = pool.spec.resource_name, pool.spec.preemption.cooldown
        allocatable = node.allocatable.get(resource, 0)
        tenant = min(allocatable, info.tenancy.get(resource, 0))
        lent = sum(b.gpus for b in info.live.values() if b.resource == resource)
        leaving = (*info.draining.values(), *info.stuck.values())
        draining = sum(b.gpus for b in leaving if b.resource == resource)
        unused = max(0, allocatable - tenant - lent - draining)
        skip = skip_reason(pool, node, info.tenants.values()) or _taint(pool, node)
        if resting := now < info.resting_until:
            self._deadlines.set(info.name, info.resting_until)
        if skip or resting:
            gpus = GPUs(tenant, lent, draining, skipped=unused)
        else:
            unreserved = max(0, min(unused, info.unreserved(resource)))
            ends = [t + cooldown for t in info.vacated.get(resource, ()) if t + cooldown > now]
            if ends:
                self._deadlines.set(info.name, min(ends))
            cooling = min(unreserved, len(ends))
            gpus = GPUs(tenant, lent, draining, unused - unreserved, cooling, unreserved - cooling)
        crowded = any(map(info.shortfall, RESIZABLE))
        return PoolNode(info, gpus, allocatable, skip, resting, kind, crowded)


def _has_gpus(node: Node, pool: GPUPool) -> bool:
    # A node that was picked on purpose stays in view without any: its status may have a reason.
    return bool(pool.spec.node_selector) or pool.spec.resource_name in node.allocatable


def _taint(pool: GPUPool, node: Node) -> str:
    tolerations = (Toleration(pool.spec.resource_name, "Exists"), *pool.spec.tolerations)
    taint = untolerated(node, tolerations)
    return f"spec.tolerations does not cover its taint {taint.key}" if taint else ""


def _insert(view: PoolInventory, site: PoolNode) -> None:
    name, gpus = site.info.name, site.gpus
    view.sites[name] = site
    _count(view, site, 1)
    if (gpus.free or gpus.draining) and not (site.skip or site.resting):
        view.roomy[name] = site
    if site.skip or site.resting or gpus.kept or gpus.cooling:
        view.noteworthy[name] = site
    if site.crowded or gpus.tenant + gpus.lent > site.allocatable:
        view.overfull[name] = site


def _remove(view: PoolInventory, name: str) -> PoolNode | None:
    if site := view.sites.pop(name, None):
        _count(view, site, -1)
    for index in (view.roomy, view.noteworthy, view.overfull, view.elsewhere):
        index.pop(name, None)
    return site


def _count(view: PoolInventory, site: PoolNode, sign: int) -> None:
    view.totals["allocatable"] += sign * site.allocatable
    for state, count in zip(GPUs._fields, site.gpus, strict=True):
        if count:
            view.totals[state] += sign * count
