"""One pod's wait. This is the whole of kube-scheduler's dialect, and the root of every other."""

from gpupoold.api.records import Tenant, Waiting
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.demand import kai, tensorfusion, yunikorn

_REFUSALS = ("Unschedulable", "Schedulable")  # Volcano's second: it fits, and its gang does not


def held(pod: Tenant, waiting: Waiting) -> bool:
    """Whether it waits for something that no drain can give."""
    return waiting.gated or yunikorn.holds(pod, waiting)


def refused(waiting: Waiting) -> bool:
    return waiting.verdict in _REFUSALS


def stranded(waiting: Waiting) -> bool:
    """Whether nobody else is going to make room for it."""
    preempts = waiting.preempts and waiting.scheduler == "default-scheduler"
    return refused(waiting) and not preempts and not waiting.nominated


def needs(pod: Tenant, waiting: Waiting) -> PodSet:
    return tensorfusion.needs(pod, waiting) or kai.needs(pod, waiting) or PodSet(pod.shape)


def demand(pod: Tenant) -> Demand | None:
    waiting = pod.waiting
    if not waiting or held(pod, waiting):
        return None
    return Demand(
        key=pod.uid,
        name=f"pod {pod.shape.namespace}/{pod.name}",
        owner=waiting.owner or pod.uid,
        pod_sets=(needs(pod, waiting),),
        urgent=stranded(waiting),
        nominated=waiting.nominated,
        priority=pod.priority,
    )
