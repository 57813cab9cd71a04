"""Reads Kueue's Workloads."""

import re
from collections import Counter
from collections.abc import Hashable
from typing import Annotated

import attrs
import msgspec
from msgspec import field

from gpupoold.api.records import Resources
from gpupoold.api.records.demand import PodSet, TopologyRequest
from gpupoold.api.records.kueue import (
    Admission,
    FlavorResource,
    PodSetRequest,
    Verdict,
    Workload,
)
from gpupoold.api.records.schedulers import Scheduler
from gpupoold.kube.wire import Condition, Meta, Wire
from gpupoold.objects.origins import read_origin
from gpupoold.objects.schedulers.wire import Count, PodSets, Template
from gpupoold.objects.shapes import Quantities, read_resources

_MAX_MESSAGE = 2000
_Resources = msgspec.Meta(max_length=64)
_NO_ROOM = re.compile(r'topology "[^"]{1,253}" (?:doesn\'t allow|allows) to fit')
# Kueue also gives a stopped or missing queue as the cause, but may leave that standing once it has
# passed. So the queues themselves are asked about that.
_INVALID = re.compile(r"namespace doesn't match|validation failed|didn't satisfy LimitRange")


class _Slice(Wire):
    topology: str = ""
    size: Count = 1


class _TopologyRequest(Wire):
    required: str = ""
    preferred: str = ""
    unconstrained: bool | None = None
    pod_set_group_name: str = ""
    pod_set_slice_required_topology: str = ""
    pod_set_slice_size: Count = 1
    podset_slice_required_topology_constraints: tuple[_Slice, ...] = ()  # the outermost first


class _PodSet(Wire):
    name: str = "main"
    count: Count = 1
    min_count: Count | None = None
    template: Template = field(default_factory=Template)
    topology_request: _TopologyRequest = field(default_factory=_TopologyRequest)


class Spec(Wire):
    pod_sets: Annotated[tuple[_PodSet, ...], PodSets] = ()
    queue_name: str = ""
    priority: int = 0
    active: bool = True


class _PodSetStatus(Wire):
    """An entry of any of the lists in the status that have one for each pod set."""

    name: str = "main"
    count: Count | None = None
    resources: Annotated[Quantities, _Resources] = {}
    resource_usage: Annotated[Quantities, _Resources] = {}
    flavors: Annotated[dict[str, str], _Resources] = {}
    delayed_topology_request: str = ""


_PodSetStatuses = Annotated[tuple[_PodSetStatus, ...], PodSets]


class _Admission(Wire):
    cluster_queue: str = ""
    pod_set_assignments: _PodSetStatuses = ()


class _Check(Wire):
    state: str = ""


class Status(Wire):
    conditions: tuple[Condition, ...] = ()
    admission: _Admission = field(default_factory=_Admission)
    admission_checks: tuple[_Check, ...] = ()
    reclaimable_pods: _PodSetStatuses = ()
    resource_requests: _PodSetStatuses = ()
    cluster_name: str = ""  # to which MultiKueue has sent it


def read_workload(meta: Meta, spec: Spec, status: Status) -> Workload | None:
    holding = {each.type for each in status.conditions if each.status == "True"}
    reserved, ending = "QuotaReserved" in holding, not spec.active or meta.deletion_timestamp
    if "Finished" in holding or (ending and not reserved):
        return None
    done = {each.name: each.count or 0 for each in status.reclaimable_pods}
    left = {each.name: max(each.count - done.get(each.name, 0), 0) for each in spec.pod_sets}
    has_run = any(each.type in ("Evicted", "Requeued") for each in status.conditions)
    workload = Workload(
        Scheduler.KUEUE,
        "Workload",
        meta.namespace,
        meta.name,
        priority=spec.priority,
        queue=f"{meta.namespace}/{spec.queue_name}",
        created=meta.created,
        origin=read_origin(meta, 0 if has_run else meta.created),
        replaces="kueue.x-k8s.io/workload-slice-replacement-for" in meta.annotations,
        order=(-spec.priority, meta.created, meta.uid),
        admission=_admission(status, left) if reserved else None,
    )
    if reserved and (ending or holding & {"PodsReady", "Evicted"}):
        return workload  # it only uses quota
    workload = _with_pod_sets(workload, spec, status, left)
    if reserved:
        return workload
    said = next((each for each in status.conditions if each.type == "QuotaReserved"), Condition())
    return attrs.evolve(
        workload,
        message=said.message[:_MAX_MESSAGE],
        verdict=_verdict(said),
        held=_is_held(status, said) or "WaitingForReplacementPods" in holding,
    )


