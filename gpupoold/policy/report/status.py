"""What pools and workloads say about themselves."""

import heapq
from collections.abc import Iterable, Iterator, Mapping

from gpupoold.api import names
from gpupoold.api.resources.status import (
    Condition,
    NodeNote,
    PoolStatus,
    TenantNote,
    WorkloadStatus,
)
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.start import Workload
from gpupoold.policy.lending.rollout import Replicas
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reclaim.states import State, WaitingTenant
from gpupoold.policy.state.inventory import PoolInventory, PoolNode
from gpupoold.settings.units import format_time

_NODES = 50
_TENANTS = 20
_SAMPLED_ABOVE = 100  # nodes, past which kube-scheduler looks at only some when it preempts


def condition(kind: str, holds: bool, reason: str, message: str) -> Condition:
    return Condition(kind, str(holds), reason, message[:1000])


def pool_status(
    snapshot: Snapshot,
    view: PoolInventory,
    *,
    borrowers: int,
    unplaced: Mapping[str, str],
    tenants: Iterable[WaitingTenant],
    forbidden: list[str],
) -> PoolStatus:
    """`forbidden` names the schedulers' objects that are there, and that we may not read."""
    pool, gpus, availability = view.pool, view.gpus, snapshot.availability[view.pool.name]
    if pool.problem:
        phase = "Invalid"
    elif availability.drain:
        phase = "Draining" if gpus.lent + gpus.draining else "Inactive"
    else:
        phase = "Active"
    return PoolStatus(
        observed_generation=pool.generation,
        phase=phase,
        gpus=view.totals["allocatable"],
        idle=view.idle,
        lent=gpus.lent + gpus.draining,
        workloads=borrowers,
        limit=view.limit,
        cooling=gpus.cooling,
        kept=gpus.kept,
        skipped=gpus.skipped,
        next_schedule_change=format_time(availability.next_change)
        if availability.next_change
        else None,
        nodes=tuple(_node_notes(view)),
        tenants=tuple(heapq.nsmallest(_TENANTS, _tenant_notes(view, tenants), lambda n: n.name)),
        conditions=(
            _ready(snapshot, view),
            _lending(snapshot, view, unplaced),
            _exclusive(view),
            _tenants_visible(forbidden),
            _preemption_exact(snapshot),
        ),
    )


def unserved(namespace: str) -> Condition:
    return condition("Ready", False, "NotServed", f"gpupoold serves only namespace {namespace}")


def _ready(snapshot: Snapshot, view: PoolInventory) -> Condition:
    hold = snapshot.availability[view.pool.name].hold
    # Being closed or paused is what the owner asked for, and a watch is back in moments.
    if hold and hold.reason not in ("Paused", "Disabled", "Closed", "Closing", "StaleCache"):
        return condition("Ready", False, hold.reason, hold.message)
    return condition("Ready", True, "Valid", "the pool is served")


def _lending(snapshot: Snapshot, view: PoolInventory, unplaced: Mapping[str, str]) -> Condition:
    """True while any GPU is lent. Its reason is what keeps the next one from being lent."""
    lent = view.gpus.lent
    return condition("Lending", lent > 0, *_what_limits(snapshot, view, unplaced))


def _what_limits(
    snapshot: Snapshot, view: PoolInventory, unplaced: Mapping[str, str]
) -> tuple[str, str]:
    gpus, pool = view.gpus, view.pool
    lent = gpus.lent + gpus.draining
    if hold := snapshot.availability[pool.name].hold:
        return hold.reason, hold.message
    if not view.totals["allocatable"]:
        if view.elsewhere:
            return "NoGPUs", _exclusive(view).message
        return "NoGPUs", f"no node of the pool has any {pool.spec.resource_name}"
    if lent >= view.idle:
        return (
            ("AllLent", "every idle GPU is lent")
            if lent
            else ("NoneIdle", "tenants hold every GPU")
        )
    if lent >= view.cap:
        return "AtCapacity", f"spec.capacity allows {view.cap} GPUs"
    if not gpus.free:
        parts = {
            "KeptForTenant": (gpus.kept, "kept for waiting tenants"),
            "Cooldown": (gpus.cooling, "in their cooldown"),
            "NodesSkipped": (gpus.skipped, "on skipped nodes"),
        }
        message = ", ".join(f"{count} {what}" for count, what in parts.values() if count)
        return max(parts, key=lambda reason: parts[reason][0]), f"of the other idle GPUs, {message}"
    if lent >= view.limit:
        return "Reserve", f"spec.capacity.reserveGPUs keeps {pool.spec.capacity.reserve_gpus} idle"
    for name, why in sorted(unplaced.items()):
        if snapshot.desired.wanted[name].workload.pool in (None, pool.name):
            return "WorkloadUnplaced", f"workload {name}: {why}"
    return (
        "NoDemand",
        f"{min(gpus.free, view.limit - lent)} more GPUs could be lent; no workload wants them",
    )


def _exclusive(view: PoolInventory) -> Condition:
    if not view.elsewhere:
        return condition("NodesOwned", True, "NoOverlap", "no older pool selects its nodes")
    pools = ", ".join(sorted(set(view.elsewhere.values())))
    message = f"{len(view.elsewhere)} of the selected nodes belong to the older pool {pools}"
    return condition("NodesOwned", False, "Overlap", message)


def _tenants_visible(forbidden: list[str]) -> Condition:
    if not forbidden:
        return condition("TenantsVisible", True, "Watching", "every known scheduler is watched")
    message = f"grant list and watch on {', '.join(forbidden)}, or their jobs wait behind borrowers"
    return condition("TenantsVisible", False, "Forbidden", message)


