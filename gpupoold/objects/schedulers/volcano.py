"""Turns Volcano's PodGroups, Jobs and Queues into records."""

import msgspec

from gpupoold.api.records.schedulers import Group, Queue, Scheduler
from gpupoold.kube.wire import Condition, Wire
from gpupoold.objects.schedulers.wire import Count, SchedulerWire, Template
from gpupoold.objects.shapes import Quantities, read_resources


class _VolcanoSpec(Wire):
    min_member: Count = 0
    min_task_member: dict[str, Count] | None = None
    min_resources: Quantities | None = None
    queue: str = "default"


class _VolcanoStatus(Wire):
    phase: str = ""
    conditions: tuple[Condition, ...] | None = None
    succeeded: Count = 0


VolcanoGroup = SchedulerWire[_VolcanoSpec, _VolcanoStatus]


def read_volcano_group(group: VolcanoGroup) -> Group | None:
    meta = group.metadata
    spec, status = group.spec or _VolcanoSpec(), group.status or _VolcanoStatus()
    if status.phase == "Completed":
        return None
    roles = spec.min_task_member or {}
    # Its job controller writes the totals as a ResourceQuota would count them.
    totals = {
        name.removeprefix("requests."): amount
        for name, amount in (spec.min_resources or {}).items()
        if not name.startswith(("limits.", "count/"))
    }
    refusals = [
        c for c in status.conditions or () if (c.type, c.status) == ("Unschedulable", "True")
    ]
    return Group(
        Scheduler.VOLCANO,
        "PodGroup",
        meta.namespace,
        meta.name,
        minimum=max(spec.min_member - status.succeeded, 0),  # pods that finished still count
        # As in Volcano, the tasks' own minimums hold only if the group's covers them all.
        roles=roles if sum(roles.values()) <= spec.min_member and not status.succeeded else {},
        resources=read_resources(totals),
        queue=spec.queue,
        phase=status.phase,
        reasons=tuple(each.reason for each in refusals),
    )


class _Task(Wire):
    name: str = ""
    replicas: Count = 0
    min_available: Count | None = None
    template: Template = msgspec.field(default_factory=Template)


class _VolcanoJobSpec(Wire):
    min_available: Count = 0
    tasks: tuple[_Task, ...] = ()


class _Phase(Wire):
    phase: str = ""


class _VolcanoJobStatus(Wire):
    state: _Phase = msgspec.field(default_factory=_Phase)


VolcanoJob = SchedulerWire[_VolcanoJobSpec, _VolcanoJobStatus]


def read_volcano_job(job: VolcanoJob) -> Group | None:
    """The templates that its PodGroup lacks, for as many pods as must start together."""
    meta, spec = job.metadata, job.spec
    if not spec or (job.status and job.status.state.phase not in ("", "Pending", "Restarting")):
        return None
    left = spec.min_available or sum(task.replicas for task in spec.tasks)
    counts = dict.fromkeys((task.name for task in spec.tasks), 0)
    for own_minimum in (True, False):
        for task in spec.tasks:
            most = task.min_available if own_minimum else task.replicas
            more = max(min(left, (most or 0) - counts[task.name]), 0)
            counts[task.name] += more
            left -= more
    templates = {
        task.name: task.template.members(meta.namespace, counts[task.name]) for task in spec.tasks
    }
    name = f"{meta.name}-{meta.uid}"  # of its PodGroup
    return Group(Scheduler.VOLCANO, "Job", meta.namespace, name, templates=templates)


class _QueueSpec(Wire):
    capability: Quantities | None = None
    parent: str = ""


class _QueueStatus(Wire):
    state: str = "Open"
    allocated: Quantities | None = None


VolcanoQueue = SchedulerWire[_QueueSpec, _QueueStatus]


def read_volcano_queue(queue: VolcanoQueue) -> Queue:
    spec, status = queue.spec or _QueueSpec(), queue.status or _QueueStatus()
    cap, used = read_resources(spec.capability or {}), read_resources(status.allocated or {})
    room = {name: amount - used.get(name, 0) for name, amount in cap.items()}
    return Queue(queue.metadata.name, status.state in ("", "Open"), room, spec.parent)