def _with_pod_sets(
    workload: Workload, spec: Spec, status: Status, left: dict[str, int]
) -> Workload:
    """With partial admission, a Workload that is queued asks for the least that it can run on."""
    admitted = {each.name: each.count for each in status.admission.pod_set_assignments}
    # These follow Kueue's configuration, which can leave out or transform a resource.
    counted = {each.name: read_resources(each.resources) for each in status.resource_requests}
    templates, requests = {}, {}
    for each in spec.pod_sets:
        name, asked = each.name, each.topology_request
        if not (pods := min(admitted.get(name) or each.min_count or each.count, left[name])):
            continue
        shape, group = each.template.shape(workload.namespace), asked.pod_set_group_name or name
        topology = TopologyRequest(asked.required, group) if asked.required else None
        templates[name] = PodSet(shape, pods, topology=topology)
        resources = {resource: amount * pods for resource, amount in shape.requests.items()}
        if name in counted:
            resources = {r: n * pods // left[name] for r, n in counted[name].items()}
        requests[name] = _request(asked, resources | {"pods": pods}, group)
    alike = (_as_judged(each, requests[name]) for name, each in templates.items())
    return attrs.evolve(
        workload,
        minimum=sum(each.count for each in templates.values()),
        templates=templates,
        requests=requests,
        scheduling_hash=hash((spec.priority, *templates, *alike)),
    )


def _as_judged(pod_set: PodSet, request: PodSetRequest) -> Hashable:
    """Without what Kueue does not look at, such as the label with the job's name."""
    shape = pod_set.shape
    nodes = shape.node_selector, shape.node_affinity, shape.tolerations
    topology = pod_set.topology, request.levels, request.group, request.slice_size
    return pod_set.count, frozenset(shape.requests.items()), shape.claims, nodes, topology


def _request(asked: _TopologyRequest, resources: Resources, group: str) -> PodSetRequest:
    only = _Slice(asked.pod_set_slice_required_topology, asked.pod_set_slice_size)
    outer, *_ = asked.podset_slice_required_topology_constraints or (only,)
    levels = tuple(filter(None, (asked.required, asked.preferred, outer.topology)))
    explicit = levels or asked.unconstrained is not None
    return PodSetRequest(resources, levels if explicit else None, group, outer.topology, outer.size)


def _admission(status: Status, left: dict[str, int]) -> Admission:
    assignments = status.admission.pod_set_assignments
    usage = Counter[FlavorResource]()
    for each in assignments:
        count = each.count or 1
        running = min(count, left.get(each.name, count))  # pods that have finished free theirs
        for resource, amount in read_resources(each.resource_usage).items():
            usage[each.flavors.get(resource, ""), resource] += amount * running // count
    return Admission(
        status.admission.cluster_queue,
        {each.name: tuple(sorted(set(each.flavors.values()))) for each in assignments},
        usage,
        delayed=any(each.delayed_topology_request == "Pending" for each in assignments)
        and all(each.state == "Ready" for each in status.admission_checks)
        and not status.cluster_name,
    )


def _verdict(said: Condition) -> Verdict:
    """The reason says little: it is Pending by default, and can be WaitingForQuota for room."""
    if "Pending the preemption" in said.message:
        return Verdict.NO_FLAVOR  # Kueue is making the room itself
    if said.reason == "TopologyPlacementFailed" or _NO_ROOM.search(said.message):
        return Verdict.NO_ROOM
    if "unavailable in ClusterQueue" in said.message:
        return Verdict.UNCOVERED
    return Verdict.NO_FLAVOR if "assign flavors" in said.message else Verdict.NONE


def _is_held(status: Status, said: Condition) -> bool:
    return (
        said.reason in ("AdmissionGated", "OnHold")
        or bool(_INVALID.search(said.message))
        or any((each.type, each.status) == ("Requeued", "False") for each in status.conditions)
        or any(each.state in ("Retry", "Rejected") for each in status.admission_checks)
    )
