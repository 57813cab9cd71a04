"""Whether each of the operator's drains had a cause, and was given its time: promise 3.

Doubt never delays a reclaim, so the operator may act on a stale cache, and a refused delete may
land late. A cause therefore counts if it held in any state since the last calm spell. The drain's
Event narrows which cause to look for, and can never stand in for one. But an operator that started
the borrower has read its pool, and no earlier state of the pool counts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import attrs

from benchmarks.faults.history import Calm, Change, History, Verdict
from benchmarks.faults.world import BRAKE, Pod, World, total
from tests.support.audit import Write

PAST_CAUSE = "a drain's cause had passed by the time that it landed"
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
_PATIENCE = 3  # seconds in which a tenant that may preempt is the scheduler's business
_FORCE_AFTER = 5


def check_drains(history: History, verdict: Verdict) -> None:
    creates, deletes, reasons = history.first("create"), history.first("delete"), history.reasons()
    spent: dict[str, set[str]] = defaultdict(set)  # by tenant, the drains that only it explains
    tried: dict[str, set[str]] = defaultdict(set)  # by tenant, the nodes of its other room
    grace = {}
    for change in history.changes():
        borrower, write = change.pod, deletes.get(change.pod.name)
        if not (borrower.pool and borrower.deleting) or borrower.name in grace:
            continue
        grace[borrower.name] = borrower.grace
        if borrower.preempted or not write or write.user not in history.operators:
            continue
        verdict.judged["drains"] += 1
        calm = history.last_calm(change.before.revision)
        reason, named = reasons.get(borrower.name, ("", ""))
        create = creates.get(borrower.name)
        own = create and create.user == write.user
        read = history.last_read(create, borrower.pool) if own else None
        known = history.at(read.revision).revision if read else 0
        drain = _Drain(change, write, reason, named, known, spent)
        window = history.between(calm.since, change.before.revision)
        causes = set(drain.causes(window))
        if causes:
            verdict.allowances[PAST_CAUSE] += not any(drain.causes([change.before]))
            if len(causes) == 1:
                spent[causes.pop()].add(borrower.name)
        elif _tries_other_room(drain, window, tried):
            verdict.allowances[OTHER_ROOM] += 1
        elif excuse := _excuse(history, drain, window, calm):
            verdict.allowances[excuse] += 1
        else:
            stated = " ".join(filter(None, (reason or "no Event", named)))
            where = f"on {borrower.place} at revision {change.after.revision}"
            verdict.broke(3, f"{borrower.name} was drained {where} without cause ({stated})")
    for write in history.writes:
        ours = write.user in history.operators and write.verb == "delete" and write.granted
        if not ours or write.name not in grace:
            continue
        given = write.request.get("gracePeriodSeconds", grace[write.name])
        if given == 0:
            verdict.judged["forced deletes"] += 1
            had = write.received - deletes[write.name].received
            if had < grace[write.name] + _FORCE_AFTER:
                verdict.broke(3, f"{write.name} was force-deleted {had:.1f} s into its drain")
        elif given < grace[write.name]:
            verdict.broke(3, f"{write.name} was given only {given} s to drain")


@attrs.frozen
class _Drain:
    change: Change
    write: Write
    reason: str
    named: str
    known: int  # the oldest revision of the pool that the operator can have had
    spent: dict[str, set[str]]

    def causes(self, window: list[World], unseen: Sequence[Pod] = ()) -> Iterator[str]:
        """A tenant's name, or else a reason."""
        yield from self._limits(window, unseen)
        yield from self.tenants(window)

    def _limits(self, window: list[World], unseen: Sequence[Pod]) -> Iterator[str]:
        borrower, node = self.change.pod, self.change.pod.place
        most = total(pod for pod in unseen if pod.pool == borrower.pool)
        most += max(total(world.staying(pool=borrower.pool)) for world in window)
        replicas = sum(pod.workload == borrower.workload for pod in unseen)
        replicas += max(len(w.staying(workload=borrower.workload)) for w in window)
        for world in window:
            pool, wanted = world.pool_of(borrower), world.workloads.get(borrower.workload)
            # The brake is an annotation, so a read cannot tell that it was on and is off again.
            counts = world.revision >= self.known
            closed = pool and pool.closed and (counts or pool.closed == BRAKE)
            held = {
                "PoolRemoved": counts and not pool,
                "InferenceDisabled": closed,
                "ScheduleInactive": closed,
                "OverCapacity": counts and pool and most > pool.cap,
                "NodeUnavailable": node not in _usable(world),
                "ScaleDown": not wanted or replicas > wanted.replicas,
                "Displaced": self.reason in ("", "Displaced")
                and _outranked(world, borrower, unseen),
                "Unhealthy": world.pods.get(borrower.name, borrower).ended,
            }
            yield from (why for why in held if held[why] and self.reason in ("", why))

    def tenants(self, window: list[World]) -> Iterator[str]:
        # The watch on nodes may be at another moment than the watch on pods.
        steady = set.intersection(*map(_usable, window))
        seen = {name: each for world in window for name, each in world.nodes.items()}
        reclaim = self.reason in ("", "TenantReclaim", "Unhealthy")
        for world in window:
            world = world if world.nodes == seen else attrs.evolve(world, nodes=seen)
            if reclaim and self._in_the_way(world):
                yield "unbound"
            for tenant in world.waiting:
                # Until the kubelet has rejected it, such a pod overfills its node.
                told = reclaim or (tenant.names_node and self.reason == "OverCapacity")
                if told and self._needs(world, tenant, steady):
                    yield tenant.name

    def _in_the_way(self, world: World) -> bool:
        """One that is not bound yet serves nobody, and could beat a tenant to the room."""
        borrower = self.change.pod
        then = world.pods.get(borrower.name)
        if then.node if then else borrower.ready:
            return False
        short = world.room(borrower.pin) < (0 if then else borrower.gpus)
        return bool((then and then.unschedulable) or short or world.contested(borrower.pin))

    def _needs(self, world: World, tenant: Pod, steady: set[str]) -> bool:
        node = self.change.pod.place
        # Kueue gives no verdict on a job that is like one which it has just turned down.
        like = world.waiting if tenant.queued else [tenant]
        refused = any(each.unschedulable and each.queued == tenant.queued for each in like)
        due = tenant.names_node or (refused and not tenant.preempts)
        if self.named not in ("", tenant.job or tenant.name) or node not in world.homes(tenant):
            return False
        if not due and self.write.received < tenant.created + _PATIENCE:
            return False
        world = world.without(self.spent[tenant.name])
        known = {node} if tenant.nominated == node else {node, *steady}

        def certain(home: str) -> int:
            return world.room(home) - world.contested(home, but=tenant.name) if home in known else 0

        return not world.fits(tenant, certain)


