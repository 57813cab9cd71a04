"""Apache YuniKorn, which reserves a gang's room with placeholder pods and then swaps them."""

from gpupoold.api.records import Tenant, Waiting, schedulers
from gpupoold.policy.demand.gangs import Job, JobDemand, from_pods


def job_of(pod: Tenant) -> tuple[str | None, str]:
    labels = pod.shape.labels
    app = pod.annotations.get(schedulers.YUNIKORN_APP) or labels.get(schedulers.YUNIKORN_APP)
    return (app or labels.get("applicationId")) if _placeholder(pod) else None, ""


def holds(pod: Tenant, waiting: Waiting) -> bool:
    """Whether it waits for its queue's quota, or for the placeholder that stands in for it."""
    stood_in_for = schedulers.YUNIKORN_TASK_GROUP in pod.annotations and not _placeholder(pod)
    unseen = waiting.scheduler == "yunikorn" and not waiting.verdict
    return waiting.verdict == "SchedulingSkipped" or (stood_in_for and unseen)


def demand(job: Job) -> JobDemand:
    size = max(int(job.annotations.get(schedulers.YUNIKORN_TASK_GROUPS, 0)), job.pods + job.held)
    return from_pods(job, size, urgent=job.refused > 0)


def _placeholder(pod: Tenant) -> bool:
    return pod.annotations.get(schedulers.YUNIKORN_PLACEHOLDER) == "true"
