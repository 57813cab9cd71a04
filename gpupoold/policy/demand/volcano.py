"""Volcano, which creates most jobs' pods only once it has enqueued their PodGroup."""

from collections.abc import Mapping

import attrs

from gpupoold.api.records import Resources, Shape, Tenant, schedulers
from gpupoold.api.records.demand import PodSet
from gpupoold.api.records.schedulers import Group, Queue, Scheduler, Shared
from gpupoold.policy.demand.gangs import Job, Membership, Outcome, devices, gang, unborn
from gpupoold.policy.demand.reshape import as_admitted


def membership(pod: Tenant) -> Membership | None:
    name = pod.annotations.get(schedulers.VOLCANO_GROUP)
    role = pod.annotations.get(schedulers.VOLCANO_TASK) or pod.shape.labels.get(
        schedulers.VOLCANO_TASK
    )
    return Membership(Scheduler.VOLCANO, name, role or "") if name else None


def demand(job: Job, shared: Mapping[str, Shared]) -> Outcome:
    group = job.objects.get("PodGroup")
    if group and _waits_for_quota(job, group, shared):
        return None
    if group and job.pods < group.minimum:
        queued = group.phase in ("", "Pending") and not (job.pods or job.held)
        starting = job.demanding and group.phase != "Running"
        if (queued or starting) and (templates := _templates(job, group)):
            # Every new group is Pending for a moment; only a condition says that it was refused.
            return unborn(job, group, templates, urgent=queued and bool(group.reasons))
    return gang(job, group, urgent=job.refused > 0)


def _waits_for_quota(job: Job, group: Group, queues: Mapping[str, Shared]) -> bool:
    """A PodGroup reads the same whether its queue or the cluster is full, so ask the queue."""
    # Once a job has begun, its queue's tally includes it, and only its next pod is in question.
    asked: Resources = group.resources
    if job.placed or not asked:
        asked = next((seat.pod.shape.requests for seat in job.ready), {})
    name, seen = group.queue, set()
    while isinstance(queue := queues.get(name), Queue) and name not in seen:
        if not queue.open or any(0 < asked.get(r, 0) > left for r, left in queue.room.items()):
            return True
        seen.add(name)
        name = queue.parent
    return False


def _templates(job: Job, group: Group) -> Mapping[str, PodSet]:
    if owner := job.objects.get("Job"):
        templates = owner.templates
    elif group.resources:
        templates = {"": _even_split(group)}
    else:
        templates = {}
    return {role: attrs.evolve(m, shape=as_admitted(m.shape)) for role, m in templates.items()}


def _even_split(group: Group) -> PodSet:
    """A guess from the totals. A launcher has no GPU, so 16 GPUs in 3 pods are 2 pods of 8."""
    cards = max(devices(group.resources).values(), default=group.minimum)
    count = next(n for n in range(min(cards, group.minimum), 0, -1) if cards % n == 0)
    requests = {name: -(-total // count) for name, total in group.resources.items()}
    return PodSet(Shape(requests | {"pods": 1}, group.namespace), count)
