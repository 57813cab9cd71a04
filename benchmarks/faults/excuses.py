"""The few cases in which a drain without a cause is counted, and is no violation."""

from collections.abc import Callable

import attrs

from benchmarks.faults.causes import Drain, outranked
from benchmarks.faults.history import Calm, History
from benchmarks.faults.world import Pod, World

FALSE_CLOCK = "a clock that had jumped made a short loss of the hub look like a long one"
LOST_CREATES = "creates that got no answer counted against a cap that had been lowered"
OVERTAKEN = "a borrower was started while the hub answered a report that had no room for it"
OTHER_ROOM = "other room was tried for a tenant that had left its own unused"
PLANNED = "room elsewhere was held for a borrower that was about to be created"
NO_NEXT_TRY = "room was cleared for the next try of a rejected pod, which never came"
UNSEEN_VOLUME = "a tenant came during a fault, which may have hidden its volume"
SAME_ROUND = "a displacement landed before the drains that had left its rival short"
LEFT_QUEUE = "room was still held for a job that had just left its queue"
_PLANNED_AHEAD = 5  # seconds from a decision to its write
_UNUSED_AFTER, _MOST_TRIES = 15, 3
_SYNC_TIMEOUT = 10
_UNKNOWN_FOR = 60  # seconds within which the operator has learned that such a create failed


def tries_other_room(drain: Drain, window: list[World], tried: dict[str, set[str]]) -> bool:
    """Whether it is one of the few tries for a tenant that has waited long, with room free."""
    node = drain.change.pod.place
    for world in window:
        for tenant in world.waiting:
            if (
                drain.named == (tenant.job or tenant.name)
                and drain.write.received >= tenant.created + _UNUSED_AFTER
                and world.fits(tenant, world.free)
                and node in world.homes(tenant)
                and drain.change.before.room(node) < tenant.gpus * tenant.count
            ):
                tried[drain.named].add(node)
                return len(tried[drain.named]) <= _MOST_TRIES * tenant.count
    return False


def excuse_for(history: History, drain: Drain, window: list[World], calm: Calm) -> str:
    """What the operator can have believed, although no state of the cluster shows it."""
    borrower, user, at = drain.change.pod, drain.write.user, drain.write.received
    # A fault may cost a drain its Event.
    untold = not drain.reason and history.during(at, at + 1)
    if any(drain.causes(window, history.lost_creates(user, at - _UNKNOWN_FOR, at))):
        return LOST_CREATES
    for excuse, pods in _beliefs(history, drain, window).items():
        believed = [attrs.evolve(world, pods={**world.pods, **pods(world)}) for world in window]
        if drain.reason in ("", "TenantReclaim") and any(drain.tenants(believed)):
            return excuse
    if drain.reason in ("", "Displaced") and _outranked_soon(history, drain, window):
        return SAME_ROUND
    young = at - borrower.created < _SYNC_TIMEOUT
    if history.hub and young and (untold or drain.reason == "ScaleDown"):
        return OVERTAKEN
    both = {"clock jump", "hub restart"} <= history.during(calm.at, at)
    return FALSE_CLOCK if both and (untold or drain.reason == "Disconnected") else ""


def _outranked_soon(history: History, drain: Drain, window: list[World]) -> bool:
    """The operator counts a drain from when it decides on it, and sends several at once."""
    borrower, write = drain.change.pod, drain.write
    leaving = {
        name
        for name, delete in history.first("delete").items()
        if delete.user == write.user and abs(delete.received - write.received) < _PLANNED_AHEAD
    }
    leaving -= {pod.name for pod in drain.change.before.borrowers(workload=borrower.workload)}
    return any(outranked(world.without(leaving), borrower, ()) for world in window)


def _beliefs(
    history: History, drain: Drain, window: list[World]
) -> dict[str, Callable[[World], dict[str, Pod]]]:
    """For each excuse, the pods that the operator would add to a world, or see differently."""
    at, node = drain.write.received, drain.change.pod.place
    sent = history.sent(drain.write.user, at - _PLANNED_AHEAD, at + _PLANNED_AHEAD)
    known = {name for world in window for name in world.pods}
    planned = {pod.name: pod for pod in sent if pod.name not in known and pod.pin != node}
    awaited = {
        pod.name: Pod(pod.name, pod.gpus, pin=pod.place, job=pod.job, names_node=True)
        for pod in history.abandoned(at, drain.change.before.revision)
    }

    queued = {job.name: job for world in window for job in world.jobs.values() if job.queued}

    def still_queued(world: World) -> dict[str, Pod]:
        left = queued.keys() - world.jobs.keys()
        silent = "watch silent until noticed" in history.during(at, at)
        return {name: queued[name] for name in left if silent or name != drain.named}

    def without_volumes(world: World) -> dict[str, Pod]:
        troubled = (p for p in world.waiting if p.volume and history.during(p.created, at))
        return {pod.name: attrs.evolve(pod, volume="") for pod in troubled}

    return {
        PLANNED: lambda _: planned,
        NO_NEXT_TRY: lambda _: awaited,
        LEFT_QUEUE: still_queued,
        UNSEEN_VOLUME: without_volumes,
    }