def _usable(world: World) -> set[str]:
    return world.nodes.keys() - {pod.place for pod in world.pods.values() if pod.unreadable}


def _outranked(world: World, borrower: Pod, unseen: Sequence[Pod]) -> bool:
    """Whether a workload that lacks replicas has a higher QoS, or the same and fewer GPUs."""
    if not (own := world.workloads.get(borrower.workload)):
        return False
    others = (pod for pod in (*world.staying(), *unseen) if pod.name != borrower.name)
    left = total(pod for pod in others if pod.workload == borrower.workload)
    for name, rival in world.workloads.items():
        has = world.staying(workload=name)
        fairer = rival.priority == own.priority and total(has) + rival.gpus <= left
        if len(has) < rival.replicas and (rival.priority > own.priority or fairer):
            return True
    return False


def _tries_other_room(drain: _Drain, window: list[World], tried: dict[str, set[str]]) -> bool:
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


def _excuse(history: History, drain: _Drain, window: list[World], calm: Calm) -> str:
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


def _outranked_soon(history: History, drain: _Drain, window: list[World]) -> bool:
    """The operator counts a drain from when it decides on it, and sends several at once."""
    borrower, write = drain.change.pod, drain.write
    leaving = {
        name
        for name, delete in history.first("delete").items()
        if delete.user == write.user and abs(delete.received - write.received) < _PLANNED_AHEAD
    }
    leaving -= {pod.name for pod in drain.change.before.borrowers(workload=borrower.workload)}
    return any(_outranked(world.without(leaving), borrower, ()) for world in window)


def _beliefs(
    history: History, drain: _Drain, window: list[World]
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
        return {name: queued[name] for name in queued.keys() - world.jobs.keys() - {drain.named}}

    def without_volumes(world: World) -> dict[str, Pod]:
        troubled = (p for p in world.waiting if p.volume and history.during(p.created, at))
        return {pod.name: attrs.evolve(pod, volume="") for pod in troubled}

    return {
        PLANNED: lambda _: planned,
        NO_NEXT_TRY: lambda _: awaited,
        LEFT_QUEUE: still_queued,
        UNSEEN_VOLUME: without_volumes,
    }
