"""Apache YuniKorn, which reserves a gang's room with placeholder pods and then swaps them."""

from collections.abc import Mapping

from gpupoold.api.records import Tenant, Waiting, schedulers
from gpupoold.api.records.schedulers import Scheduler, Shared
from gpupoold.policy.demand.gangs import Job, Membership, Outcome, at_least


def membership(pod: Tenant) -> Membership | None:
    if not _placeholder(pod):
        return None
    labels = pod.shape.labels
    app = pod.annotations.get(schedulers.YUNIKORN_APP) or labels.get(schedulers.YUNIKORN_APP)
    name = app or labels.get("applicationId")
    return Membership(Scheduler.YUNIKORN, name) if name else None


def holds(pod: Tenant, waiting: Waiting) -> bool:
    """Whether it waits for its queue's quota, or for the placeholder that stands in for it."""
    stood_in_for = schedulers.YUNIKORN_TASK_GROUP in pod.annotations and not _placeholder(pod)
    unseen = waiting.scheduler == "yunikorn" and not waiting.verdict
    return waiting.verdict == "SchedulingSkipped" or (stood_in_for and unseen)


def demand(job: Job, _: Mapping[str, Shared]) -> Outcome:
    size = max(int(job.annotations.get(schedulers.YUNIKORN_TASK_GROUPS, 0)), job.pods + job.held)
    return at_least(job, size, {}, urgent=job.refused > 0)


def _placeholder(pod: Tenant) -> bool:
    return pod.annotations.get(schedulers.YUNIKORN_PLACEHOLDER) == "true"
