"""Tries lent room on other nodes for a refused tenant that leaves its own room unused.

A *round* is a few such tries. One tenant of an owner has a round at a time, with a back-off between
rounds, so that a job of many pods that are all stuck costs no more than one pod.
"""

import math

from gpupoold.api.records import Borrower
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.reclaim.backoff import Backoff
from gpupoold.policy.reclaim.other_nodes import find_other_room, passed_over
from gpupoold.policy.reclaim.search import Room
from gpupoold.policy.reclaim.states import Round, State, WaitingTenant
from gpupoold.policy.reclaim.tenants import Tenants
from gpupoold.policy.state.ledger import Ledger

_LOOK_AGAIN = 45.0  # after no lent room was found


class Tries:
    def __init__(self, ledger: Ledger, tenants: Tenants, retry_after: float) -> None:
        self._ledger = ledger
        self._tenants = tenants
        self._backoff = Backoff(retry_after)

    def next_try(self, tenant: WaitingTenant, now: float, pause: float) -> tuple[Borrower, ...]:
        """Returns its victims if one is due. Tries are `pause` apart."""
        demand = tenant.demand
        if now < (due := self._due(tenant, pause)):
            self._tenants.deadlines.set(demand.key, due)
            return ()
        if not (room := None if self._is_pointless(tenant) else self._search(tenant)):
            self._tenants.deadlines.set(demand.key, now + _LOOK_AGAIN)
            return ()
        self._backoff.start(demand, now)
        tenant.rounds += not tenant.other_room
        tenant.round = tenant.round or Round()
        tenant.round.tries -= 1
        tenant.round.last_try, tenant.round.cleared_by = now, now + pause
        tenant.other_room = {**tenant.other_room, **room.placement}
        self._tenants.hold(tenant, hard=False)
        self._tenants.version += 1
        self._tenants.deadlines.set(demand.key, now + pause)
        return room.victims

    def next_round(self, tenant: WaitingTenant) -> float:
        """A second later for each that it has had, so that its siblings have theirs too."""
        return self._backoff.until(tenant.demand.owner) + tenant.rounds

    def bound(self, tenant: WaitingTenant) -> bool:
        """Returns whether a back-off has ended. If tries helped, its siblings all get a round."""
        for other in self._tenants.of_owner(tenant.demand.owner) if tenant.other_room else ():
            if other.state is State.UNUSED:
                other.round = other.round or Round()
        return self._backoff.reset(tenant.demand.owner) or bool(tenant.other_room)

    def _due(self, tenant: WaitingTenant, pause: float) -> float:
        if not (current := tenant.round):
            return self.next_round(tenant)
        nodes, room = self._ledger.nodes, tenant.other_room
        lost = {
            name
            for name in room.keys() - tenant.placement.keys()
            if not could_use(nodes[name], room[name][0].shape, nodes[name].stuck.values())
        }
        if lost and current.repeats:  # another tenant has taken the room, so the try showed nothing
            current.tries, current.repeats = current.tries + 1, current.repeats - 1
            tenant.tried -= lost
            tenant.other_room = {name: pods for name, pods in room.items() if name not in lost}
            self._tenants.hold(tenant, hard=False)
        return current.last_try + pause if current.tries else math.inf

    def _is_pointless(self, tenant: WaitingTenant) -> bool:
        demand = tenant.demand
        if not (self._ledger.live or self._ledger.prefetching):
            return True
        if self._tenants.turns.is_blocked(demand):
            return True
        # A topology spread constraint can make it wait for a sibling whose room is not free yet.
        spread = any(each.shape.spread for each in demand.pod_sets)
        return spread and any(
            each.state is State.RESERVED and each.free_since is None
            for each in self._tenants.of_owner(demand.owner)
        )

    def _search(self, tenant: WaitingTenant) -> Room | None:
        """Once every node has had its turn, the next round begins again with any of them."""
        in_vain = passed_over(self._ledger, tenant.demand)
        afresh = [in_vain] if tenant.tried and not tenant.round else []
        for avoid in (in_vain | tenant.tried, *afresh):
            if room := find_other_room(self._ledger, tenant.demand, avoid):
                tenant.tried = avoid.union(room.placement)
                return room
        return None
