"""The coscheduling plugin of scheduler-plugins."""

from collections.abc import Mapping

from gpupoold.api.records import Tenant
from gpupoold.api.records.schedulers import Scheduler, Shared
from gpupoold.policy.demand.gangs import Job, Membership, Outcome, gang


def membership(pod: Tenant) -> Membership | None:
    name = pod.shape.labels.get("scheduling.x-k8s.io/pod-group")
    return Membership(Scheduler.COSCHEDULING, name) if name else None


def demand(job: Job, _: Mapping[str, Shared]) -> Outcome:
    return gang(job, job.objects.get("PodGroup"), urgent=job.refused > 0)
