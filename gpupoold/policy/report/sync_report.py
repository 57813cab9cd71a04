"""What a control plane is told about the cluster: counts, and nothing that names a tenant."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from gpupoold.api.records import Node
from gpupoold.api.start import Size, Workload
from gpupoold.api.sync import MAX_REASON, BorrowerReport, NodeReport, PoolReport, WorkloadReport
from gpupoold.policy.cards import product_of
from gpupoold.policy.lending.availability import Availability
from gpupoold.policy.lending.planner import AWAITING_DRAIN
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.report.sync_message import Capacity, describe, refusal
from gpupoold.policy.state.inventory import PoolInventory, PoolNode

# These holds end with the very sync that is being sent, so the plane should plan without them.
_UNSYNCED = ("Degraded", "Disconnected")


class _Kind(NamedTuple):
    """Nodes that are alike in all this are sized once."""

    hardware: Hashable
    offered: int  # GPUs that borrowers hold, or may once the drains end
    free: int  # the part of that which no borrower holds


class _Offer:
    """What one pool has for borrowers."""

    def __init__(self, view: PoolInventory, availability: Availability) -> None:
        self.pool = view.pool
        self.kinds = Counter[_Kind]()
        self.examples: dict[Hashable, Node] = {}
        held = availability.hold and not _unsynced(availability)
        for site in () if held and availability.drain else view.sites.values():
            if site.info.node and not site.skip:
                free = 0 if held else _free(site, view.pool.spec.resource_name)
                self.kinds[_Kind(site.hardware, site.gpus.lent + free, free)] += 1
                self.examples[site.hardware] = site.info.node
        lent = view.gpus.lent
        reserve = max(0, view.pool.spec.capacity.reserve_gpus - view.gpus.cooling)
        free = sum(kind.free * nodes for kind, nodes in self.kinds.items())
        offered = sum(kind.offered * nodes for kind, nodes in self.kinds.items())
        self.capacity = min(view.limit, offered - min(free, reserve))
        self.free = max(0, self.capacity - lent)


def build_inventory(snapshot: Snapshot, unplaced: Mapping[str, str], sizer: Sizer) -> Capacity:
    running = defaultdict[str, list[BorrowerReport]](list)
    draining = defaultdict[str, list[BorrowerReport]](list)
    for borrower in snapshot.ledger.live.values():
        running[borrower.pool].append(describe(borrower))
    for drain in snapshot.ledger.drains.values():
        if drain.reason:
            draining[drain.borrower.pool].append(describe(drain.borrower, drain.reason))
    views = snapshot.inventory.pools
    offers = {name: _Offer(view, snapshot.availability[name]) for name, view in views.items()}
    pools = tuple(
        PoolReport(
            name,
            offers[name].capacity,
            view.pool.spec.resource_name,
            tuple(map(_node, view.sites.values())),
            tuple(running[name]),
            tuple(draining[name]),
        )
        for name, view in views.items()
    )
    if any(map(_unsynced, snapshot.availability.values())):
        unplaced = {}
    workloads = [
        _fit(wanted.workload, offers, sizer, _reason(snapshot, wanted.workload, unplaced))
        for wanted in snapshot.desired.wanted.values()
    ]
    workloads += [refusal(name, why) for name, why in snapshot.desired.broken.items()]
    return Capacity(pools, tuple(workloads))


def _unsynced(availability: Availability) -> bool:
    return bool(availability.hold and availability.hold.reason in _UNSYNCED)


def _free(site: PoolNode, resource: str) -> int:
    """Free now or once its drains end, and wanted by no tenant."""
    if site.resting:
        return 0
    unreserved = site.info.spare.get(resource, 0) - site.info.softly_reserved(resource)
    return max(0, min(unreserved - site.gpus.cooling, site.gpus.free + site.gpus.draining))


def _node(site: PoolNode) -> NodeReport:
    product = product_of(site.info.node.labels if site.info.node else {})
    idle = site.allocatable - site.gpus.tenant
    return NodeReport(site.info.name, site.allocatable, idle, site.gpus.lent, product)


def _fit(
    workload: Workload, offers: Mapping[str, _Offer], sizer: Sizer, reason: str
) -> WorkloadReport:
    """An estimate by GPUs alone. Where CPU or memory then runs out, the reason says so."""
    capacity = room = 0
    cards, misses = set(), []
    for name, offer in offers.items():
        if workload.pool not in (None, name):
            continue
        gpus = {}
        for hardware, node in offer.examples.items():
            if isinstance(size := sizer.size(workload, offer.pool, node), Size):
                gpus[hardware] = size.gpus
            else:
                misses.append(size)
        if gpus:
            fitting = [
                (k, gpus[k.hardware], n) for k, n in offer.kinds.items() if k.hardware in gpus
            ]
            least = min(gpus.values())
            capacity += min(offer.capacity // least, sum(k.offered // g * n for k, g, n in fitting))
            room += min(offer.free // least, sum(k.free // g * n for k, g, n in fitting))
            cards.add(least)
    if misses and not cards:  # else nobody would learn why this cluster is assigned none
        reason = reason or str(min(misses, key=lambda miss: miss.distance).cause)
    return WorkloadReport(
        workload.name,
        capacity=capacity,
        room=room,
        gpus=min(cards, default=1),
        reason=reason[:MAX_REASON],
    )


def _reason(snapshot: Snapshot, workload: Workload, unplaced: Mapping[str, str]) -> str:
    reason = unplaced.get(workload.name, "")
    if reason == AWAITING_DRAIN:
        return ""  # it has a place: to move it now would waste the drain
    stable = snapshot.desired.wanted[workload.name].stable
    if reason and any(each and snapshot.health.failures(each) for each in (workload, stable)):
        # The planner's words would quote the engine, which can quote a prompt.
        return "its replicas fail here; the pool's events say why"
    return reason
