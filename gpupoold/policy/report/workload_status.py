"""The status of each InferenceWorkload."""

from collections import defaultdict

from gpupoold.api import names
from gpupoold.api.records import Borrower
from gpupoold.api.resources.status import Condition, WorkloadStatus
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.start import Workload
from gpupoold.policy.lending.rollout import Replicas
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.report.conditions import condition, wrong_namespace

_REMOTE = condition("Ready", False, "NotServed", "a remote control plane sets the workloads")


def workload_statuses(snapshot: Snapshot) -> dict[str, WorkloadStatus]:
    """By UID."""
    borrowers = defaultdict[str, list[Borrower]](list)
    for borrower in snapshot.ledger.live.values():
        if borrower.uid:
            borrowers[borrower.workload].append(borrower)
    resources, statuses = snapshot.resources, {}
    for uid, each in resources.by_uid.items():
        foreign = each.namespace != resources.namespace
        if isinstance(each, InferenceWorkload) and (foreign or snapshot.sync):
            why = wrong_namespace(resources.namespace) if foreign else _REMOTE
            statuses[uid] = WorkloadStatus(each.generation, _selector(each), conditions=(why,))
    for name, each in resources.served(InferenceWorkload).items() if not snapshot.sync else ():
        statuses[each.uid] = _status(snapshot, each, borrowers[name])
    return statuses


def _selector(workload: InferenceWorkload) -> str:
    return f"{names.MANAGED_BY}={names.MANAGER},{names.WORKLOAD_LABEL}={workload.name}"


def _status(
    snapshot: Snapshot, resource: InferenceWorkload, borrowers: list[Borrower]
) -> WorkloadStatus:
    name, desired = resource.name, snapshot.desired
    wanted, stable = desired.wanted.get(name), desired.stable.get(name)
    unplaced, error = snapshot.unplaced.get(name), snapshot.health.errors.get(name)
    replicas = Replicas.of(borrowers, wanted.workload.revision if wanted else "")
    if wanted:
        ready = _ready(replicas, wanted.replicas, unplaced or error)
        conditions = [ready, _updated(snapshot, wanted.workload, replicas)]
    else:
        conditions = [condition("Ready", False, "Invalid", desired.broken[name])]
    return WorkloadStatus(
        observed_generation=resource.generation,
        selector=_selector(resource),
        model=wanted.workload.model if wanted else None,
        replicas=replicas.count,
        ready_replicas=replicas.ready,
        updated_replicas=replicas.updated,
        desired_replicas=wanted.replicas if wanted else replicas.count,
        recommended_replicas=wanted.recommended if wanted else None,
        unplaced=str(unplaced) if unplaced else None,
        last_error=str(error) if error else None,
        stable_spec=unstructure(stable.spec) if stable else None,
        conditions=tuple(conditions),
    )


def _ready(replicas: Replicas, wanted: int, cause: object) -> Condition:
    if replicas.ready or not wanted:
        message = f"{replicas.ready} of {wanted} replicas are ready"
        return condition("Ready", True, "Serving", message)
    if replicas.count:
        return condition("Ready", False, "Starting", "no replica is ready yet")
    return condition("Ready", False, "Unplaced", cause or "no replica is placed yet")


def _updated(snapshot: Snapshot, workload: Workload, replicas: Replicas) -> Condition:
    if replicas.updated == replicas.count:
        return condition("Updated", True, "Complete", "every replica runs the present spec")
    if failures := snapshot.health.failures(workload):
        return condition("Updated", False, "Halted", f"the changed spec failed: {failures.cause}")
    reason, then = "Replacing", "the next goes once the new spec has room"
    if workload.enabled_replicas is not None and replicas.updated >= workload.enabled_replicas:
        reason, then = "Staged", "raise spec.rollout.enabledReplicas"
    progress = f"{replicas.updated} of {replicas.count} replicas run the present spec"
    return condition("Updated", False, reason, f"{progress}; {then}")
