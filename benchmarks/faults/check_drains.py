"""Whether each of the operator's drains had a cause, and was given its time: promise 3.

Doubt never delays a reclaim, so the operator may act on a stale cache, and a refused delete may
land late. A cause therefore counts if it held in any state since the last calm spell. The drain's
Event narrows which cause to look for, and can never stand in for one. But an operator that started
the borrower has read its pool, and no earlier state of the pool counts.
"""

from collections import defaultdict
from collections.abc import Iterator

import attrs

from benchmarks.faults.history import Calm, Change, History, Verdict
from benchmarks.faults.world import BRAKE, Pod, World
from tests.support.audit import Write

PAST_CAUSE = "a drain's cause had passed by the time that it landed"
FALSE_CLOCK = "a clock that had jumped made a short loss of the hub look like a long one"
LOST_CREATES = "creates that got no answer counted against a cap that had been lowered"
OVERTAKEN = "a borrower was started while the hub answered a report that had no room for it"
_SYNC_TIMEOUT = 10
_UNKNOWN_FOR = 60  # seconds within which the operator has learned that such a create failed
_PATIENCE = 3  # seconds in which a tenant that may preempt is the scheduler's business
_FORCE_AFTER = 5


def check_drains(history: History, verdict: Verdict) -> None:
    creates, deletes, reasons = history.first("create"), history.first("delete"), history.reasons()
    spent: dict[str, set[str]] = defaultdict(set)  # by tenant, the drains that only it explains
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
        read = history.last_read(create) if create and create.user == write.user else None
        known = history.at(read.revision).revision if read else 0
        drain = _Drain(change, write, reason, named, known, spent)
        window = history.between(calm.since, change.before.revision)
        causes = set(drain.causes(window))
        if causes:
            verdict.allowances[PAST_CAUSE] += not any(drain.causes([change.before]))
            if len(causes) == 1:
                spent[causes.pop()].add(borrower.name)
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

    def causes(self, window: list[World], unseen: int = 0) -> Iterator[str]:
        """A tenant's name, or else a reason."""
        borrower, node = self.change.pod, self.change.pod.place
        most = unseen + max(sum(each.gpus for each in world.staying()) for world in window)
        # The watch on nodes may be at another moment than the watch on pods.
        steady = set.intersection(*(set(world.nodes) for world in window))
        seen = {name: gpus for world in window for name, gpus in world.nodes.items()}
        for world in window:
            pool = world.pool if world.pool and world.pool.uid == borrower.pool else None
            # The brake is an annotation, so a read cannot tell that it was on and is off again.
            counts = world.revision >= self.known
            closed = pool and pool.closed and (counts or pool.closed == BRAKE)
            held = {
                "PoolRemoved": counts and not pool,
                "InferenceDisabled": closed,
                "ScheduleInactive": closed,
                "OverCapacity": counts and pool and most > pool.cap,
                "NodeUnavailable": node not in world.nodes,
                "ScaleDown": not world.wanted,
            }
            yield from (why for why in held if held[why] and self.reason in ("", why))
            if self.reason in ("", "TenantReclaim", "Unhealthy"):
                world = attrs.evolve(world, nodes=seen)
                if self._in_the_way(world):
                    yield "unbound"
                yield from (t.name for t in world.waiting() if self._needs(world, t, steady))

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
        due = tenant.unschedulable and not tenant.preempts
        if self.named not in ("", tenant.name) or node not in world.homes(tenant):
            return False
        if not due and self.write.received < tenant.created + _PATIENCE:
            return False
        world = world.without(self.spent[tenant.name])
        elsewhere = () if tenant.nominated == node else steady.intersection(world.homes(tenant))
        return all(
            world.room(home) - world.contested(home, but=tenant.name) < tenant.gpus
            for home in (node, *elsewhere)
        )


def _excuse(history: History, drain: _Drain, window: list[World], calm: Calm) -> str:
    """What the operator can have believed, although no state of the cluster shows it."""
    borrower, user, at = drain.change.pod, drain.write.user, drain.write.received
    # A fault may cost a drain its Event.
    untold = not drain.reason and history.during(at, at + 1)
    if any(drain.causes(window, unseen=history.lost_creates(user, at - _UNKNOWN_FOR, at))):
        return LOST_CREATES
    young = at - borrower.created < _SYNC_TIMEOUT
    if history.hub and young and (untold or drain.reason == "ScaleDown"):
        return OVERTAKEN
    both = {"clock jump", "hub restart"} <= history.during(calm.at, at)
    return FALSE_CLOCK if both and (untold or drain.reason == "Disconnected") else ""
