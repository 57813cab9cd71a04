"""Volcano, which creates most jobs' pods only once it has enqueued their PodGroup."""

from collections import Counter

import attrs

from gpupoold.api.records import Resources, Shape, Tenant, Toleration, Waiting
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.api.records.schedulers import (
    VOLCANO_GATE,
    VOLCANO_GROUP,
    VOLCANO_TASK,
    Group,
    Queue,
    VolcanoGroup,
)
from gpupoold.policy.demand.gangs import (
    Job,
    JobDemand,
    from_pod_group,
    from_pod_sets,
    from_pods,
    from_templates,
)
from gpupoold.policy.demand.quotas import Limit, with_parents
from gpupoold.policy.demand.reshape import anywhere, devices


def job_of(pod: Tenant) -> tuple[str | None, str]:
    role = pod.annotations.get(VOLCANO_TASK) or pod.shape.labels.get(VOLCANO_TASK, "")
    return pod.annotations.get(VOLCANO_GROUP), role


def lifts_gate(pod: Tenant, waiting: Waiting) -> bool:
    """Volcano lifts its own gate once the job is enqueued, which borrowers can prevent."""
    return pod.annotations.get(VOLCANO_GATE) == "true" and waiting.verdict == "SchedulingGated"


def demand(job: Job) -> JobDemand:
    if not isinstance(group := job.objects.get("PodGroup"), VolcanoGroup):
        return from_pod_group(job)
    if not all(queue.open for queue in with_parents(job.shared[Queue], group.queue)):
        return None
    lacks_pods = job.pods < group.minimum and not group.made_for_pods
    if group.phase not in ("", "Pending"):
        starting = lacks_pods and job.has_demand and group.phase != "Running"
        return _before_pods(job, group, urgent=False) if starting else from_pod_group(job)
    if lacks_pods and not job.held:
        # Every new group is Pending for a moment. Before 1.12 a condition says that it was refused.
        outcome = _before_pods(job, group, urgent=bool(group.reasons))
    else:
        outcome = from_pods(job, group.minimum, group, urgent=job.refused > 0)
    if not isinstance(outcome, Demand):
        return outcome
    # To stay Pending is all the verdict that it may ever get.
    refused = outcome.refused or group.phase == "Pending"
    return attrs.evolve(outcome, min_resources=group.resources, refused=refused)


def limits(job: Job) -> tuple[Limit, ...]:
    """A PodGroup reads the same whether its queue or the cluster is full, so ask the queue."""
    group = job.objects.get("PodGroup")
    return tuple(
        Limit(f"Volcano Queue {queue.name}", resource, left)
        for queue in with_parents(job.shared[Queue], group.queue if group else "")
        for resource, left in queue.room.items()
    )


def inqueue(job: Job) -> Resources:
    """What the job counts for when Volcano asks whether the cluster has room to enqueue another."""
    if not (group := job.objects.get("PodGroup")):
        return {}
    if group.phase == "Running" and job.placed.total() >= group.minimum:
        return Counter(group.resources) - job.allocated  # such as a Spark driver's executors
    return group.resources if group.phase == "Inqueue" and not (job.placed or job.held) else {}


def _before_pods(job: Job, group: Group, *, urgent: bool) -> JobDemand:
    if owner := job.objects.get("Job"):
        return from_templates(job, owner.templates, group.priority, urgent)
    members = group.minimum - job.placed.total()
    totals = {name: -(-n * members // group.minimum) for name, n in group.resources.items()}
    # If no guess fits, the totals get it enqueued, and its pods then say what they need.
    outcome = from_pod_sets(job, anywhere(totals, group.namespace), group.priority, urgent)
    if not isinstance(outcome, Demand):
        return None
    return attrs.evolve(outcome, preferred=_guesses(totals, members, group.namespace))


def _guesses(totals: Resources, members: int, namespace: str) -> tuple[tuple[PodSet], ...]:
    """Equal pods, with or without a launcher that has no GPU. The likelier come first."""
    held = devices(totals)
    gpus = [n for name, n in held.items() if name.endswith("/gpu")]
    cards = max(gpus or held.values(), default=members)
    counts = [n for n in (members, members - 1) if n and cards % n == 0]
    counts = counts or [next(n for n in range(min(cards, members), 0, -1) if cards % n == 0)]
    # Pods mostly take 1, 2, 4 or 8 cards, so 24 GPUs in 4 pods are 3 x 8 sooner than 4 x 6.
    counts.sort(key=lambda n: (cards // n).bit_count() > 1)
    tolerations = tuple(Toleration(name, "Exists") for name in held)
    requests = ({name: -(-total // n) for name, total in totals.items()} for n in counts)
    return tuple(
        (PodSet(Shape(each | {"pods": 1}, namespace, tolerations=tolerations), count),)
        for each, count in zip(requests, counts, strict=True)
    )
