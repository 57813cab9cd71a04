"""Apache YuniKorn, which reserves a gang's room with placeholder pods and then swaps them.

Each second it marks `Unschedulable` the waiting pods that fit in their queue's quota. Of those
that do not, it says nothing.
"""

from gpupoold.api.names import AMD_GPU, NVIDIA_GPU
from gpupoold.api.records import Borrower, Labels, Tenant, Waiting, schedulers
from gpupoold.policy.demand.gangs import PER_POD, Job, JobDemand, from_pods
from gpupoold.policy.demand.quotas import Limit

_PODS = "/pods"  # after an application's ID, this names the job of its pods that are no gang
_UNSCHEDULABLE = "Unschedulable"


def job_of(pod: Tenant) -> tuple[str | None, str]:
    """A pod's role is its verdict, so that the job counts those that are within quota."""
    waiting = pod.waiting
    if _placeholder(pod):
        return _application(pod.shape.labels, pod.annotations), ""
    if not waiting or waiting.scheduler != "yunikorn" or _is_pinned(pod):
        return None, ""
    return (_application(pod.shape.labels, pod.annotations) or "") + _PODS, waiting.verdict


def holds(pod: Tenant, waiting: Waiting) -> bool:
    """Whether it waits for the placeholder that stands in for it, or was skipped for quota."""
    stood_in_for = schedulers.YUNIKORN_TASK_GROUP in pod.annotations and not _placeholder(pod)
    unseen = waiting.scheduler == "yunikorn" and not waiting.verdict
    return waiting.verdict == "SchedulingSkipped" or (stood_in_for and unseen)


def has_taken_over(borrower: Borrower) -> bool:
    """Its webhook gives an application ID to each pod that it moves to YuniKorn."""
    return bool(_application(borrower.shape.labels, {}))


def demand(job: Job) -> JobDemand:
    # Borrowers that YuniKorn schedules count in a queue, so they may be what has filled it.
    in_doubt = bool(job.shared.taken_over)
    if job.name.endswith(_PODS):
        return PER_POD if job.refused or in_doubt else None
    if job.refused < job.pending.total() and not in_doubt:
        return None
    size = max(int(job.annotations.get(schedulers.YUNIKORN_TASK_GROUPS, 0)), job.pods + job.held)
    return from_pods(job, size, urgent=job.refused > 0)


def limits(job: Job) -> tuple[Limit, ...]:
    """The quota has room for at least what the marked pods ask.

    One of those may fit on no node. It then uses that room up only in YuniKorn's marking, and an
    unmarked pod that fits would be bound, however large.
    """
    if not job.name.endswith(_PODS) or job.shared.taken_over or job.refused == job.pending.total():
        return ()
    marked = [(kind.pod.shape, n) for kind, n in job.pending.items() if kind.role == _UNSCHEDULABLE]
    shapes = [kind.pod.shape for kind in job.pending]
    where = f"YuniKorn application {job.namespace}/{job.name.removesuffix(_PODS)}"
    return tuple(
        Limit(
            where,
            name,
            max(
                sum(shape.requests.get(name, 0) * n for shape, n in marked),
                *(shape.requests.get(name, 0) for shape in shapes),
            ),
        )
        for name in (NVIDIA_GPU, AMD_GPU)
    )


def _application(labels: Labels, annotations: Labels) -> str | None:
    named = labels.get(schedulers.YUNIKORN_APP) or annotations.get(schedulers.YUNIKORN_APP)
    return named or labels.get("applicationId") or labels.get("spark-app-selector")


def _placeholder(pod: Tenant) -> bool:
    return any(pod.annotations.get(key) == "true" for key in schedulers.YUNIKORN_PLACEHOLDER)


def _is_pinned(pod: Tenant) -> bool:
    """As a DaemonSet's pod is, which YuniKorn never marks."""
    return any(each.key == "metadata.name" for term in pod.shape.node_affinity for each in term)
