"""The list of schedulers, and what they say about one pod."""

from typing import NamedTuple

from gpupoold.api.records import Tenant, Waiting
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.api.records.schedulers import Scheduler
from gpupoold.policy.demand import (
    coscheduling,
    kai,
    kubernetes,
    tensorfusion,
    volcano,
    yunikorn,
)
from gpupoold.policy.demand.gangs import Job
from gpupoold.policy.demand.kueue import jobs as kueue
from gpupoold.policy.demand.quotas import Limit

# `job_of` gives a pod's job and role, and `demand` what a job needs. The first to name a job has
# the pod. Kueue can sit on top of any scheduler, so it is last, unless it places the pod itself.
SCHEDULERS = {
    Scheduler.VOLCANO: (volcano.job_of, volcano.demand),
    Scheduler.KAI: (kai.job_of, kai.demand),
    Scheduler.YUNIKORN: (yunikorn.job_of, yunikorn.demand),
    Scheduler.KUBERNETES: (kubernetes.job_of, kubernetes.demand),
    Scheduler.COSCHEDULING: (coscheduling.job_of, coscheduling.demand),
    Scheduler.KUEUE: (kueue.job_of, kueue.demand),
}
_LIMITS = {
    Scheduler.VOLCANO: volcano.limits,
    Scheduler.KAI: kai.limits,
    Scheduler.YUNIKORN: yunikorn.limits,
}
_REFUSALS = ("Unschedulable", "Schedulable")  # Volcano says the second if only its gang fails


class Membership(NamedTuple):
    scheduler: Scheduler
    name: str
    role: str


def membership(pod: Tenant) -> Membership | None:
    kueue_first = pod.annotations and kueue.places(pod)
    for scheduler in (Scheduler.KUEUE, *SCHEDULERS) if kueue_first else SCHEDULERS:
        job_of, _ = SCHEDULERS[scheduler]
        name, role = job_of(pod)
        if name:
            return Membership(scheduler, name, role)
    return None


def limits(job: Job) -> tuple[Limit, ...]:
    """What the job's demand, or each of its pods' own, must stay within."""
    return _LIMITS[job.scheduler](job) if job.scheduler in _LIMITS else ()


def held(pod: Tenant, waiting: Waiting) -> bool:
    """Whether it waits for something that no drain can give."""
    gated = waiting.gated and not volcano.lifts_gate(pod, waiting)
    return gated or (waiting.over_quota and not waiting.nominated) or yunikorn.holds(pod, waiting)


def refused(waiting: Waiting) -> bool:
    return waiting.verdict in _REFUSALS


def urgent(waiting: Waiting) -> bool:
    """Whether nobody else is going to make room for it."""
    preempts = waiting.preempts and waiting.scheduler == "default-scheduler"
    return refused(waiting) and not preempts and not waiting.nominated


def needs(pod: Tenant, waiting: Waiting) -> PodSet:
    return tensorfusion.needs(pod, waiting) or kai.needs(pod, waiting) or PodSet(pod.shape)


def pod_demand(pod: Tenant, waiting: Waiting) -> Demand:
    name, owner = f"pod {pod.shape.namespace}/{pod.name}", waiting.owner or pod.uid
    demand = Demand(
        pod.uid,
        name,
        owner,
        (needs(pod, waiting),),
        urgent(waiting),
        waiting.nominated,
        pod.priority,
        refused=refused(waiting),
    )
    return tensorfusion.refined(pod, waiting, demand)
