"""Reads Volcano's PodGroups, Jobs and Queues."""

from typing import Annotated

from msgspec import field

from gpupoold.api.records import schedulers as keys
from gpupoold.api.records.demand import PodSet
from gpupoold.api.records.schedulers import Group, Queue, Scheduler, VolcanoGroup
from gpupoold.kube.wire import Condition, Meta, Wire
from gpupoold.objects.origins import read_origin
from gpupoold.objects.schedulers.wire import (
    Count,
    Integration,
    Name,
    PodSets,
    Roles,
    Template,
    read_totals,
    short,
)
from gpupoold.objects.shapes import Quantities, read_resources

VOLCANO = Integration([keys.VOLCANO_GROUP, keys.VOLCANO_TASK], {keys.VOLCANO_GATE: short})


class _GroupSpec(Wire):
    min_member: Count = 0
    min_task_member: Annotated[dict[str, Count], Roles] | None = None
    min_resources: Quantities | None = None
    queue: Name = "default"


class _GroupStatus(Wire):
    phase: str = ""
    conditions: tuple[Condition, ...] | None = None
    succeeded: Count = 0


@VOLCANO.watch("scheduling.volcano.sh", "podgroups", "v1beta1")
def _group(meta: Meta, spec: _GroupSpec, status: _GroupStatus) -> Group | None:
    if status.phase == "Completed":
        return None
    roles = spec.min_task_member or {}
    # Its job controller writes the totals as a ResourceQuota would count them.
    totals = {
        name.removeprefix("requests."): amount
        for name, amount in (spec.min_resources or {}).items()
        if not name.startswith(("limits.", "count/")) and name != "pods"
    }
    holding = (each for each in status.conditions or () if each.status == "True")
    owner = meta.controller
    return VolcanoGroup(
        Scheduler.VOLCANO,
        "PodGroup",
        meta.namespace,
        meta.name,
        minimum=max(spec.min_member - status.succeeded, 0),  # pods that finished still count
        # As in Volcano, the tasks' own minimums hold only if the group's covers them all.
        roles=roles if sum(roles.values()) <= spec.min_member and not status.succeeded else {},
        resources=read_totals(totals),
        queue=spec.queue,
        created=meta.created,
        origin=read_origin(meta),  # with no time, since it may have run before
        phase=status.phase,
        reasons=tuple(each.reason for each in holding if each.type == "Unschedulable"),
        # Volcano makes one for the pods of a ReplicaSet or the like, and it can outlive them.
        made_for_pods=bool(owner and meta.name == f"podgroup-{owner.uid}"),
    )


class _Task(Wire):
    name: str = ""
    replicas: Count = 0
    min_available: Count | None = None
    template: Template = field(default_factory=Template)


class _JobSpec(Wire):
    min_available: Count = 0
    tasks: Annotated[tuple[_Task, ...], PodSets] = ()


class _Phase(Wire):
    phase: str = ""


class _JobStatus(Wire):
    state: _Phase = field(default_factory=_Phase)


@VOLCANO.watch("batch.volcano.sh", "jobs", "v1alpha1")
def _job(meta: Meta, spec: _JobSpec, status: _JobStatus) -> Group | None:
    """The templates that its PodGroup lacks, for as many pods as must start together."""
    # A Running job that loses a pod must be enqueued again before it gets a new one.
    if status.state.phase not in ("", "Pending", "Restarting", "Running"):
        return None
    left = spec.min_available or sum(task.replicas for task in spec.tasks)
    counts = dict.fromkeys((task.name for task in spec.tasks), 0)
    for own_minimum in (True, False):
        for task in spec.tasks:
            most = task.min_available if own_minimum else task.replicas
            more = max(min(left, (most or 0) - counts[task.name]), 0)
            counts[task.name] += more
            left -= more
    sets = {t.name: PodSet(t.template.shape(meta.namespace), counts[t.name]) for t in spec.tasks}
    name = f"{meta.name}-{meta.uid}"  # of its PodGroup
    return Group(Scheduler.VOLCANO, "Job", meta.namespace, name, templates=sets)


class _QueueSpec(Wire):
    capability: Annotated[Quantities, Roles] | None = None
    parent: Name = ""


class _QueueStatus(Wire):
    state: str = "Open"
    allocated: Quantities | None = None


@VOLCANO.watch("scheduling.volcano.sh", "queues", "v1beta1")
def _queue(meta: Meta, spec: _QueueSpec, status: _QueueStatus) -> Queue:
    capped = spec.capability or {}
    cap, used = read_resources(capped), read_resources(status.allocated or {})
    # Volcano ignores a cap on pods, and one of zero on anything but a device.
    names = (name for name in capped if "/" in name or (name in cap and name != "pods"))
    room = {name: cap.get(name, 0) - used.get(name, 0) for name in names}
    return Queue(meta.name, status.state in ("", "Open"), room, spec.parent)
