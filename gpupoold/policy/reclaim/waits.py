"""Notes which drains each tenant waits for, and how much of its wait lending has caused.

That part runs from when its room was chosen or nominated until the last borrower there has gone.
It includes the time just before in which gpupoold held off, out of patience or in a back-off.
"""

import heapq
import math
from typing import Literal

import attrs

from gpupoold.api.records import Tenant
from gpupoold.api.records.waits import MOST_DRAINS, Drained, Wait
from gpupoold.policy.actions import TenantWaited
from gpupoold.policy.demand.gangs import Job
from gpupoold.policy.demand.origins import origin_of, waiting_since
from gpupoold.policy.observed import Observed
from gpupoold.policy.reasons import Why
from gpupoold.policy.reclaim.reservations import is_free
from gpupoold.policy.reclaim.states import State, WaitingTenant
from gpupoold.policy.state.ledger import Drain
from gpupoold.policy.state.node_info import NodeInfo

# It would wait just as long with no borrower.
_NOT_OURS = frozenset((State.UNSCHEDULABLE, State.BEHIND, State.UNHEARD, State.GONE))


@attrs.define
class _Met:
    """Only a tenant that has met a borrower has one."""

    source: Tenant | Job
    began: float  # a tenant's own `since` starts again when its scheduler is first heard
    since: float  # Unix time
    drains: dict[str, Drain] = attrs.Factory(dict)  # by borrower
    took: dict[str, float] = attrs.Factory(dict)  # likewise, of those that have ended
    blocked: set[str] = attrs.Factory(set)  # nodes on which one is in its way now
    ours: float = 0
    left: float | None = None  # when it stopped asking for room


class Waits:
    def __init__(self, observed: Observed) -> None:
        self._ledger = observed.ledger
        self._demands = observed.demands
        self._met: dict[WaitingTenant, _Met] = {}

    def tenant_changed(self, tenant: WaitingTenant, now: float) -> None:
        """Call this after a change of its demand, or a decision for it."""
        if met := self._met.get(tenant):
            met.source = self._demands.source(tenant.demand.key) or met.source
            gone = tenant.state is State.GONE
            kept = () if gone else tenant.placement.keys() | tenant.other_room.keys()
            self._unblock(tenant, met, met.blocked.difference(kept), now)
            if not gone or met.left is None:
                met.left = now if gone else None
        self._hold(tenant, now)

    def node_changed(self, tenant: WaitingTenant, info: NodeInfo, now: float) -> None:
        """Call this for each tenant with room reserved there."""
        key = tenant.demand.key
        if info.draining and tenant.state is not State.GONE and not is_free(info, key):
            self._block(tenant, info.name, [self._ledger.drains[n] for n in info.draining], now)
        elif (met := self._met.get(tenant)) and met.drains.keys().isdisjoint(info.stuck):
            self._unblock(tenant, met, {info.name}, now)
        self._hold(tenant, now)

    def drain_ended(self, tenant: WaitingTenant, drain: Drain, took: float, now: float) -> None:
        """Likewise. Its own drain may have come and gone between two looks at the node."""
        node, name = drain.borrower.node, drain.borrower.name
        nominated = tenant.demand.nominated == node and tenant.free_since is None
        for_it = drain.cause is not None and tenant.demand.name in drain.cause.facts
        if tenant.state is not State.GONE and (for_it or (nominated and is_preemption(drain))):
            self._block(tenant, node, [drain], now)
        if (met := self._met.get(tenant)) and name in met.drains:
            met.took[name] = round(took, 3)

    def ended(self, tenant: WaitingTenant, now: float, *, bound: bool) -> list[TenantWaited]:
        """The record of one that is GONE, if it has met a borrower."""
        if not (met := self._met.pop(tenant, None)):
            return []
        assert met.left is not None
        slowest = heapq.nlargest(MOST_DRAINS, met.drains, lambda n: met.took.get(n, math.inf))
        pods, origin = origin_of(met.source)
        wait = Wait(
            tenant=tenant.demand.name,
            namespace=tenant.demand.namespace,
            uid=met.source.uid if isinstance(met.source, Tenant) else "",
            pods=pods,
            controller=origin.controller,
            jobs=origin.jobs,
            bound=bound,
            waited_seconds=round(max(met.left - met.began, met.ours), 3),
            ours_seconds=round(met.ours, 3),
            drain_count=len(met.drains),
            drains=tuple(_drained(met.drains[name], met.took.get(name)) for name in slowest),
        )
        pools = {each.borrower.pool: each.borrower.pool_uid for each in met.drains.values()}
        return [TenantWaited(wait, now - met.left, met.since, pools)]

    def _block(self, tenant: WaitingTenant, node: str, drains: list[Drain], now: float) -> None:
        if not (met := self._met.get(tenant)):
            if not (source := self._demands.source(tenant.demand.key)):
                return
            met = self._met[tenant] = _Met(source, tenant.since, waiting_since(source))
        met.drains |= {each.borrower.name: each for each in drains}
        met.blocked.add(node)
        self._hold(tenant, now)

    def _unblock(self, tenant: WaitingTenant, met: _Met, nodes: set[str], now: float) -> None:
        was_blocked = bool(met.blocked)
        met.blocked -= nodes
        if was_blocked and not met.blocked and tenant.held_since is not None:
            met.ours += now - tenant.held_since
            tenant.held_since = None

    def _hold(self, tenant: WaitingTenant, now: float) -> None:
        """Starts the time that counts as ours if a drain follows, or forgets it."""
        met = self._met.get(tenant)
        has_room = tenant.placement and tenant.free_since is not None
        if (has_room or tenant.state in _NOT_OURS) and not (met and met.blocked):
            tenant.held_since = None
        elif tenant.held_since is None:
            tenant.held_since = now


def is_preemption(drain: Drain) -> bool:
    return drain.cause is not None and drain.cause.why is Why.PREEMPTED


def _drained(drain: Drain, took: float | None) -> Drained:
    by: Literal["gpupoold", "scheduler", "unknown"] = "gpupoold" if drain.cause else "unknown"
    if is_preemption(drain):
        by = "scheduler"
    pod = drain.borrower
    return Drained(pod.name, pod.workload or pod.prefetches, pod.node, by, drain.reason or "", took)
