"""What becomes of a tenant whose room is free, and that does not bind.

Its room is opened to other tenants, lent room elsewhere is tried, and its owner is backed off.
"""

import math

from gpupoold.api.records import Borrower
from gpupoold.policy.fit.filters import could_use, depends_on_other_nodes
from gpupoold.policy.reclaim.backoff import Backoff
from gpupoold.policy.reclaim.other_room import find_other_room, passed_over
from gpupoold.policy.reclaim.search import Room
from gpupoold.policy.reclaim.settings import ReclaimSettings
from gpupoold.policy.reclaim.states import State, WaitingTenant
from gpupoold.policy.reclaim.tenants import Tenants
from gpupoold.policy.state.ledger import Ledger

MOST_TRIES = 3  # of other room, between two back-offs
# Longer than a scheduler's back-off or Kueue's requeue, each at most 10 s.
_SCHEDULER_RETRY = 15.0
_LOOK_AGAIN = 45.0  # after no lent room was found


class UnusedRoom:
    def __init__(self, ledger: Ledger, tenants: Tenants, settings: ReclaimSettings) -> None:
        self.backoff = Backoff(settings.retry_after)
        # Since when pods have been seen without a break. An outage stops the scheduler too, so
        # it is not held against a tenant.
        self.watched_since = -math.inf
        self._ledger = ledger
        self._tenants = tenants
        self._settings = settings

    def became_free(self, tenant: WaitingTenant, now: float) -> None:
        tenant.free_since = now
        self._look_again(tenant, now + self._retry(tenant), now)

    def await_binding(self, tenant: WaitingTenant, now: float) -> tuple[Borrower, ...]:
        """Returns the borrowers on any other room that is to be tried."""
        demand = tenant.demand
        if tenant.free_since is None or demand.nominated:
            return ()
        since = self._watched(tenant.free_since, now)
        if now < since + self._retry(tenant):
            self._look_again(tenant, since + self._retry(tenant), now)
            return ()
        if tenant.state is State.RESERVED:
            self._tenants.hold(tenant, hard=False)
            self._tenants.move(tenant, State.UNUSED)
            if tenant.drained_for:
                self._back_off(tenant, now)
            elif not demand.heard and tenant.ignored_since is None:
                tenant.ignored_since = since
                self._tenants.queue.add(tenant)
        victims = self._try_other_room(tenant, now) if demand.heard else ()
        self._give_up_in_time(tenant, since, now)
        return victims

    def is_ignored(self, tenant: WaitingTenant, now: float) -> bool:
        """Whether `bindTimeout` has passed since it fitted, even if others have had its room."""
        if tenant.ignored_since is None or tenant.drained_for:
            return False
        end = self._watched(tenant.ignored_since, now) + self._settings.bind_timeout
        return self._has_come(end, tenant, now)

    def owner_is_late(self, tenant: WaitingTenant, now: float) -> bool:
        """Whether another tenant of its owner has not yet taken the room of a drain."""
        return any(
            other.drained_for
            and other.free_since is not None
            and now - other.free_since > self._settings.patience
            and other.demand.owner == tenant.demand.owner
            for other in self._tenants.active.values()
            if other is not tenant
        )

    def first_heard(self, tenant: WaitingTenant, now: float) -> None:
        """Its scheduler may only have been down, so that time is not held against anyone."""
        tenant.free_since = tenant.ignored_since = None
        owner = tenant.demand.owner
        if self.backoff.awaits_scheduler(owner) and self.backoff.reset(owner):
            for each in self._tenants.of_owner(owner):
                each.backoff_until, each.tried = 0, set()
                if each.state in (State.BACKING_OFF, State.UNHEARD):
                    each.since, each.patient_until = now, now + self._settings.patience
                    self._tenants.queue.add(each)

    def bound(self, tenant: WaitingTenant) -> None:
        """Whatever kept its owner's other tenants from binding may have passed."""
        if self.backoff.reset(tenant.demand.owner) or tenant.drained_for:
            for other in self._tenants.of_owner(tenant.demand.owner):
                if other.state in (State.BACKING_OFF, State.UNHEARD, State.UNUSED):
                    self._tenants.queue.add(other)

    def _back_off(self, tenant: WaitingTenant, now: float) -> None:
        """The tenant that begins its owner's back-off has the tries, so they are not multiplied."""
        if now >= self.backoff.until(tenant.demand.owner):
            tenant.tries, tenant.tried_at = 0, -math.inf
        tenant.backoff_until = self.backoff.start(tenant.demand, now)

    def _try_other_room(self, tenant: WaitingTenant, now: float) -> tuple[Borrower, ...]:
        demand = tenant.demand
        self._forget_lost_room(tenant)
        if tenant.tries is None:
            start = max(tenant.backoff_until, self.backoff.until(demand.owner))
        else:
            start = tenant.tried_at + self._retry(tenant) if tenant.tries < MOST_TRIES else math.inf
        if not self._has_come(start, tenant, now):
            return ()
        hopeful = self._ledger.live and not self._tenants.turns.is_blocked(demand)
        if not (room := hopeful and self._search(tenant)):
            self._tenants.deadlines.set(demand.key, now + _LOOK_AGAIN)
            return ()
        if tenant.tries is None:
            self._back_off(tenant, now)
        tenant.tries, tenant.tried_at = (tenant.tries or 0) + 1, now
        tenant.other_room = {**tenant.other_room, **room.placement}
        self._tenants.hold(tenant, hard=False)
        self._tenants.version += 1
        self._tenants.deadlines.set(demand.key, now + self._retry(tenant))
        return room.victims

    def _search(self, tenant: WaitingTenant) -> Room | None:
        """Once every node has had its turn, the next round begins again with any of them."""
        in_vain = passed_over(self._ledger, tenant.demand).union(tenant.placement)
        afresh = [in_vain] if tenant.tried and tenant.tries is None else []
        for avoid in (in_vain | tenant.tried, *afresh):
            if room := find_other_room(self._ledger, tenant.demand, avoid):
                tenant.tried = avoid.union(room.placement)
                return room
        return None

    def _forget_lost_room(self, tenant: WaitingTenant) -> None:
        """A try does not count if another tenant has taken the room."""
        nodes, room = self._ledger.nodes, tenant.other_room
        lost = {
            n
            for n in room
            if n not in tenant.placement and not could_use(nodes[n], room[n][0].shape)
        }
        if lost and tenant.tries:
            tenant.tries -= 1
            tenant.tried -= lost
            tenant.other_room = {node: pods for node, pods in room.items() if node not in lost}
            self._tenants.hold(tenant, hard=False)

    def _give_up_in_time(self, tenant: WaitingTenant, since: float, now: float) -> None:
        """Room that needed no drain is kept, since nothing would show when to take it back."""
        key = tenant.demand.key
        if any(self._ledger.nodes[node].draining for node in tenant.other_room):
            tenant.cleared_by = now + self._retry(tenant)
            self._tenants.deadlines.set(key, tenant.cleared_by)
        kept = max(self._settings.bind_timeout, tenant.demand.requeue)
        end = max(since, tenant.cleared_by, tenant.tried_at) + kept
        if not (tenant.drained_for or tenant.other_room) or not self._has_come(end, tenant, now):
            return
        if tenant.drained_for:
            tenant.tried.update(tenant.placement)
            self._tenants.put_off(tenant, State.BACKING_OFF, now, tenant.backoff_until)
        else:
            self._tenants.release_unused(tenant, now, keep_own=True)
            self._tenants.deadlines.set(key, tenant.backoff_until)

    def _look_again(self, tenant: WaitingTenant, at: float, now: float) -> None:
        """Sooner, if a pod that binds on another node can spoil its room."""
        if any(depends_on_other_nodes(each.shape) for each in tenant.demand.pod_sets):
            at = min(at, now + max(self._settings.patience, 1))
        self._tenants.deadlines.set(tenant.demand.key, at)

    def _retry(self, tenant: WaitingTenant) -> float:
        """How long its scheduler has to see room that has become free."""
        return max(min(_SCHEDULER_RETRY, self._settings.bind_timeout), tenant.demand.requeue)

    def _watched(self, since: float, now: float) -> float:
        return max(since, min(self.watched_since, now))

    def _has_come(self, time: float, tenant: WaitingTenant, now: float) -> bool:
        """If not, the tenant is queued then."""
        if now < time:
            self._tenants.deadlines.set(tenant.demand.key, time)
        return now >= time
