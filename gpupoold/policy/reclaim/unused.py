"""What becomes of a tenant whose room is free, and that does not bind.

Its room is opened to other tenants, lent room elsewhere is tried, and its owner is backed off.
"""

import math

from gpupoold.api.records import Borrower
from gpupoold.policy.fit.filters import depends_on_other_nodes
from gpupoold.policy.reclaim.backoff import Backoff
from gpupoold.policy.reclaim.reservations import is_free
from gpupoold.policy.reclaim.settings import ReclaimSettings
from gpupoold.policy.reclaim.states import State, WaitingTenant
from gpupoold.policy.reclaim.tenants import Tenants
from gpupoold.policy.reclaim.tries import Tries
from gpupoold.policy.state.ledger import Ledger

# Longer than a scheduler's back-off or Kueue's requeue, each at most 10 s.
_SCHEDULER_RETRY = 15.0
_MOST_MOVES = 2  # to other free room, for each of which its scheduler gets that time afresh


class UnusedRoom:
    def __init__(self, ledger: Ledger, tenants: Tenants, settings: ReclaimSettings) -> None:
        self.backoff = Backoff(settings.retry_after)
        # Since when pods have been seen without a break. An outage stops the scheduler too, so
        # it is not held against a tenant.
        self.watched_since = -math.inf
        self._ledger = ledger
        self._tenants = tenants
        self._settings = settings
        self._tries = Tries(ledger, tenants, settings.retry_after)

    def became_free(self, tenant: WaitingTenant, now: float) -> None:
        tenant.free_since = now
        self._look_again(tenant, now + self._retry(tenant), now)

    def moved(self, tenant: WaitingTenant) -> None:
        """It has room on another node, with no drain. Such moves must not put off its tries."""
        tenant.moves += 1
        free = (is_free(self._ledger.nodes[node], tenant.demand.key) for node in tenant.placement)
        if tenant.moves <= _MOST_MOVES or not all(free):
            tenant.free_since = None
        tenant.drained_for |= not tenant.other_room.keys().isdisjoint(tenant.placement)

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
                tenant.backoff_until = self.backoff.start(demand, now)
            elif not demand.heard and tenant.ignored_since is None:
                tenant.ignored_since = since
                self._tenants.queue.add(tenant)
        victims = self._tries.next_try(tenant, now, self._retry(tenant)) if demand.heard else ()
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
        ended = self.backoff.reset(tenant.demand.owner), self._tries.bound(tenant)
        if any(ended) or tenant.drained_for:
            for other in self._tenants.of_owner(tenant.demand.owner):
                if other.state in (State.BACKING_OFF, State.UNHEARD, State.UNUSED):
                    other.backoff_until = 0
                    self._tenants.queue.add(other)

    def _give_up_in_time(self, tenant: WaitingTenant, since: float, now: float) -> None:
        """Room that needed no drain is kept, since nothing would show when to take it back."""
        key, current = tenant.demand.key, tenant.round
        if current:
            if any(self._ledger.nodes[node].draining for node in tenant.other_room):
                current.cleared_by = now + self._retry(tenant)
                self._tenants.deadlines.set(key, current.cleared_by)
            since = max(since, current.cleared_by)
        end = since + max(self._settings.bind_timeout, tenant.demand.requeue)
        if not (tenant.drained_for or current) or not self._has_come(end, tenant, now):
            return
        if tenant.drained_for:
            tenant.tried.update(tenant.placement)
            self._tenants.put_off(tenant, State.BACKING_OFF, now, tenant.backoff_until)
        else:
            self._tenants.release_unused(tenant, now, keep_own=True)
            self._tenants.deadlines.set(key, self._tries.next_round(tenant))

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
