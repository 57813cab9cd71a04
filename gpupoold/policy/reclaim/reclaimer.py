"""Follows each waiting tenant from its first sight until it binds or gives up."""

import heapq
import math
from collections.abc import Iterator

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Borrower
from gpupoold.api.records.demand import Demand
from gpupoold.api.schema.fields import Duration
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.demand.tracker import Demands
from gpupoold.policy.fit.filters import still_fits
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.reasons import Why
from gpupoold.policy.reclaim.backoff import Backoff
from gpupoold.policy.reclaim.repack import repack
from gpupoold.policy.reclaim.search import Room, find_room
from gpupoold.policy.reclaim.states import State, WaitingTenant
from gpupoold.policy.reclaim.unschedulable import Unschedulable
from gpupoold.policy.state.ledger import Drain, Ledger, NodeInfo, Placement

# kube-scheduler names its node and deletes its victims in separate writes, milliseconds apart.
_PREEMPTION_LAG = 0.5
# Longer than a scheduler's back-off or Kueue's requeue, each at most 10 s.
_SCHEDULER_RETRY = 15.0


@attrs.frozen
class ReclaimSettings:
    patience: Duration = 3  # for a scheduler to bind, nominate or refuse
    bind_timeout: Duration = 60  # that freed room waits for its tenant
    retry_after: Duration = 900  # until a tenant that left its room unused may have another drain


