"""Follows each waiting tenant until it binds or gives up.

`notice` takes in changes and queues the tenants that they affect. `step` decides for one of them.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Borrower
from gpupoold.api.records.demand import Demand
from gpupoold.policy.actions import TenantBound, TenantWaited
from gpupoold.policy.demand.overcommit import variants
from gpupoold.policy.fit.dynamic_resources import doubt_about
from gpupoold.policy.fit.filters import still_fits
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.observed import Observed
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.reclaim.repack import beside_others, repack
from gpupoold.policy.reclaim.reservations import is_free, unbound_borrowers
from gpupoold.policy.reclaim.search import Room, find_room
from gpupoold.policy.reclaim.settings import ReclaimSettings
from gpupoold.policy.reclaim.states import State, WaitingTenant
from gpupoold.policy.reclaim.tenants import Tenants
from gpupoold.policy.reclaim.unused import UnusedRoom
from gpupoold.policy.reclaim.waits import Waits, is_preemption
from gpupoold.policy.state.ledger import Drain, Placement
from gpupoold.policy.state.node_info import NodeInfo

# kube-scheduler names its node and deletes its victims in separate writes, milliseconds apart.
_PREEMPTION_LAG = 0.5
_AFTER_AN_ERROR = 10.0
MOST_EVALUATIONS = 1000  # steps that one tenant's selectors may take
_AT_ONCE = 20  # jobs that one step looks at again after a change to their queue


def _by_priority(demand: Demand) -> tuple[int, float, str]:
    return -demand.priority, demand.created, demand.key


class Reclaimer:
    """Reserves room in the ledger for waiting tenants, and says which borrowers must leave."""

    def __init__(self, observed: Observed, settings: ReclaimSettings) -> None:
        self._tenants = Tenants(observed)
        self.tenants = self._tenants.by_key
        self.unused = UnusedRoom(observed.ledger, self._tenants, settings)
        self.waits: list[TenantBound | TenantWaited] = []  # that have ended; the reader empties it
        self.awaited = self._tenants.awaited  # likewise
        self._ledger = observed.ledger
        self._demands = observed.demands
        self._observed = observed
        self._set_aside = observed.set_aside
        self._settings = settings
        self._waits = Waits(observed)
        self._changed_nodes: set[str] = set()
        self._off_node_changes = 0
        self._inqueue_changes = 0
        self._unschedulable = self._tenants.unschedulable
        self._backoff = self.unused.backoff
        self._turns = self._tenants.turns
        self._queue = self._tenants.queue
        self._deadlines = self._tenants.deadlines
        # Nothing is decided while a scheduler has nominated a node and its victims are unknown.
        self._preempting: dict[str, float] = {}
        self._terminating_due: float | None = None

    @property
    def version(self) -> int:
        return self._tenants.version

    def resume(self, now: float) -> None:
        """Takes on the tenants that are already waiting."""
        self._changed_nodes = self._ledger.subscribe()
        self._demands.refresh()
        self._demands_changed(self._demands.current, now)

    def close(self) -> None:
        for key in self.tenants:
            self._ledger.release(key)
        self._ledger.unsubscribe(self._changed_nodes)
        self._set_aside.keep_only("reclaim", ())

    @property
    def wake(self) -> float:
        """When `step` has work next, unless something changes first."""
        if self._demands.is_behind:
            return -math.inf
        if self._queue:
            return min(self._preempting.values(), default=-math.inf)
        retry = min(self._unschedulable.next, self._turns.deadlines.next)
        return min(
            self._deadlines.next,
            retry,
            self._observed.next_expiry,
            self._terminating_due or math.inf,
        )

    def protected(self) -> Protected:
        protected = Protected(hinted=self._unschedulable.hinted_nodes())
        queued = (self.tenants[key] for key in self._queue if key in self.tenants)
        for tenant in filter(self._tenants.wants_gpus, {*self._tenants.active.values(), *queued}):
            for each in tenant.demand.pod_sets:
                protected.add(each.shape, placed=bool(tenant.placement))
        return protected

    def is_deciding(self) -> bool:
        """Whether a tenant may need a drain at any moment."""
        undecided = (
            each for each in self._tenants.active.values() if each.state is State.UNDECIDED
        )
        return bool(self._queue) or any(map(self._tenants.wants_gpus, undecided))

    def longest_wait(self, now: float) -> float:
        active = self._tenants.active.values()
        behind = (each for each in active if each.drained_for and each.free_since is None)
        return max((now - each.since for each in behind), default=0)

    def notice(self, now: float) -> None:
        """Takes in what has changed, without searching for room."""
        self._observed.expire(now)
        self._notice_demands(now)
        self._terminating_due = self._ledger.expire_terminating(now)
        nodes = [info for name in self._changed_nodes if (info := self._ledger.nodes.get(name))]
        self._changed_nodes.clear()
        if self._off_node_changes != self._ledger.off_node_changes:
            self._off_node_changes = self._ledger.off_node_changes
            self._unschedulable.changed_off_node()
        if self._inqueue_changes != self._demands.overcommit.changes:
            self._inqueue_changes = self._demands.overcommit.changes
            self._unschedulable.changed_off_node()
            for each in list(self._tenants.active.values()):
                if each.placement and each.demand.min_resources:
                    self._tenants.move(each, State.UNDECIDED)
                    self._queue.add(each)
        for info in nodes:
            self._unschedulable.node_changed(info)
            for reserved in [self.tenants[key] for key in info.reservations]:
                with self._guard(reserved, now):
                    self._reserved_node_changed(reserved, info, now)
                    self._waits.node_changed(reserved, info, now)
        for key in (*self._deadlines.due(now), *self._unschedulable.due(now)):
            if tenant := self.tenants.get(key):
                self._queue.add(tenant)
        self._preempting = {key: end for key, end in self._preempting.items() if now < end}

    def drain_ended(self, drain: Drain, took: float, now: float) -> None:
        # A watch calls this, and must outlive an error.
        with self._set_aside.guard("reclaim", "waits", "the records of tenants' waits"):
            if is_preemption(drain):  # its tenant may be bound before the next step sees it wait
                self._notice_demands(now)
            info = self._ledger.nodes.get(drain.borrower.node)
            for key in info.reservations if info else ():
                self._waits.drain_ended(self.tenants[key], drain, took, now)

    def _notice_demands(self, now: float) -> None:
        self._demands_changed(self._demands.refresh(_AT_ONCE), now)
        self._quotas_changed(now)

    def _quotas_changed(self, now: float) -> None:
        for demand in self._demands.requoted:
            if tenant := self.tenants.get(demand.key):
                tenant.demand = demand
                if tenant.state is State.BEHIND and not self._turns.must_wait(demand):
                    self._queue.add(tenant)
        for tenant in self._turns.due(now):
            self._queue.add(tenant)

    def _demands_changed(self, keys: Collection[str], now: float) -> None:
        current = self._demands.current
        # In order, since an owner's first tenants are queued ahead of its others.
        for demand in sorted((current[k] for k in keys if k in current), key=_by_priority):
            self._demand_changed(demand, now)
        for tenant in [self.tenants[k] for k in keys if k not in current and k in self.tenants]:
            if tenant.state is not State.GONE:
                self._demand_ended(tenant, now)

    def _demand_changed(self, demand: Demand, now: float) -> None:
        patient_until = now + self._settings.patience
        tenant = self.tenants.get(demand.key) or WaitingTenant(demand, now, patient_until)
        self._unindex(tenant.demand, leaves_owner=demand.owner != tenant.demand.owner)
        if demand.nominated != tenant.demand.nominated or tenant.state is State.GONE:
            tenant.patient_until, tenant.free_since = patient_until, None
        first_heard = demand.heard and (tenant.demand is demand or not tenant.demand.heard)
        if tenant.demand.quotas and not demand.quotas:
            self._turns.started(demand.key, now)
        if tenant.placement and demand.pods < tenant.demand.pods:
            # Its pods may have bound in another's room, and that one may be decided for first.
            self._tenants.hold(tenant, hard=False)
        self._tenants.set_demand(tenant, demand)
        if first_heard:
            self.unused.first_heard(tenant, now)
        if demand.nominated:
            with self._guard(tenant, now):
                self._nominated(tenant, now)
        else:
            self._tenants.move(tenant, State.UNDECIDED)  # its reservation stands until a decision
        self._waits.tenant_changed(tenant, now)
        if demand.urgent or demand.nominated or now >= tenant.patient_until:
            self._queue.add(tenant)
        else:
            self._deadlines.set(demand.key, tenant.patient_until)

    def _nominated(self, tenant: WaitingTenant, now: float) -> None:
        demand = tenant.demand
        self._tenants.reserve(tenant, {demand.nominated: demand.pod_sets}, now)
        if not still_fits(self._ledger, demand, self._ledger.nodes[demand.nominated]):
            # Preemptions that overlap share a deadline, so they cannot block reclaim for ever.
            ends = self._preempting.values()
            self._preempting[demand.key] = min(ends, default=now + _PREEMPTION_LAG)

    def _demand_ended(self, tenant: WaitingTenant, now: float) -> None:
        demand = tenant.demand
        self._unindex(demand, leaves_owner=True)
        self._set_aside.put("reclaim", demand.key, None)
        if served := demand.key in self._demands.served:
            self._turns.started(demand.key, now)
        self._tenants.move(tenant, State.GONE)
        self._waits.tenant_changed(tenant, now)
        if served:
            if tenant.drained_for or tenant.other_room:
                self.waits.append(TenantBound(now - tenant.since))
            self.unused.bound(tenant)
            self._ledger.release(demand.key)
        elif demand.linger and tenant.placement:
            self._tenants.hold(tenant, hard=False)
            tenant.patient_until = now + demand.linger
            self._deadlines.set(demand.key, tenant.patient_until)
            return
        else:
            self._tenants.release_unused(tenant, now)
        self.waits += self._waits.ended(tenant, now, bound=served)
        del self.tenants[demand.key]

    def _reserved_node_changed(self, tenant: WaitingTenant, info: NodeInfo, now: float) -> None:
        if tenant.state not in (State.RESERVED, State.UNUSED) or info.name not in tenant.placement:
            return
        key, clearing = tenant.demand.key, tenant.free_since is None
        if clearing and not tenant.drained_for and not is_free(info, key):
            reasons = (self._ledger.drains[name].reason for name in info.draining)
            tenant.drained_for = DrainReason.TENANT_RECLAIM in reasons
        if still_fits(self._ledger, tenant.demand, info, quick=True):
            self._preempting.pop(key, None)
            if clearing and all(is_free(self._ledger.nodes[n], key) for n in tenant.placement):
                self.unused.became_free(tenant, now)
        elif tenant.demand.nominated:
            # A decision changes the node, so queueing the tenant at once would be a loop.
            self._deadlines.set(key, max(tenant.patient_until, now + self._settings.patience / 2))
        else:
            self._deadlines.set(key, tenant.retry_after_loss(now))

    def step(self, now: float) -> list[Drain]:
        """Decides for at most one tenant. Enter its drains in the ledger before the next step."""
        self.notice(now)
        if not self._queue or self._preempting:
            return []
        victims: tuple[Borrower, ...] = ()
        if not (tenant := self.tenants.get(self._queue.pop())):
            return []
        with self._guard(tenant, now):
            if self._selectors_are_known(tenant):
                victims = self._decide(tenant, now)
            else:
                self._queue.add(tenant)
        self._waits.tenant_changed(tenant, now)
        return [Drain(each, self._cause(tenant, each)) for each in victims]

    def _selectors_are_known(self, tenant: WaitingTenant) -> bool:
        """A step evaluates only some. In the end, those that are left count as met."""
        shapes = (each.shape for each in tenant.demand.pod_sets)
        known = tenant.evaluations >= MOST_EVALUATIONS or self._ledger.claims.evaluate(shapes)
        tenant.evaluations += not known
        return known

    def _cause(self, tenant: WaitingTenant, victim: Borrower) -> Cause:
        if tenant.state is State.UNUSED:
            return Why.FOR_RETRY(tenant.demand.name)
        doubt = doubt_about(self._ledger.nodes[victim.node], tenant.placement.get(victim.node, ()))
        name = tenant.demand.name
        return Why.FOR_UNCLEAR_CLAIM(name, doubt) if doubt else Why.FOR_TENANT(name)

    @contextmanager
    def _guard(self, tenant: WaitingTenant, now: float) -> Iterator[None]:
        with self._set_aside.guard("reclaim", tenant.demand.key, tenant.demand.name):
            try:
                yield
            except Exception:
                self._tenants.put_off(tenant, State.SET_ASIDE, now, until=now + _AFTER_AN_ERROR)
                raise

    def _decide(self, tenant: WaitingTenant, now: float) -> tuple[Borrower, ...]:
        demand, nodes = tenant.demand, self._ledger.nodes
        if now < tenant.patient_until and (tenant.state is State.GONE or not demand.urgent):
            self._deadlines.set(demand.key, tenant.patient_until)
            if tenant.state is State.RESERVED and demand.nominated:
                return unbound_borrowers(nodes[demand.nominated])
        elif tenant.state is State.GONE:
            self._tenants.release_unused(tenant, now)
            self.waits += self._waits.ended(tenant, now, bound=False)
            del self.tenants[demand.key]
        elif self.unused.is_ignored(tenant, now):
            self._backoff.unheard.add(demand.owner)
            for each in self._tenants.of_owner(demand.owner):
                if each is tenant or not (each.demand.heard or each.drained_for):
                    self._tenants.put_off(each, State.UNHEARD, now)
                    self._waits.tenant_changed(each, now)
        elif tenant.state in (State.RESERVED, State.UNUSED) and all(
            still_fits(self._ledger, demand, nodes[node]) for node in tenant.placement
        ):
            return self.unused.await_binding(tenant, now)
        else:
            return self._place(tenant, now)
        return ()

    def _place(self, tenant: WaitingTenant, now: float) -> tuple[Borrower, ...]:
        demand, before = tenant.demand, tenant.placement
        self._ledger.release(demand.key)
        tenant.placement = {}
        until = max(tenant.backoff_until, self._backoff.until(demand.owner))
        backing_off = now < until and not demand.nominated
        behind = self._turns.must_wait(demand)
        if demand.owner in self._backoff.unheard and not demand.heard:
            self._tenants.put_off(tenant, State.UNHEARD, now)
        elif backing_off and not before:
            self._tenants.put_off(tenant, State.BACKING_OFF, now, until)
        elif behind and not before:
            self._tenants.put_off(tenant, State.BEHIND, now)
        elif not (room := self._search(tenant, before, now)):
            if demand.nominated:  # the scheduler counts on that node, so we do too
                tenant.free_since = None
                self._tenants.reserve(tenant, {demand.nominated: demand.pod_sets}, now)
            else:
                self._tenants.release_unused(tenant, now)
                self._unschedulable.add(demand, now)
                self._tenants.move(tenant, State.UNSCHEDULABLE)
        elif room.victims and (backing_off or self.unused.owner_is_late(tenant, now)):
            self._tenants.put_off(
                tenant, State.BACKING_OFF, now, max(until, now + self._settings.patience)
            )
        elif room.victims and behind:
            self._tenants.put_off(tenant, State.BEHIND, now)
        else:
            self._unschedulable.discard(demand)
            if room.victims:
                tenant.free_since, tenant.drained_for, tenant.moves = None, True, 0
            self._reserve(tenant, before, room.placement, now)
            return room.victims
        return ()

    def _reserve(
        self, tenant: WaitingTenant, before: Placement, room: Placement, now: float
    ) -> None:
        self._tenants.reserve(tenant, room, now)
        if before and room.keys() - before.keys():
            self.unused.moved(tenant)
        elif not before:
            tenant.free_since = None

    def _search(self, tenant: WaitingTenant, before: Placement, now: float) -> Room | None:
        """Tries its nominated node, then any other, then moving other tenants to spare a drain."""
        ledger, demand = self._ledger, tenant.demand
        if demand.nominated and (room := find_room(ledger, demand, only=demand.nominated)):
            return room
        if self._unschedulable.cannot_fit(demand):
            return None
        prefer = [*before, *tenant.other_room]
        others = ((t.demand, t.placement) for t in self._tenants.active.values() if t.placement)
        tries = variants(demand, self._demands.overcommit.to_enqueue(ledger, demand, others))

        def search() -> Room | None:
            rooms = (find_room(ledger, each, prefer=prefer, avoid=tenant.tried) for each in tries)
            return next(filter(None, rooms), None)

        if not (room := search()) and tenant.tried:
            tenant.tried = set()
            room = search()
        if not room or not room.victims or tries != [demand]:
            return room
        movable = {
            other.demand: other.placement
            for other in self._tenants.active.values()
            if other.state is State.RESERVED and other.placement
            if not (other.demand.nominated or other.other_room)
            if not (other.demand.preferred or other.demand.min_resources)
        }
        if not (places := repack(ledger, demand, movable)):
            return beside_others(ledger, demand, movable, room, tenant.tried)
        own = places.pop(demand)
        for other, placement in places.items():
            self._reserve(self.tenants[other.key], movable[other], placement, now)
        return Room(own, ())

    def _unindex(self, demand: Demand, *, leaves_owner: bool) -> None:
        self._unschedulable.discard(demand)
        self._preempting.pop(demand.key, None)
        if leaves_owner and self._tenants.leave_owner(demand):
            self._backoff.unheard.discard(demand.owner)
