"""The coscheduling plugin of scheduler-plugins."""

from gpupoold.api.records import Tenant
from gpupoold.policy.demand.gangs import from_pod_group

demand = from_pod_group


def job_of(pod: Tenant) -> tuple[str | None, str]:
    return pod.shape.labels.get("scheduling.x-k8s.io/pod-group"), ""
