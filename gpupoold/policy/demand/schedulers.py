"""How each scheduler says that a tenant waits. One module a scheduler, one table for them all."""

from collections.abc import Callable, Mapping

from gpupoold.api.records import Tenant
from gpupoold.api.records.schedulers import Scheduler, Shared
from gpupoold.policy.demand import coscheduling, kai, kubernetes, kueue, volcano, yunikorn
from gpupoold.policy.demand.gangs import Job, Membership, Outcome

DEMAND: Mapping[Scheduler, Callable[[Job, Mapping[str, Shared]], Outcome]] = {
    Scheduler.COSCHEDULING: coscheduling.demand,
    Scheduler.KAI: kai.demand,
    Scheduler.KUBERNETES: kubernetes.demand,
    Scheduler.KUEUE: kueue.demand,
    Scheduler.VOLCANO: volcano.demand,
    Scheduler.YUNIKORN: yunikorn.demand,
}


def membership(pod: Tenant) -> Membership | None:
    """The job that a pod belongs to. Kueue can sit on top of any scheduler, and has the last word
    only where it places the pods itself."""
    if not (pod.annotations or pod.group):  # nearly every pod
        return coscheduling.membership(pod) or kueue.membership(pod)
    return (
        (kueue.membership(pod) if kueue.places(pod) else None)
        or volcano.membership(pod)
        or kai.membership(pod)
        or yunikorn.membership(pod)
        or kubernetes.membership(pod)
        or coscheduling.membership(pod)
        or kueue.membership(pod)
    )