class Reclaimer:
    """Keeps room in the ledger for waiting tenants, and says which borrowers must leave."""

    def __init__(self, ledger: Ledger, demands: Demands, settings: ReclaimSettings) -> None:
        self.tenants: dict[str, WaitingTenant] = {}
        self.waits: list[float] = []  # of tenants bound after a drain; the reader empties it
        self.awaited: set[str] = set()  # draining borrowers that a tenant counts on; likewise
        # Since when pods have been seen without a break. An outage stops the scheduler too, so
        # it is not held against a tenant.
        self.watched_since = -math.inf
        self.version = 0  # grows whenever what may be lent has changed
        self._ledger = ledger
        self._demands = demands
        self._settings = settings
        self._touched = ledger.subscribe()
        self._hopeless = Unschedulable()
        self._deadlines = Deadlines[str]()
        self._todo: list[tuple[int, float, str]] = []
        self._queued: set[str] = set()
        self._active: dict[str, WaitingTenant] = {}  # undecided or kept
        self._families: dict[str, dict[str, WaitingTenant]] = {}
        self._bars = Backoff(settings.retry_after)
        self._preempting: dict[str, float] = {}  # nominees whose victims have not been seen yet
        self._leavers_due: float | None = None

    def resume(self, now: float) -> None:
        """Takes on the tenants that are already waiting."""
        self._demands.refresh()
        for demand in self._demands.current.values():
            self._arrived(demand, now)

    def close(self) -> None:
        for key in self.tenants:
            self._ledger.release(key)
        self._ledger.unsubscribe(self._touched)

    @property
    def wake(self) -> float:
        """When `step` has work next, unless something changes first."""
        if self._todo:
            return min(self._preempting.values(), default=-math.inf)
        return min(self._deadlines.next, self._hopeless.wake, self._leavers_due or math.inf)

    def step(self, now: float) -> list[Drain]:
        """Decides for at most one tenant. Enter its drains in the ledger before the next step."""
        self.notice(now)
        if not self._todo or self._preempting:
            return []
        *_, key = heapq.heappop(self._todo)
        self._queued.discard(key)
        if not (case := self.tenants.get(key)):
            return []
        victims = self._decide(case, now)
        return [Drain(each, Why.FOR_TENANT(case.demand.name)) for each in victims]

    def notice(self, now: float) -> None:
        """Takes in what has changed, without searching for room."""
        for key in self._demands.refresh():
            if demand := self._demands.current.get(key):
                self._arrived(demand, now)
            elif (case := self.tenants.get(key)) and case.stage is not State.GONE:
                self._left(case, now, served=self._demands.served(key))
        self._leavers_due = self._ledger.expire_terminating(now)
        nodes = [info for name in self._touched if (info := self._ledger.nodes.get(name))]
        self._touched.clear()
        for info in nodes:
            self._hopeless.reconsider(info)
            for key in info.reservations:
                self._review(self.tenants[key], info, now)
        for key in (*self._deadlines.due(now), *self._hopeless.due(now)):
            if case := self.tenants.get(key):
                self._enqueue(case)
        self._preempting = {key: end for key, end in self._preempting.items() if now < end}

    def protected(self) -> Protected:
        protected = Protected(doubted=self._hopeless.doubted())
        queued = (self.tenants[key] for key in self._queued if key in self.tenants)
        for case in filter(self._wants_gpus, (*self._active.values(), *queued)):
            shapes = protected.placed if case.placement else protected.undecided
            shapes.update(members.shape for members in case.demand.pod_sets)
        return protected

    def is_deciding(self) -> bool:
        """Whether a tenant may need a drain at any moment."""
        undecided = (case for case in self._active.values() if case.stage is State.UNDECIDED)
        return bool(self._todo) or any(map(self._wants_gpus, undecided))

    def longest_wait(self, now: float) -> float:
        behind = (case for case in self._active.values() if case.cost and case.free_since is None)
        return max((now - case.since for case in behind), default=0)

    def _wants_gpus(self, case: WaitingTenant) -> bool:
        return any(
            members.whole_node or not self._ledger.gpu_resources.isdisjoint(members.shape.requests)
            for members in case.demand.pod_sets
        )

    def _arrived(self, demand: Demand, now: float) -> None:
        patient_until = now + self._settings.patience
        case = self.tenants.setdefault(demand.key, WaitingTenant(demand, now, patient_until))
        self._forget(case)
        old, case.demand = case.demand, demand
        self._families.setdefault(demand.owner, {})[demand.key] = case
        if demand.nominated != old.nominated or case.stage is State.GONE:
            case.patient_until, case.free_since = patient_until, None
        if demand.nominated:
            self._keep(case, {demand.nominated: demand.pod_sets}, now)
            if not still_fits(self._ledger, demand, self._ledger.nodes[demand.nominated]):
                # Those that overlap share one deadline, or a run of them would hold up all others.
                ends = self._preempting.values()
                self._preempting[demand.key] = min(ends, default=now + _PREEMPTION_LAG)
        else:
            self._move(case, State.UNDECIDED)  # any claim stands until it is decided again
        if demand.urgent or demand.nominated or now >= case.patient_until:
            self._enqueue(case)
        else:
            self._deadlines.set(demand.key, case.patient_until)

    def _left(self, case: WaitingTenant, now: float, *, served: bool) -> None:
        demand = case.demand
        self._forget(case)
        if served:
            if case.cost:
                self.waits.append(now - case.since)
            # Whatever kept its siblings from binding may have passed.
            if self._bars.lift(demand.owner) or case.cost:
                for sibling in self._families.get(demand.owner, {}).values():
                    if sibling.stage is State.BACKING_OFF:
                        self._enqueue(sibling)
            self._ledger.release(demand.key)
        elif demand.linger and case.placement:
            self._ledger.reserve(demand.key, case.placement, hard=False)
            case.patient_until = now + demand.linger
            self._deadlines.set(demand.key, case.patient_until)
            self._move(case, State.GONE)
            return
        else:
            self._give_back(case, now)
        self._move(case, State.GONE)
        del self.tenants[demand.key]

    def _forget(self, case: WaitingTenant) -> None:
        """Takes a case out of the indexes that its demand put it in."""
        demand = case.demand
        self._hopeless.discard(demand)
        self._preempting.pop(demand.key, None)
        family = self._families.get(demand.owner, {})
        if family.pop(demand.key, None) and not family:
            del self._families[demand.owner]

    def _review(self, case: WaitingTenant, info: NodeInfo, now: float) -> None:
        """After a change on a node where the case has room."""
        if case.stage not in (State.KEPT, State.UNUSED):
            return
        key = case.demand.key
        if case.free_since is None and not case.cost and not self._is_free(key, info.name):
            reasons = (self._ledger.drains[name].reason for name in info.draining)
            case.cost = DrainReason.TENANT_RECLAIM in reasons
        if not still_fits(self._ledger, case.demand, info):
            if not case.demand.nominated:
                self._enqueue(case)
            else:  # its own decision touches the node too, so this must not come round at once
                self._deadlines.set(key, max(case.patient_until, now + self._settings.patience / 2))
            return
        self._preempting.pop(key, None)
        if case.free_since is None and all(self._is_free(key, node) for node in case.placement):
            case.free_since = now
            self._deadlines.set(key, now + min(_SCHEDULER_RETRY, self._settings.bind_timeout))

    def _is_free(self, key: str, node: str) -> bool:
        info = self._ledger.nodes[node]
        return all(
            not (info.draining and (members.whole_node or members.shape.anti_affinity))
            and all(info.spare.get(r, 0) >= info.releasing(r) for r in members.shape.requests)
            for members in info.reservations[key].members
        )

    def _decide(self, case: WaitingTenant, now: float) -> tuple[Borrower, ...]:
        demand, nodes = case.demand, self._ledger.nodes
        if now < case.patient_until and (case.stage is State.GONE or not demand.urgent):
            self._deadlines.set(demand.key, case.patient_until)
            if case.stage is State.KEPT and demand.nominated:
                return tuple(_rivals(nodes[demand.nominated]))
            return ()
        if case.stage is State.GONE:
            self._give_back(case, now)
            del self.tenants[demand.key]
            self.version += 1
            return ()
        if case.stage in (State.KEPT, State.UNUSED) and all(
            still_fits(self._ledger, demand, nodes[node]) for node in case.placement
        ):
            self._age(case, now)
            return ()
        return self._search(case, now)

    def _search(self, case: WaitingTenant, now: float) -> tuple[Borrower, ...]:
        demand, before = case.demand, case.placement
        self._ledger.release(demand.key)
        case.placement = {}
        barred_until = max(case.barred_until, self._bars.until(demand.owner))
        barred = now < barred_until and not demand.nominated
        if barred and not before:
            self._bar(case, barred_until)
            return ()
        if not (room := self._find(case, before, now)):
            if demand.nominated:  # the scheduler counts on that node, so we do too
                self._keep(case, {demand.nominated: demand.pod_sets}, now)
            else:
                self._hopeless.add(demand, now)
                self._move(case, State.UNSCHEDULABLE)
            return ()
        if room.victims and (barred or self._sibling_is_late(case, now)):
            self._bar(case, max(barred_until, now + self._settings.patience))
            return ()
        self._hopeless.discard(demand)
        if room.victims or room.placement.keys() - before.keys():
            case.free_since = None
        case.cost |= bool(room.victims)
        self._keep(case, room.placement, now)
        return room.victims

    def _find(self, case: WaitingTenant, before: Placement, now: float) -> Room | None:
        ledger, demand = self._ledger, case.demand
        if demand.nominated and (room := find_room(ledger, demand, only=demand.nominated)):
            return room
        if self._hopeless.stands(demand):
            return None
        if not (room := find_room(ledger, demand, prefer=before, avoid=case.tried)) and case.tried:
            case.tried = set()
            room = find_room(ledger, demand, prefer=before)
        if not room or not room.victims:
            return room
        movable = {
            other.demand: other.placement
            for other in self._active.values()
            if other.stage is State.KEPT and other.placement and not other.demand.nominated
        }
        if not (places := repack(ledger, demand, movable)):
            return room
        for other in movable:
            self.tenants[other.key].free_since = None
            self._keep(self.tenants[other.key], places[other.key], now)
        return Room(places[demand.key], ())

    def _keep(self, case: WaitingTenant, placement: Placement, now: float) -> None:
        case.placement = placement
        self._ledger.reserve(case.demand.key, placement, hard=True)
        self._move(case, State.KEPT)
        for node in placement:
            self.awaited.update(self._ledger.nodes[node].draining)
        if case.free_since is not None:
            self._deadlines.set(case.demand.key, now)

    def _age(self, case: WaitingTenant, now: float) -> None:
        """The room is still right for a tenant that has not taken it."""
        key, settings = case.demand.key, self._settings
        if case.free_since is None or case.demand.nominated:
            return
        since = max(case.free_since, min(self.watched_since, now))
        unused_at = since + min(_SCHEDULER_RETRY, settings.bind_timeout)
        if now < unused_at:
            self._deadlines.set(key, unused_at)
            return
        if case.stage is State.KEPT:
            self._ledger.reserve(key, case.placement, hard=False)
            self._move(case, State.UNUSED)
            if case.cost:
                case.barred_until = self._bars.impose(case.demand.owner, now)
        # Room that cost no drain is held for good: lending it is what would make it cost one.
        if case.cost and now < since + settings.bind_timeout:
            self._deadlines.set(key, since + settings.bind_timeout)
        elif case.cost:
            case.tried.update(case.placement)
            self._give_back(case, now)
            case.cost, case.free_since = False, None
            self._bar(case, case.barred_until)

    def _give_back(self, case: WaitingTenant, now: float) -> None:
        for node, placed in case.placement.items():
            for members in placed:
                asked = {name: n * members.count for name, n in members.shape.requests.items()}
                self._ledger.start_cooldown(self._ledger.nodes[node], asked, now)
        self._ledger.release(case.demand.key)
        case.placement = {}

    def _sibling_is_late(self, case: WaitingTenant, now: float) -> bool:
        return any(
            other.cost
            and other.free_since is not None
            and now - other.free_since > self._settings.patience
            and other.demand.owner == case.demand.owner
            for other in self._active.values()
            if other is not case
        )

    def _bar(self, case: WaitingTenant, until: float) -> None:
        self._hopeless.discard(case.demand)
        self._deadlines.set(case.demand.key, until)
        self._move(case, State.BACKING_OFF)

    def _move(self, case: WaitingTenant, stage: State) -> None:
        self.version += self._wants_gpus(case) or case.cost
        case.stage = stage
        if stage in (State.UNDECIDED, State.KEPT):
            self._active[case.demand.key] = case
        else:
            self._active.pop(case.demand.key, None)

    def _enqueue(self, case: WaitingTenant) -> None:
        if (key := case.demand.key) not in self._queued:
            self._queued.add(key)
            heapq.heappush(self._todo, (-case.demand.priority, case.since, key))


def _rivals(info: NodeInfo) -> Iterator[Borrower]:
    """Unbound borrowers on a node that is being cleared, which could take the room first."""
    if info.draining or any(amount < 0 for amount in info.spare.values()):
        yield from (borrower for borrower in info.live.values() if not borrower.bound)
