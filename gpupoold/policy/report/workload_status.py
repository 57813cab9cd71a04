"""The status of each InferenceWorkload."""

from collections.abc import Mapping

from gpupoold.api import names
from gpupoold.api.resources.serving import Serving
from gpupoold.api.resources.status import Condition, WorkloadStatus
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.start import Size, Workload
from gpupoold.policy.actions import Progress
from gpupoold.policy.lending.node_filter import NodeFilter
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.report.conditions import condition, wrong_namespace
from gpupoold.settings.units import format_duration, format_time

NOT_PLACED_YET = "no replica is placed yet"
_REMOTE = condition("Ready", False, "NotServed", "a remote control plane sets the workloads")
_ASLEEP = condition("Ready", True, "Asleep", "a request for the model starts a replica")
_UNWATCHED = condition(
    "CanSleep",
    False,
    "GatewayUnread",
    "the operator cannot tell from every gateway whether the model is asked for;"
    " see its --gateway-metrics and its log",
)


def workload_statuses(
    snapshot: Snapshot, progress: Mapping[str, Progress], serving: Mapping[str, Serving]
) -> dict[str, WorkloadStatus]:
    """By UID."""
    resources, statuses = snapshot.resources, {}
    for uid, each in resources.by_uid.items():
        foreign = each.namespace != resources.namespace
        if isinstance(each, InferenceWorkload) and (foreign or snapshot.sync):
            why = wrong_namespace(resources.namespace) if foreign else _REMOTE
            statuses[uid] = WorkloadStatus(each.generation, _selector(each), conditions=(why,))
    for name, each in resources.served(InferenceWorkload).items() if not snapshot.sync else ():
        statuses[each.uid] = _status(snapshot, each, progress[name], serving[name])
    return statuses


def _selector(workload: InferenceWorkload) -> str:
    return f"{names.MANAGED_BY}={names.MANAGER},{names.WORKLOAD_LABEL}={workload.name}"


def _status(
    snapshot: Snapshot, resource: InferenceWorkload, progress: Progress, serving: Serving
) -> WorkloadStatus:
    name, desired = resource.name, snapshot.desired
    wanted, stable = desired.wanted.get(name), desired.stable.get(name)
    unplaced, error = snapshot.unplaced.get(name), snapshot.health.errors.get(name)
    if wanted:
        ready = (
            _ASLEEP if serving.asleep and wanted.workload.replicas else _ready(progress, unplaced)
        )
        conditions = [ready, _updated(snapshot, wanted.workload, progress)]
        if desired.sleep.is_watched(name) is False:
            conditions.append(_UNWATCHED)
    else:
        conditions = [condition("Ready", False, "Invalid", desired.broken[name])]
    if failure := progress.failure:
        conditions.append(condition("ReplicaFailure", True, failure.reason, failure))
    unplaced = progress.stalled.cause if progress.stalled else unplaced
    startup = snapshot.startups.quickest(wanted.workload, snapshot.now) if wanted else None
    advice = desired.usages.advice(wanted.workload, resource.status) if wanted else None
    return WorkloadStatus(
        observed_generation=resource.generation,
        selector=_selector(resource),
        model=wanted.workload.model if wanted else None,
        served_names=_other_names(wanted.workload) if wanted else None,
        replicas=progress.pods,
        ready_replicas=progress.ready,
        updated_replicas=progress.updated,
        desired_replicas=progress.desired,
        recommended_replicas=wanted.recommended if wanted else None,
        recommended_resources=advice.resources if advice else None,
        usage=advice.usage if advice else None,
        startup_time=format_duration(startup) if startup else None,
        unplaced=str(unplaced) if unplaced else None,
        last_error=str(error.cause) if error else None,
        last_error_time=format_time(error.time) if error and error.time else None,
        stable_spec=unstructure(stable.spec) if stable else None,
        serving=serving,
        conditions=tuple(conditions),
    )


def _other_names(workload: Workload) -> tuple[str, ...] | None:
    served = tuple(workload.served_names)
    return None if served == (workload.model,) else served


def _ready(progress: Progress, unplaced: Cause | None) -> Condition:
    failure = progress.failure
    if progress.ready or not progress.desired:
        message = f"{progress.ready} of {progress.desired} replicas are ready"
        return condition("Ready", True, "Serving", message)
    if progress.bound or (progress.pods and not progress.stalled):
        cause = f": {failure}" if failure else ""
        return condition("Ready", False, "Starting", f"no replica is ready yet{cause}")
    return condition("Ready", False, "Unplaced", failure or unplaced or NOT_PLACED_YET)


def _updated(snapshot: Snapshot, workload: Workload, progress: Progress) -> Condition:
    if progress.complete:
        return condition("Updated", True, "Complete", "every replica runs the present spec")
    if progress.halted and (failures := snapshot.health.failures(workload)):
        what = "has no room in a ResourceQuota" if failures.overrun else "failed"
        return condition("Updated", False, "Halted", f"the present spec {what}: {failures.cause}")
    if progress.updated == progress.pods:
        message = "no replica of the present spec has been ready yet"
        return condition("Updated", False, "Progressing", message)
    reason, then = "Replacing", "the next goes once the new spec has room"
    if progress.pods > progress.desired:
        then = "the next goes once its replacement is ready"
    elif workload.enabled_replicas is not None and progress.updated >= workload.enabled_replicas:
        reason, then = "Staged", "raise spec.rollout.enabledReplicas"
    elif misfit := _misfit(snapshot, workload):
        then += f", which an old one's node cannot give: {misfit}"
    share = f"{progress.updated} of {progress.pods} replicas run the present spec"
    return condition("Updated", False, reason, f"{share}; {then}")


def _misfit(snapshot: Snapshot, workload: Workload) -> Cause | None:
    """Why the present spec cannot run where a replica of an earlier one does."""
    own = (each for each in snapshot.ledger.live.values() if each.workload == workload.name)
    old = next((each for each in own if each.revision != workload.revision), None)
    if not (old and (pool := snapshot.pools.get(old.pool)) and (node := pool.nodes.get(old.node))):
        return None
    if not isinstance(size := snapshot.sizer.size(workload, pool.record, node.record), Size):
        return size.cause
    if old.share and old.share.isolation != workload.spec.isolation:
        return Why.OTHER_MODE(old.share.isolation)
    return NodeFilter(snapshot.ledger).objection(workload, pool, node, size)
