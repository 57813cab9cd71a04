"""Takes in what the watches show. A standby keeps this much up to date, and nothing else."""

import math

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.priority_classes import PriorityClass
from gpupoold.api.records import (
    Borrower,
    Namespace,
    Node,
    Refused,
    RuntimeClass,
    Tenant,
    Unreadable,
)
from gpupoold.api.records.devices import DeviceObject
from gpupoold.api.records.schedulers import SchedulerObject
from gpupoold.api.records.storage import StorageObject
from gpupoold.api.resources.crds import CustomResource
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.demand.refusals import Refusals
from gpupoold.policy.demand.tracker import Demands
from gpupoold.policy.reasons import Why
from gpupoold.policy.state.admission import altered
from gpupoold.policy.state.devices import Devices
from gpupoold.policy.state.flaps import Flaps, NodeSettings
from gpupoold.policy.state.health import Health
from gpupoold.policy.state.inventory import Inventory
from gpupoold.policy.state.ledger import UNKNOWN_SHAPE, Drain, Ledger
from gpupoold.policy.state.priorities import Priorities
from gpupoold.policy.state.resources import CustomResources
from gpupoold.policy.state.sampling import Sampling
from gpupoold.policy.state.set_aside import Note, SetAside
from gpupoold.policy.state.startups import Startups
from gpupoold.policy.state.warm import has_fetched
from gpupoold.policy.state.watches import Watches
from gpupoold.policy.state.yielded import Yielded

Record = (
    Tenant
    | Refused
    | Borrower
    | Node
    | Namespace
    | StorageObject
    | DeviceObject
    | SchedulerObject
    | CustomResource
    | PriorityClass
    | RuntimeClass
    | Unreadable
)
_Pod = Tenant | Borrower | None
_STORAGE_OUTAGE = 10.0  # seconds after which a claim that was unbound may be bound by now
_PLACE = "workload", "node", "pool_uid", "prefetches"


