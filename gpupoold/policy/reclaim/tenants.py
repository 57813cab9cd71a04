"""The waiting tenants. Every change of a tenant's state or room goes through here."""

import math
from collections.abc import Collection

from gpupoold.api.records.demand import Demand
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.observed import Observed
from gpupoold.policy.reclaim.queue import TenantQueue
from gpupoold.policy.reclaim.states import State, WaitingTenant
from gpupoold.policy.reclaim.turns import Turns
from gpupoold.policy.reclaim.unschedulable import Unschedulable
from gpupoold.policy.state.ledger import Placement


class Tenants:
    def __init__(self, observed: Observed) -> None:
        self.by_key: dict[str, WaitingTenant] = {}
        self.active: dict[str, WaitingTenant] = {}  # UNDECIDED or RESERVED
        self.queue = TenantQueue()
        self.deadlines = Deadlines[str]()  # when to queue each tenant again
        self.unschedulable = Unschedulable(observed.ledger, observed.demands.selected)
        self.turns = Turns(self.by_key)
        self.awaited: set[str] = set()  # draining borrowers that a tenant counts on
        self.version = 0  # grows whenever what may be lent has changed
        self._ledger = observed.ledger
        self._yielded = observed.yielded
        self._by_owner: dict[str, dict[str, WaitingTenant]] = {}

    def of_owner(self, owner: str) -> Collection[WaitingTenant]:
        return self._by_owner.get(owner, {}).values()

    def set_demand(self, tenant: WaitingTenant, demand: Demand) -> None:
        self.by_key[demand.key], tenant.demand = tenant, demand
        self._by_owner.setdefault(demand.owner, {})[demand.key] = tenant

    def leave_owner(self, demand: Demand) -> bool:
        """Returns whether it was its owner's last."""
        others = self._by_owner.get(demand.owner, {})
        if last := others.pop(demand.key, None) is not None and not others:
            del self._by_owner[demand.owner]
        return last

    def move(self, tenant: WaitingTenant, state: State) -> None:
        tenant.move_to(state)
        self.version += self.wants_gpus(tenant) or tenant.drained_for
        if state in (State.UNDECIDED, State.RESERVED):
            self.active[tenant.demand.key] = tenant
        else:
            self.active.pop(tenant.demand.key, None)
        for other in self.turns.moved(tenant):
            self.queue.add(other)

    def reserve(self, tenant: WaitingTenant, placement: Placement, now: float) -> None:
        tenant.placement = placement
        self.hold(tenant, hard=True)
        self.move(tenant, State.RESERVED)
        if tenant.free_since is not None:
            self.deadlines.set(tenant.demand.key, now)

    def hold(self, tenant: WaitingTenant, *, hard: bool) -> None:
        """Enters its room in the ledger."""
        self._ledger.reserve(tenant.demand.key, tenant.placement, hard=hard, soft=tenant.other_room)
        for node in (*tenant.placement, *tenant.other_room):
            if info := self._ledger.nodes.get(node):
                self.awaited.update(info.draining)

    def release_unused(self, tenant: WaitingTenant, now: float, *, keep_own: bool = False) -> None:
        """With `keep_own`, only the other room that was tried for it."""
        unused = tenant.other_room if keep_own else {**tenant.other_room, **tenant.placement}
        for node, pod_sets in unused.items():
            for each in pod_sets if node in self._ledger.nodes else ():
                asked = {name: n * each.count for name, n in each.shape.requests.items()}
                info = self._ledger.nodes[node]
                asked |= {
                    r: info.devices_kept([each], of) for r, of in info.devices.lendable.items()
                }
                self._ledger.start_cooldown(info, asked, now)
                self._yielded.asked_for(info, asked, now)
        self.version += bool(unused)
        tenant.other_room, tenant.round = {}, None
        if keep_own:
            self.hold(tenant, hard=False)
        else:
            self._ledger.release(tenant.demand.key)
            tenant.placement = {}

    def put_off(
        self, tenant: WaitingTenant, state: State, now: float, until: float = math.inf
    ) -> None:
        """Gives up any room that it has."""
        if tenant.placement:
            tenant.drained_for, tenant.free_since, tenant.moves = False, None, 0
        self.release_unused(tenant, now)
        tenant.ignored_since = None
        self.unschedulable.discard(tenant.demand)
        self.deadlines.set(tenant.demand.key, until)
        self.move(tenant, state)

    def wants_gpus(self, tenant: WaitingTenant) -> bool:
        return any(
            each.whole_node
            or each.shape.claims
            or not self._ledger.gpu_resources.isdisjoint(each.shape.requests)
            for each in tenant.demand.pod_sets
        )
