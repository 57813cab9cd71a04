"""Takes in what the watches show. A standby keeps this much up to date, and nothing else."""

from collections import Counter

from gpupoold.api.names import QoS
from gpupoold.api.records import Borrower, Node, Tenant
from gpupoold.api.records.schedulers import SchedulerObject
from gpupoold.api.resources.crds import CustomResource
from gpupoold.policy.demand.tracker import Demands
from gpupoold.policy.reasons import Why
from gpupoold.policy.state.health import Health
from gpupoold.policy.state.inventory import Inventory
from gpupoold.policy.state.ledger import Drain, Ledger
from gpupoold.policy.state.resources import CustomResources
from gpupoold.policy.state.watches import Watches

# A QoS level stands for its PriorityClass.
Record = Tenant | Borrower | Node | SchedulerObject | CustomResource | QoS
_Pod = Tenant | Borrower | None


class Observed:
    def __init__(self, namespace: str) -> None:
        self.ledger = Ledger()
        self.inventory = Inventory(self.ledger)
        self.demands = Demands()
        self.health = Health()
        self.resources = CustomResources(namespace)
        self.watches = Watches()
        self._priority_classes = Counter[QoS]()

    def update(self, old: Record | None, new: Record | None, now: float) -> Drain | None:
        """Returns the drain that the change is about, if it is about one."""
        if isinstance(old, _Pod) and isinstance(new, _Pod):
            return self._pod_changed(old, new, now)
        if isinstance(old, Node | None) and isinstance(new, Node | None):
            self.ledger.node_changed(old, new)
            if old and not new:
                self.health.forget_node(old.name)
        elif isinstance(old, CustomResource | None) and isinstance(new, CustomResource | None):
            self.resources.update(old, new)
        elif isinstance(old, SchedulerObject | None) and isinstance(new, SchedulerObject | None):
            self.demands.group_changed(old, new)
        elif isinstance(old, QoS | None) and isinstance(new, QoS | None):
            self._priority_classes += Counter([new] if new else [])
            self._priority_classes -= Counter([old] if old else [])
        return None

    def missing_priority_classes(self) -> str:
        return ", ".join(qos.priority_class for qos in QoS if qos not in self._priority_classes)

    def tidy(self, now: float) -> None:
        """A standby makes no plan, so it calls this to keep its to-do lists from growing."""
        self.demands.refresh()
        self.inventory.refresh(now)
        borrowers = self.ledger.live.values()
        self.health.keep_only({each.workload for each in borrowers}, borrowers)

    def _pod_changed(self, old: _Pod, new: _Pod, now: float) -> Drain | None:
        # Editing a pod's labels or owner can turn a tenant into a borrower, or back.
        was = old if isinstance(old, Tenant) else None
        tenant = new if isinstance(new, Tenant) else None
        if was or tenant:
            self.ledger.tenant_changed(was, tenant, now)
            self.demands.tenant_changed(was, tenant)
        if isinstance(new, Borrower):
            self.health.observe(old if isinstance(old, Borrower) else None, new, now)
            self.ledger.put_borrower(new)
            if new.deleting:
                self.ledger.begin_drain(self._begun_by_others(new))
            return self.ledger.drains.get(new.name)
        if isinstance(old, Borrower) and self.ledger.borrower(old.name) is old:
            self.health.forget_borrower(old.name)
            return self.ledger.drop_borrower(old.name)
        return None

    def _begun_by_others(self, borrower: Borrower) -> Drain:
        if borrower.preempted:
            return Drain(borrower, Why.PREEMPTED())
        pool = self.resources.pool(borrower.pool_uid)
        return Drain(borrower, None if pool and not pool.deleting else Why.POOL_DELETED())