class Observed:
    def __init__(self, namespace: str, nodes: NodeSettings) -> None:
        self.ledger = Ledger()
        self.set_aside = SetAside()
        self.flaps = Flaps(nodes)
        self.yielded = Yielded()
        self.inventory = Inventory(self.ledger, self.set_aside, self.flaps, self.yielded)
        self.demands = Demands(self.set_aside)
        self.refusals = Refusals(self.demands)
        self.health = Health()
        self.startups = Startups()
        self.priorities = Priorities(self.ledger)
        self.sampling = Sampling(self.ledger, self.flaps)
        self.resources = CustomResources(namespace)
        self.runtime_classes: dict[str, RuntimeClass] = {}
        self.watches = Watches()
        self.altered: list[Drain] = []  # that are called for; the reader empties it
        self._devices = Devices(self.ledger)
        self._disowned = set[str]()  # UIDs of our own pods that admission made look like tenants
        self._unfit = set[str]()  # UIDs of pods that their kubelet is bound to refuse
        self._doubt_claims_at = math.inf

    def update(self, old: Record | None, new: Record | None, now: float) -> Drain | None:
        """Returns the drain that the change is about, if it is about one."""
        for each in (old, new):
            if isinstance(each, Unreadable) or (isinstance(each, Tenant) and each.ignored):
                self.set_aside.put("read", each.uid, _note(new))
        # A list is in no order of time, so it may already have shown the next try.
        if isinstance(old, Tenant) and isinstance(new, Refused) and self.watches.pods_fresh:
            self.refusals.add(old, now)
        old, new = _stand_in(old), _stand_in(new)
        if isinstance(old, _Pod) and isinstance(new, _Pod):
            return self._pod_changed(old, new, now)
        if isinstance(old, Node | None) and isinstance(new, Node | None):
            self._node_changed(*self._devices.node_changed(old, new), now)
        elif isinstance(old, CustomResource | None) and isinstance(new, CustomResource | None):
            self.resources.update(old, new)
            if isinstance(new, GPUPool) and not (old and old.spec == new.spec):
                self.health.pool_changed(new.name)
            if isinstance(new or old, GPUPool):
                for change in self._devices.pools_changed(self.resources.served(GPUPool).values()):
                    self.ledger.node_changed(*change)  # which is no fault of the node's
        elif isinstance(old, DeviceObject | None) and isinstance(new, DeviceObject | None):
            nodes, pods = self._devices.changed(old, new, now)
            for change in nodes:
                self._node_changed(*change, now)
            for was, tenant in pods:
                self._tenant_changed(was, tenant, now)
        elif isinstance(old, SchedulerObject | None) and isinstance(new, SchedulerObject | None):
            self.demands.group_changed(old, new)
        elif isinstance(old, StorageObject | None) and isinstance(new, StorageObject | None):
            self._volumes_changed(self.ledger.storage.changed(old, new))
            self.ledger.off_node_changes += 1
        elif isinstance(old, Namespace | None) and isinstance(new, Namespace | None):
            self.ledger.namespace_changed(old, new)
        elif isinstance(old, PriorityClass | None) and isinstance(new, PriorityClass | None):
            self.priorities.changed(old, new)
        elif isinstance(new, RuntimeClass):
            self.runtime_classes[new.name] = new
        elif isinstance(old, RuntimeClass) and self.runtime_classes.get(old.name) is old:
            del self.runtime_classes[old.name]
        return None

    def watches_changed(self, watches: Watches) -> None:
        self.demands.kueue.set_forbidden(watches.forbidden)
        # While pods are not seen either, the API server is down and no claim can have changed.
        before, after = (w.pods_fresh and not w.storage_fresh for w in (self.watches, watches))
        if before != after:
            self._doubt_claims_at = -math.inf if after else math.inf
        self.watches = watches
        self._devices.watches_changed(watches)
        self._volumes_changed(self.ledger.storage.watches_changed(complete=watches.storage_fresh))

    @property
    def next_expiry(self) -> float:
        return min(self.refusals.next, self._doubt_claims_at)

    def expire(self, now: float) -> None:
        self.refusals.expire(now)
        if self._doubt_claims_at == -math.inf:  # the watch has just broken
            self._doubt_claims_at = now + _STORAGE_OUTAGE
        elif now >= self._doubt_claims_at:
            self._doubt_claims_at = math.inf
            self._volumes_changed(self.ledger.storage.every_pod())

    def tidy(self, now: float) -> None:
        """A standby makes no plan, so it calls this to keep its to-do lists from growing."""
        self.expire(now)
        self.demands.refresh()
        self.sampling.refresh(now)
        self.inventory.refresh(now)
        borrowers = self.ledger.live.values()
        self.health.keep_only(workloads := {each.workload for each in borrowers}, borrowers)
        self.startups.keep_only(workloads)

    def _node_changed(self, old: Node | None, new: Node | None, now: float) -> None:
        self.ledger.node_changed(old, new)
        if new:
            self.flaps.node_changed(old, new, now)
            if new.pressure == "DiskPressure":
                self.health.warm.forget_images(new.name)
        elif old:
            self.health.forget_node(old.name)
            self.yielded.forget(old.name)
            if not ((info := self.ledger.nodes.get(old.name)) and info.node):  # nor a namesake
                self.flaps.forget(old.name)

    def _pod_changed(self, old: _Pod, new: _Pod, now: float) -> Drain | None:
        if not old and isinstance(new, Tenant) and self._was_planned(new):
            self._disowned.add(new.uid)
        old, new = self._if_disowned(old), self._if_disowned(new)
        # Editing a pod's labels or owner can turn a tenant into a borrower, or back.
        was = old if isinstance(old, Tenant) else None
        tenant = new if isinstance(new, Tenant) else None
        if was or tenant:
            self._tenant_changed(*self._devices.pod_changed(was, tenant), now)
        if isinstance(old, Borrower) and not isinstance(new, Borrower):
            self.demands.borrower_changed(old.uid, None)
        if isinstance(new, Borrower):
            self.demands.borrower_changed(new.uid, new)
            new = self._compared_with_plan(new)
            self._borrower_seen(old if isinstance(old, Borrower) else None, new, now)
            self.ledger.put_borrower(new)
            if new.deleting:
                self.ledger.begin_drain(self._begun_by_others(new))
            return self.ledger.drains.get(new.name)
        known = self.ledger.borrower(old.name) if isinstance(old, Borrower) else None
        if old and known and known.uid == old.uid:
            self._disowned.discard(old.uid)
            self.health.forget_borrower(old.name)
            self.startups.forget_borrower(old.name)
            info, drain = self.ledger.nodes[known.node], self.ledger.drop_borrower(old.name)
            if not (drain and drain.stuck):
                self.ledger.pod_left(old.uid, known.node, now)
            # A standby is not told what a drain is for.
            reclaimed = drain and drain.reason in (DrainReason.TENANT_RECLAIM, None)
            if reclaimed and info.node and not known.prefetches:
                self.yielded.borrower_left(info, known)
            return drain
        return None

    def _borrower_seen(self, old: Borrower | None, new: Borrower, now: float) -> None:
        if new.prefetches:  # it says nothing about its workload's health, or its node's GPUs
            if has_fetched(new) and not new.deleting:
                self.health.warm.add(new)
            return
        if not old:
            self.yielded.borrower_came(new.node)
        if new.failed and (info := self.ledger.nodes.get(new.node)) and info.node:
            if not (old and old.failed):
                self.flaps.borrower_failed(new, now)
            if self.flaps.standing(new.node, new.resource, now).hold:
                new = attrs.evolve(new, error="")  # which is the node's, and not the workload's
        self.health.observe(old, new, now)
        self.startups.observe(new, now)

    def _tenant_changed(self, old: Tenant | None, new: Tenant | None, now: float) -> None:
        self._count_on_node(old, new, now)
        if (old and old.claims) or (new and new.claims):
            self._volumes_changed(self.ledger.storage.pod_changed(old, new))
            new = new and self.ledger.storage.resolved(new)
        self.demands.tenant_changed(old, new)
        if new and not old:
            self.refusals.tried_again(new, self.ledger)

    def _count_on_node(self, old: Tenant | None, new: Tenant | None, now: float) -> None:
        """A pod that names a node which it cannot fit would have that node drained in vain."""
        if old and old.uid in self._unfit:
            self._unfit.remove(old.uid)
            old = None
        info = self.ledger.nodes.get(new.node) if new and new.unadmitted and not old else None
        if new and info and not info.could_admit(new.shape.requests):
            self._unfit.add(new.uid)
            return
        self.ledger.tenant_changed(old, new, now)
        was, tenant = (each if each and each.node else None for each in (old, new))
        if (pod := tenant or was) and (info := self.ledger.nodes.get(pod.node)):
            self.yielded.tenant_changed(info, was, tenant, now)
            if not was:
                self.flaps.tenant_bound(info, pod.shape.requests, now)

    def _volumes_changed(self, pods: list[Tenant]) -> None:
        for pod in pods:
            self.demands.tenant_changed(pod, pod)

    def _begun_by_others(self, borrower: Borrower) -> Drain:
        if borrower.preempted:
            return Drain(borrower, Why.PREEMPTED())
        pool = self.resources.pool(borrower.pool_uid)
        return Drain(borrower, None if pool and not pool.deleting else Why.POOL_DELETED())

    def _was_planned(self, pod: Tenant) -> bool:
        """A new pod with the random name that we have just sent is ours, whatever it looks like."""
        known = self.ledger.borrower(pod.name)
        return bool(known and not known.uid and known.shape.namespace == pod.shape.namespace)

    def _if_disowned(self, pod: _Pod) -> _Pod:
        if not (isinstance(pod, Tenant) and pod.uid in self._disowned):
            return pod
        if not (known := self.ledger.borrower(pod.name)):
            return pod
        return attrs.evolve(known, uid=pod.uid, pool_uid="", deleting=pod.terminating)

    def _compared_with_plan(self, seen: Borrower) -> Borrower:
        known = self.ledger.borrower(seen.name)
        if not known or known.uid not in ("", seen.uid):
            return seen
        parts = altered(known, seen, self.ledger.nodes[known.node].spare)
        if parts and self.ledger.is_staying(seen.name):
            cause = Why.ALTERED(" and ".join(parts), known.shape.namespace)
            self.altered.append(Drain(known, cause))
        # Until it is gone, it counts for the workload and on the node that it was meant for.
        lost = {name: getattr(known, name) for name in _PLACE if not getattr(seen, name)}
        return attrs.evolve(seen, **lost) if lost else seen


def _note(record: Record | None) -> Note | None:
    if isinstance(record, Unreadable):
        name = "/".join(filter(None, (record.namespace, record.name)))
        on_node = Why.UNREADABLE_ON_NODE(record.node, record.cause)
        return Note(
            f"{record.kind} {name}", on_node if record.node else Why.UNREADABLE(record.cause)
        )
    if isinstance(record, Tenant) and record.ignored:
        return Note(f"pod {record.shape.namespace}/{record.name}", Why.PARTLY_READ(record.ignored))
    return None


def _stand_in(record: Record | None) -> Record | None:
    """What cannot be read counts as absent, but for a pod, which may hold any of its node."""
    if not isinstance(record, Unreadable):
        return None if isinstance(record, Refused) else record
    return Tenant(record.uid, record.name, UNKNOWN_SHAPE, record.node) if record.node else None
