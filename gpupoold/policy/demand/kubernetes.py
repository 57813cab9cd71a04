"""Kubernetes' own gangs: Workloads in 1.35, PodGroups since."""

from gpupoold.api.records import Tenant
from gpupoold.api.records.schedulers import GangSizes
from gpupoold.policy.demand.gangs import Job, JobDemand, from_pod_group, from_pods


def job_of(pod: Tenant) -> tuple[str | None, str]:
    return pod.group, ""


def demand(job: Job) -> JobDemand:
    workload, _, rest = job.name.partition("/")
    if rest and (sizes := job.shared[GangSizes].get(f"{job.namespace}/{workload}")):
        return from_pods(job, sizes.minimums.get(rest.partition("/")[0], 0), urgent=job.refused > 0)
    return from_pod_group(job)
