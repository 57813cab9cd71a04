"""The coscheduling plugin of scheduler-plugins."""

from collections import Counter

import attrs

from gpupoold.api.records import Tenant
from gpupoold.api.records.demand import Demand
from gpupoold.api.records.schedulers import FLUSH
from gpupoold.policy.demand.gangs import Job, JobDemand, from_pod_group, from_pods
from gpupoold.policy.demand.reshape import anywhere, total_requests


def job_of(pod: Tenant) -> tuple[str | None, str]:
    return pod.shape.labels.get("scheduling.x-k8s.io/pod-group"), ""


def demand(job: Job) -> JobDemand:
    """Until the cluster has a group's `minResources` free, the plugin tries no node.

    It is not told when a pod leaves, so it may not see that they are free for minutes.
    """
    if not ((group := job.objects.get("PodGroup")) and group.resources):
        return from_pod_group(job)
    outcome = from_pods(job, group.minimum, group, urgent=job.refused > 0)
    if not isinstance(outcome, Demand):
        return outcome
    beyond = {} if job.placed else Counter(group.resources) - total_requests(outcome.pod_sets)
    pod_sets = outcome.pod_sets + anywhere(beyond, job.namespace)
    return attrs.evolve(outcome, pod_sets=pod_sets, requeue=FLUSH)
