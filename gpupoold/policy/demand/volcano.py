"""Volcano, which creates most jobs' pods only once it has enqueued their PodGroup."""

from collections.abc import Mapping

from gpupoold.api.records import Resources, Shape, Tenant
from gpupoold.api.records.demand import PodSet
from gpupoold.api.records.schedulers import VOLCANO_GROUP, VOLCANO_TASK, Group, Queue
from gpupoold.policy.demand.gangs import Job, JobDemand, from_pod_group, from_templates
from gpupoold.policy.demand.reshape import devices


def job_of(pod: Tenant) -> tuple[str | None, str]:
    role = pod.annotations.get(VOLCANO_TASK) or pod.shape.labels.get(VOLCANO_TASK, "")
    return pod.annotations.get(VOLCANO_GROUP), role


def demand(job: Job) -> JobDemand:
    group = job.objects.get("PodGroup")
    if group and _waits_for_quota(job, group):
        return None
    if group and job.pods < group.minimum:
        queued = group.phase in ("", "Pending") and not (job.pods or job.held)
        starting = job.has_demand and group.phase != "Running"
        if (queued or starting) and (templates := _templates(job, group)):
            # Every new group is Pending for a moment; only a condition says that it was refused.
            refused = queued and bool(group.reasons)
            return from_templates(job, templates, group.priority, urgent=refused)
    return from_pod_group(job)


def _waits_for_quota(job: Job, group: Group) -> bool:
    """A PodGroup reads the same whether its queue or the cluster is full, so ask the queue."""
    # Once a job has begun, its queue's tally includes it, and only its next pod is in question.
    asked: Resources = group.resources
    if job.placed or not asked:
        asked = next((kind.pod.shape.requests for kind in job.pending), {})
    name, seen = group.queue, set()
    while (queue := job.shared[Queue].get(name)) and name not in seen:
        if not queue.open or any(0 < asked.get(r, 0) > left for r, left in queue.room.items()):
            return True
        seen.add(name)
        name = queue.parent
    return False


def _templates(job: Job, group: Group) -> Mapping[str, PodSet]:
    if owner := job.objects.get("Job"):
        return owner.templates
    if not group.resources:
        return {}
    # This is a guess from the totals. A launcher has no GPU, so 16 GPUs in 3 pods are 2 pods of 8.
    cards = max(devices(group.resources).values(), default=group.minimum)
    count = next(n for n in range(min(cards, group.minimum), 0, -1) if cards % n == 0)
    requests = {name: -(-total // count) for name, total in group.resources.items()}
    return {"": PodSet(Shape(requests | {"pods": 1}, group.namespace), count)}
