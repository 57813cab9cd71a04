"""The status of each GPUPool."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping

from gpupoold.api.names import Connection
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.serving import Serving
from gpupoold.api.resources.status import Condition, NodeNote, ObjectNote, PoolStatus, TenantNote
from gpupoold.policy.actions import Progress
from gpupoold.policy.lending.availability import paused
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reclaim.states import WaitingTenant
from gpupoold.policy.report.conditions import condition, wrong_namespace
from gpupoold.policy.report.gpus import held, nodes_with_pending, pool_gpus
from gpupoold.policy.report.overlap import lost_nodes
from gpupoold.policy.report.preemption_safe import preemption_safe
from gpupoold.policy.report.progress import EXPECTED, stalled_among
from gpupoold.policy.report.serving import models_of
from gpupoold.policy.report.tenants import PUT_OFF, describe_wait
from gpupoold.policy.report.warm import prefetch_condition, warm_nodes
from gpupoold.policy.state.errors import ReplicaError
from gpupoold.policy.state.pool_inventory import PoolInventory, PoolNode
from gpupoold.settings.units import format_time

_NODES, _TENANTS, _OBJECTS = 50, 20, 20  # the most that a status lists


def pool_statuses(
    snapshot: Snapshot, progress: Mapping[str, Progress], serving: Mapping[str, Serving]
) -> dict[str, PoolStatus]:
    """By UID."""
    namespace = snapshot.resources.namespace
    replicas, borrowers = snapshot.ledger.replicas, Counter[str]()
    for borrower, count in replicas.kinds():
        borrowers[borrower.pool_uid] += count
    borrowers.subtract(each.pool_uid for each in replicas.unsettled.values() if not each.uid)
    waiting = [t for t in snapshot.waiting if t.placement or t.state in PUT_OFF]
    pending = nodes_with_pending(snapshot.ledger)
    return {
        uid: PoolStatus(each.generation, "Inactive", conditions=(wrong_namespace(namespace),))
        for uid, each in snapshot.resources.by_uid.items()
        if isinstance(each, GPUPool) and each.namespace != namespace
    } | {
        pool.record.uid: _status(
            snapshot,
            pool,
            pool_gpus(pool, pending),
            borrowers[pool.record.uid],
            waiting,
            progress,
            serving,
        )
        for pool in snapshot.pools.values()
    }


def _status(
    snapshot: Snapshot,
    pool: PoolInventory,
    states: dict[str, int],
    borrowers: int,
    waiting: list[WaitingTenant],
    progress: Mapping[str, Progress],
    serving: Mapping[str, Serving],
) -> PoolStatus:
    gpus, availability, sync = pool.gpus, snapshot.availability[pool.name], snapshot.sync
    if pool.record.problem:
        phase = "Invalid"
    elif availability.drain:
        phase = "Draining" if gpus.lent + gpus.draining else "Inactive"
    else:
        phase = "Active"
    tenants = (
        each
        for each in waiting
        if each.state in PUT_OFF
        or not pool.nodes.keys().isdisjoint({*each.placement, *each.other_room})
    )
    # Those with room come first, so that a backlog does not hide them.
    first = heapq.nsmallest(_TENANTS, tenants, lambda t: (not t.placement, t.demand.name))
    set_aside = heapq.nsmallest(_OBJECTS, snapshot.set_aside.notes(), lambda note: note.name)
    return PoolStatus(
        observed_generation=pool.record.generation,
        phase=phase,
        gpus=pool.allocatable,
        idle=pool.idle,
        lent=held(states),
        pending=states["pending"],
        workloads=borrowers,
        limit=pool.limit,
        cooling=gpus.cooling,
        kept=gpus.kept,
        skipped=gpus.skipped,
        next_schedule_change=_time(availability.next_change),
        connection=(sync.connection if sync else Connection.CONNECTED).value,
        last_sync_time=_time(sync.last_sync) if sync else None,
        awaiting_sync_since=_time(sync.waiting_since) if sync else None,
        nodes=tuple(_node_notes(pool)),
        tenants=tuple(TenantNote(each.demand.name, describe_wait(each)) for each in first),
        warm=warm_nodes(snapshot, pool),
        set_aside=tuple(ObjectNote(each.name, str(each.cause)) for each in set_aside) or None,
        models=models_of(snapshot, pool, serving),
        conditions=(
            _ready(snapshot, pool),
            _lending(snapshot, pool, states, progress),
            _nodes_owned(pool),
            _tenants_visible(snapshot),
            preemption_safe(snapshot, pool),
            *prefetch_condition(snapshot, pool),
            *_sync_conditions(snapshot),
            *_pause_condition(pool.record, snapshot.wall),
        ),
    )


def _time(moment: float | None) -> str | None:
    return format_time(moment) if moment else None


def _ready(snapshot: Snapshot, pool: PoolInventory) -> Condition:
    blocked = snapshot.availability[pool.name].blocked
    if blocked and blocked.why not in EXPECTED:
        return condition("Ready", False, blocked.why.reason, blocked)
    return condition("Ready", True, "Valid", "the pool is served")


def _lending(
    snapshot: Snapshot,
    pool: PoolInventory,
    states: dict[str, int],
    progress: Mapping[str, Progress],
) -> Condition:
    reason, message = _next_obstacle(snapshot, pool)
    if reason == "NoDemand":
        reason, message = _unmet_demand(snapshot, pool, progress) or (reason, message)
    if not snapshot.availability[pool.name].blocked:
        if failure := _failure(snapshot, pool, states, progress):
            reason, message = failure.reason, f"workload {failure.borrower.workload}: {failure}"
        elif pending := states["pending"]:
            reason, message = "Pending", f"{pending} GPUs wait for their borrowers to be bound"
    return condition("Lending", states["lent"] > 0, reason, message)


def _failure(
    snapshot: Snapshot,
    pool: PoolInventory,
    states: dict[str, int],
    progress: Mapping[str, Progress],
) -> ReplicaError | None:
    """GPUs that failing replicas hold or leave unused are not lent as the owner meant."""
    for _, each in sorted(progress.items()):
        failure = each.failure if each.ready < each.desired else None
        if failure and failure.borrower.pool == pool.name:
            return failure
    # A workload tells of one failure, which may be in another pool.
    here = (b for b in snapshot.ledger.replicas.unsettled.values() if b.pool == pool.name)
    return stalled_among(snapshot, here) if states["pending"] else None


def _unmet_demand(
    snapshot: Snapshot, pool: PoolInventory, progress: Mapping[str, Progress]
) -> tuple[str, str] | None:
    desired = snapshot.desired
    here = [n for n, each in desired.wanted.items() if each.workload.pool in (None, pool.name)]
    if name := min(snapshot.unplaced.keys() & here, default=None):
        return "WorkloadUnplaced", f"workload {name}: {snapshot.unplaced[name]}"
    if name := min(desired.broken, default=None):
        return "WorkloadUnplaced", f"workload {name}: {desired.broken[name]}"
    for name in sorted(here):
        if (ready := progress[name].ready) < (wanted := progress[name].desired):
            return "Starting", f"workload {name}: {ready} of {wanted} replicas are ready"
    return None


def _next_obstacle(snapshot: Snapshot, pool: PoolInventory) -> tuple[str, object]:
    """The reason and the message for what keeps the next GPU from being lent."""
    gpus = pool.gpus
    lent = gpus.lent + gpus.draining
    if blocked := snapshot.availability[pool.name].blocked:
        return blocked.why.reason, blocked
    if not pool.allocatable:
        none = f"no node of the pool has any {pool.spec.resource}"
        if (name := pool.spec.device_class_name) and name not in snapshot.ledger.catalog.classes:
            none = f"spec.deviceClassName: there is no DeviceClass {name}"
        return "NoGPUs", _nodes_owned(pool).message if pool.elsewhere else none
    if lent >= pool.idle:
        if lent:
            return "AllLent", "every idle GPU is lent"
        return "NoneIdle", "tenants hold every GPU"
    if lent >= pool.cap:
        return "AtCapacity", f"spec.capacity allows {pool.cap} GPUs"
    if not gpus.free:
        recovering = sum(node.gpus.cooling for node in pool.withheld.values() if node.hold)
        parts = {
            "KeptForTenant": (gpus.kept, "kept for waiting tenants"),
            "Cooldown": (gpus.cooling - recovering, "in their cooldown"),
            "NodesRecovering": (recovering, "on nodes that have just had a fault"),
            "NodesSkipped": (gpus.skipped, "on skipped nodes"),
        }
        message = ", ".join(f"{count} {what}" for count, what in parts.values() if count)
        return max(parts, key=lambda reason: parts[reason][0]), f"of the other idle GPUs, {message}"
    if (more := min(gpus.free, pool.lendable())) <= 0:
        return "Reserve", f"spec.capacity.reserveGPUs keeps {pool.spec.capacity.reserve_gpus} idle"
    gpus_left, them = ("1 more GPU", "it") if more == 1 else (f"{more} more GPUs", "them")
    return "NoDemand", f"{gpus_left} could be lent; no workload wants {them}"


def _nodes_owned(pool: PoolInventory) -> Condition:
    if not pool.elsewhere:
        return condition("NodesOwned", True, "NoOverlap", "no other pool has any of its nodes")
    return condition("NodesOwned", False, "Overlap", lost_nodes(pool))


def _pause_condition(pool: GPUPool, wall: float) -> Iterator[Condition]:
    """Its lastTransitionTime is what tells a later leader for how long the brake has been on."""
    if not (pause := pool.pause):
        return
    if cause := paused(pool, wall):
        yield condition("Paused", True, "EndUnreadable" if pause.problem else "Paused", cause)
    else:
        yield condition("Paused", False, "Ended", f"the pause ended at {format_time(pause.until)}")


def _tenants_visible(snapshot: Snapshot) -> Condition:
    if not (forbidden := ", ".join(snapshot.watches.forbidden)):
        return condition("TenantsVisible", True, "Watching", "every known scheduler is watched")
    message = f"grant list and watch on {forbidden}, or tenants can wait behind borrowers"
    return condition("TenantsVisible", False, "Forbidden", message)


def _sync_conditions(snapshot: Snapshot) -> Iterator[Condition]:
    if not (sync := snapshot.sync):
        return
    message = sync.error or "the last sync succeeded"
    yield condition("Synced", not sync.error, sync.connection.value, message)
    refused = "; ".join(f"{name}: {why}" for name, why in sorted(snapshot.desired.broken.items()))
    message = refused or "no workload of the control plane is refused"
    yield condition("WorkloadsAccepted", not refused, "Refused" if refused else "Accepted", message)


def _notes_on(node: PoolNode) -> Iterator[NodeNote]:
    name, gpus = node.name, node.gpus
    if node.skip:
        yield NodeNote(name, "Skipped", str(node.skip), gpus.skipped)
    elif node.resting:
        yield NodeNote(name, "Resting", "a borrower had to be force-deleted here", gpus.skipped)
    elif node.hold:
        yield NodeNote(name, "Recovering", str(node.hold), gpus.cooling)
    elif gpus.cooling:
        yield NodeNote(name, "Cooling", "a tenant has just left or asked for them", gpus.cooling)
    elif node.cooling and gpus.free:
        what = " and ".join(sorted(node.cooling.keys() - {"pods"}) or ["room"])
        yield NodeNote(name, "Cooling", f"a tenant has just left {what} that borrowers gave up", 0)
    if gpus.kept:
        yield NodeNote(name, "Kept", "kept for a waiting tenant", gpus.kept)


def _node_notes(pool: PoolInventory) -> Iterator[NodeNote]:
    # Rests come first, since a new leader resumes them from here, and the many cooldowns last.
    first = heapq.nsmallest(
        _NODES,
        pool.withheld.values(),
        lambda node: (not node.resting, not (node.skip or node.hold), node.name),
    )
    for node in first:
        yield from _notes_on(node)
    for name in heapq.nsmallest(_NODES - len(first), pool.elsewhere):
        yield NodeNote(name, "OtherPool", f"it belongs to {pool.elsewhere[name].described}", 0)