def _preemption_exact(snapshot: Snapshot) -> Condition:
    if len(snapshot.ledger.nodes) <= _SAMPLED_ABOVE or len(snapshot.ledger.priorities) < 2:
        message = "kube-scheduler finds a borrower before it would evict a tenant"
        return condition("PreemptionSafe", True, "NoSamplingRisk", message)
    message = (
        f"above {_SAMPLED_ABOVE} nodes kube-scheduler looks at only some when it preempts, and may"
        " evict a tenant of lower priority although a borrower would do; set"
        " minCandidateNodesPercentage: 100 in its DefaultPreemption arguments"
    )
    return condition("PreemptionSafe", False, "SchedulerSampling", message)


def node_note(site: PoolNode) -> NodeNote:
    name, gpus = site.info.name, site.gpus
    if site.skip:
        return NodeNote(name, "Skipped", site.skip, gpus.skipped)
    if site.resting:
        return NodeNote(name, "Resting", "a borrower had to be force-deleted here", gpus.skipped)
    if gpus.kept:
        return NodeNote(name, "Kept", "kept for a waiting tenant", gpus.kept)
    return NodeNote(name, "Cooling", "a tenant has just left or asked for them", gpus.cooling)


def _node_notes(view: PoolInventory) -> Iterator[NodeNote]:
    # Rests first, since a new leader resumes them from here. Cooldowns last, since they are many.
    sites = view.noteworthy
    first = heapq.nsmallest(_NODES, sites, lambda n: (not sites[n].resting, not sites[n].skip, n))
    yield from (node_note(sites[name]) for name in first)
    for name in heapq.nsmallest(_NODES - len(first), view.elsewhere):
        yield NodeNote(name, "OtherPool", f"it belongs to the older pool {view.elsewhere[name]}", 0)


def _tenant_notes(view: PoolInventory, tenants: Iterable[WaitingTenant]) -> Iterator[TenantNote]:
    for case in tenants:
        if case.stage is State.BACKING_OFF or not view.sites.keys().isdisjoint(case.placement):
            yield TenantNote(case.demand.name, describe_case(case))


def describe_case(case: WaitingTenant) -> str:
    nodes = sorted(case.placement)
    where = ", ".join(nodes[:3]) + (f" and {len(nodes) - 3} more" if nodes[3:] else "")
    match case.stage:
        case State.UNDECIDED:
            return "its scheduler has the first word"
        case State.UNSCHEDULABLE:
            return "it would not fit with every borrower gone, so nothing is drained"
        case State.BACKING_OFF:
            return "it or a sibling did not bind after a drain, so nothing more is drained for now"
        case State.GONE:
            return f"it has stopped asking; its room on {where} is kept in case it is back"
    if case.free_since is None:
        return f"room is being cleared for it on {where}"
    return f"room is free for it on {where}; it waits for its scheduler"


def selector(workload: str) -> str:
    return f"{names.MANAGED_BY}={names.MANAGER},{names.WORKLOAD_LABEL}={workload}"


def workload_status(
    snapshot: Snapshot,
    name: str,
    generation: int,
    replicas: Replicas,
    *,
    unplaced: str | None,
    recommended: int | None,
    stable: Workload | None,
) -> WorkloadStatus:
    wanted = snapshot.desired.wanted.get(name)
    error = snapshot.health.errors.get(name)
    conditions = [_workload_ready(snapshot, name, replicas, unplaced or error)]
    if wanted:
        conditions.append(_updated(snapshot, wanted.workload, replicas))
    return WorkloadStatus(
        observed_generation=generation,
        selector=selector(name),
        model=wanted.workload.model if wanted else None,
        replicas=replicas.count,
        ready_replicas=replicas.ready,
        updated_replicas=replicas.updated,
        desired_replicas=wanted.replicas if wanted else replicas.count,
        recommended_replicas=recommended,
        unplaced=unplaced,
        last_error=error,
        stable_spec=unstructure(stable.spec) if stable else None,
        conditions=tuple(conditions),
    )


def _workload_ready(
    snapshot: Snapshot, name: str, replicas: Replicas, cause: str | None
) -> Condition:
    if problem := snapshot.desired.broken.get(name):
        return condition("Ready", False, "Invalid", problem)
    wanted = snapshot.desired.wanted[name].replicas
    if replicas.ready or not wanted:
        return condition(
            "Ready", True, "Serving", f"{replicas.ready} of {wanted} replicas are ready"
        )
    if replicas.count:
        return condition("Ready", False, "Starting", "no replica is ready yet")
    return condition("Ready", False, "Unplaced", cause or "no replica is placed yet")


def _updated(snapshot: Snapshot, workload: Workload, replicas: Replicas) -> Condition:
    if replicas.updated == replicas.count:
        return condition("Updated", True, "Complete", "every replica runs the present spec")
    if failures := snapshot.health.failures(workload):
        return condition("Updated", False, "Halted", f"the changed spec failed: {failures.error}")
    progress = f"{replicas.updated} of {replicas.count} replicas run the present spec"
    if workload.enabled_replicas is not None and replicas.updated >= workload.enabled_replicas:
        return condition(
            "Updated", False, "Staged", f"{progress}; raise spec.rollout.enabledReplicas"
        )
    return condition(
        "Updated", False, "Replacing", f"{progress}; the next goes once the new spec has room"
    )
