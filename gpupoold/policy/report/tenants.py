"""What is said of a waiting tenant."""

from gpupoold.policy.demand.refusals import stands_in
from gpupoold.policy.reclaim.states import State, WaitingTenant
from gpupoold.policy.state.ledger import Placement

PUT_OFF = (State.BACKING_OFF, State.UNHEARD, State.BEHIND)  # listed without room


def describe_wait(tenant: WaitingTenant) -> str:
    where = _listed(tenant.placement)
    match tenant.state:
        case State.UNDECIDED:
            return "its scheduler has the first word"
        case State.UNSCHEDULABLE:
            return "it would not fit with every borrower gone, so nothing is drained"
        case State.BEHIND:
            return "the jobs ahead of it will use up its quota, or block its queue"
        case State.BACKING_OFF:
            return "it or a sibling did not bind after a drain, so nothing more is drained for now"
        case State.UNHEARD:
            return "its scheduler says nothing of it, so nothing is kept or drained until it does"
        case State.SET_ASIDE:
            return "gpupoold failed to judge it, and will try again"
        case State.GONE:
            return f"it has stopped asking; its room on {where} is kept in case it is back"
    if other := _listed(tenant.other_room):
        return f"it has not used its room on {where}, so room on {other} is tried too"
    if tenant.free_since is None:
        return f"room is being cleared for it on {where}"
    if stands_in(tenant.demand):
        return f"the kubelet refused it; room is kept for its next try on {where}"
    if tenant.rounds:
        return f"it has not used its room on {where}, nor other room; more will be tried later"
    return f"room is free for it on {where}; it waits for its scheduler"


def _listed(room: Placement) -> str:
    nodes = sorted(room)
    return ", ".join(nodes[:3]) + (f" and {len(nodes) - 3} more" if nodes[3:] else "")
