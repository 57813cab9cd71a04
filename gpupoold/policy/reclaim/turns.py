"""Jobs that must wait for those ahead of them, which is no cause for a drain yet.

Some each fit a quota, but not together: those that have room reserved use it up. Others are in a
queue that admits strictly in order, behind a job that has no room.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from gpupoold.api.records.demand import Demand, Quota
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.indexes import tally
from gpupoold.policy.reclaim.states import State, WaitingTenant

_STATUS_LAG = 3.0  # seconds until a queue's status counts a job that has started

_Rank = tuple[int, bool]


class Turns:
    """Its methods that change anything return the tenants whose turn has come."""

    def __init__(self, tenants: Mapping[str, WaitingTenant]) -> None:
        self.deadlines = Deadlines[str]()  # by quota
        self._tenants = tenants
        self._held: dict[str, Demand] = {}  # by key, as each was counted
        self._taken: dict[str, Counter[_Rank]] = {}  # by quota
        self._started: dict[str, list[Quota]] = {}  # likewise
        self._awaited: dict[WaitingTenant, tuple[str, ...]] = {}  # quotas, and a demand's key
        self._waiters: dict[str, dict[WaitingTenant, None]] = {}  # by those

    def must_wait(self, demand: Demand) -> bool:
        return self.is_blocked(demand) or any(self._lacks(demand, each) for each in demand.quotas)

    def is_blocked(self, demand: Demand) -> bool:
        ahead = self._tenants.get(demand.after)
        return ahead is not None and ahead.state not in (State.RESERVED, State.GONE)

    def moved(self, tenant: WaitingTenant) -> list[WaitingTenant]:
        demand = tenant.demand
        # A reservation stands until the next decision.
        holds = tenant.placement and tenant.state in (State.RESERVED, State.UNDECIDED)
        before = self._held.pop(demand.key, None)
        if before:
            self._count(before, -1)
        if demand.quotas and holds:
            self._held[demand.key] = demand
            self._count(demand, 1)
        self._set_waiting(tenant)
        freed = before.quotas if before and before != self._held.get(demand.key) else ()
        return self._whose_turn([demand.key, *(each.name for each in freed)])

    def started(self, key: str, now: float) -> None:
        """Call this before `moved`, when a job that had room is admitted or bound."""
        for quota in self._tenants[key].demand.quotas if key in self._held else ():
            self._started.setdefault(quota.name, []).append(quota)
            self.deadlines.set(quota.name, now + _STATUS_LAG)

    def due(self, now: float) -> list[WaitingTenant]:
        names = list(self.deadlines.due(now))
        for name in names:
            del self._started[name]
        return self._whose_turn(names)

    def _lacks(self, demand: Demand, quota: Quota) -> bool:
        rank = _rank(demand)
        taken = sum(n for theirs, n in self._taken.get(quota.name, {}).items() if theirs >= rank)
        if (own := self._held.get(demand.key)) and _rank(own) >= rank:
            taken -= sum(each.asked for each in own.quotas if each.name == quota.name)
        # Once less is left than a job that has started saw, the queue has counted it.
        taken += sum(q.asked for q in self._started.get(quota.name, ()) if q.left <= quota.left)
        return taken > 0 and taken + quota.asked > quota.left

    def _count(self, demand: Demand, sign: int) -> None:
        for quota in demand.quotas:
            tally(self._taken.setdefault(quota.name, Counter()), _rank(demand), sign * quota.asked)
            if not self._taken[quota.name]:
                del self._taken[quota.name]

    def _set_waiting(self, tenant: WaitingTenant) -> None:
        for name in self._awaited.pop(tenant, ()):
            del self._waiters[name][tenant]
            if not self._waiters[name]:
                del self._waiters[name]
        if tenant.state is State.BEHIND:
            names = {tenant.demand.after, *(each.name for each in tenant.demand.quotas)} - {""}
            self._awaited[tenant] = tuple(names)
            for name in names:
                self._waiters.setdefault(name, {})[tenant] = None

    def _whose_turn(self, names: Iterable[str]) -> list[WaitingTenant]:
        waiters = (each for name in names for each in self._waiters.get(name, {}))
        return [each for each in waiters if not self.must_wait(each.demand)]


def _rank(demand: Demand) -> _Rank:
    """A job that its scheduler has found no room for is nearer its start than others."""
    return demand.priority, demand.urgent
