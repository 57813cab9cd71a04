"""Jobs that each fit a quota, but not together. Those that have room reserved use it up."""

from gpupoold.api.records.demand import Demand, Quota
from gpupoold.policy.reclaim.states import State, WaitingTenant

_ByQuota = dict[str, dict[WaitingTenant, Quota]]


class Quotas:
    def __init__(self) -> None:
        self._holders: _ByQuota = {}
        self._waiters: _ByQuota = {}
        self._entered: dict[WaitingTenant, tuple[_ByQuota, tuple[Quota, ...]]] = {}

    def is_used_up(self, demand: Demand) -> bool:
        """Whether the jobs ahead of it leave too little of some quota."""
        return any(self._lacks(demand, each) for each in demand.quotas)

    def moved(self, tenant: WaitingTenant) -> list[WaitingTenant]:
        """Takes in its new state, and returns those for which that may leave enough."""
        if tenant.state is State.UNDECIDED and tenant.placement:
            return []  # its reservation stands until the next decision
        index, before = self._entered.pop(tenant, ({}, ()))
        for quota in before:
            index[quota.name].pop(tenant, None)
        for name in {quota.name for quota in before if not index[quota.name]}:
            del index[name]
        indexes = {State.RESERVED: self._holders, State.OVER_QUOTA: self._waiters}
        if (quotas := tenant.demand.quotas) and tenant.state in indexes:
            self._entered[tenant] = indexes[tenant.state], quotas
            for quota in quotas:
                indexes[tenant.state].setdefault(quota.name, {})[tenant] = quota
        freed = before if index is self._holders else ()
        waiters = (each for quota in freed for each in self._waiters.get(quota.name, {}))
        return [each for each in waiters if not self.is_used_up(each.demand)]

    def _lacks(self, demand: Demand, quota: Quota) -> bool:
        taken = sum(
            theirs.asked
            for other, theirs in self._holders.get(quota.name, {}).items()
            if other.demand.priority >= demand.priority and other.demand.key != demand.key
        )
        return taken > 0 and taken + quota.asked > quota.left
