"""Kubernetes' own gangs: Workloads in 1.35, PodGroups since."""

from collections.abc import Mapping

from gpupoold.api.records import Tenant
from gpupoold.api.records.schedulers import GangSizes, Scheduler, Shared
from gpupoold.policy.demand.gangs import Job, Membership, Outcome, at_least, gang


def membership(pod: Tenant) -> Membership | None:
    return Membership(Scheduler.KUBERNETES, pod.group) if pod.group else None


def demand(job: Job, shared: Mapping[str, Shared]) -> Outcome:
    workload, _, rest = job.name.partition("/")
    sizes = shared.get(f"{job.namespace}/{workload}")
    if rest and isinstance(sizes, GangSizes):
        minimum = sizes.minimums.get(rest.partition("/")[0], 0)
        return at_least(job, minimum, {}, urgent=job.refused > 0)
    return gang(job, job.objects.get("PodGroup"), urgent=job.refused > 0)
