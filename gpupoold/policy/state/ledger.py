"""Who holds what on each node. Every update costs the same, whatever the size of the cluster."""

from collections import Counter
from collections.abc import Iterator, Mapping

import attrs

from gpupoold.api.names import NVIDIA_GPU, DrainReason, is_device_resource
from gpupoold.api.records import (
    Borrower,
    Labels,
    Namespace,
    Node,
    PodTerm,
    Resources,
    Shape,
    Tenant,
)
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.devices.catalog import Catalog
from gpupoold.policy.devices.claims import Claims
from gpupoold.policy.indexes import tally
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.node_info import NodeInfo, Reservation, add
from gpupoold.policy.state.replica_index import ReplicaIndex
from gpupoold.policy.state.storage import Storage

# A terminating tenant's room counts as being released for this long. After that (a long grace
# period, a finalizer, a dead node) nobody is made to wait for it.
LEAVING_SECONDS = 45.0
MAX_GPUS = 4096  # of a node
_PLENTY = 1 << 20  # of a resource that only stands for a DeviceClass
UNKNOWN_SHAPE = Shape({"pods": 1})  # of a pod that cannot be read

Placement = Mapping[str, tuple[PodSet, ...]]  # by node


@attrs.frozen
class Drain:
    borrower: Borrower
    cause: Cause | None  # None: someone else deleted it, for no reason of ours
    stuck: bool = False

    def __attrs_post_init__(self) -> None:
        assert not self.cause or self.reason, f"{self.cause.why} names no DrainReason"

    @property
    def reason(self) -> DrainReason | None:
        return self.cause.why.drain if self.cause else None

    @property
    def grace(self) -> int | None:
        """In place of the pod's own. A hung engine's hook would wait for it to the end."""
        return 1 if self.cause and self.cause.why is Why.HUNG and self.borrower.grace else None


class Ledger:
    def __init__(self) -> None:
        self.nodes: dict[str, NodeInfo] = {}
        self.live: dict[str, Borrower] = {}  # oldest first; those not yet created included
        self.replicas = ReplicaIndex()  # of those
        self.prefetching: dict[str, Borrower] = {}  # live too, as their nodes show, but no replicas
        self.for_batch: set[str] = set()  # the replicas that the last plan kept only for batch work
        self.drains: dict[str, Drain] = {}
        self.anti_affinity: dict[PodTerm, Counter[str]] = {}  # of tenants, with their nodes
        self.reserved_apart: dict[str, Placement] = {}  # hard reservations with an anti-affinity
        self.gpu_resources = {NVIDIA_GPU}
        self.priorities: dict[str, Counter[int]] = {}  # of the tenants that hold each device
        self.ranked_as_borrowers = Counter[str]()  # such tenants, by device, which those leave out
        self.uncertain = Counter[str]()  # pods of unknown shape, by node
        self.storage = Storage()
        self.catalog = Catalog()
        self.claims = Claims(self.catalog)
        self.namespaces: dict[str, Labels] = {}
        self.off_node_changes = 0  # to those, which no reader of nodes is told of
        self._leaving: dict[str, tuple[float, Tenant]] = {}  # oldest first
        self._departed: dict[str, tuple[float, str]] = {}  # pods with claims: when, and from where
        self._reservations: dict[str, Placement] = {}
        self._readers: list[set[str]] = []

    def subscribe(self) -> set[str]:
        """A set that gains the name of each node that changes. Its reader empties it."""
        self._readers.append(set(self.nodes))
        return self._readers[-1]

    def unsubscribe(self, reader: set[str]) -> None:
        self._readers = [other for other in self._readers if other is not reader]

    def borrower(self, name: str) -> Borrower | None:
        drain = self.drains.get(name)
        return drain.borrower if drain else self.live.get(name) or self.prefetching.get(name)

    def is_unseen(self, name: str) -> bool:
        """Whether this is a start whose pod the watch has not shown."""
        borrower = self.borrower(name)
        return borrower is not None and not borrower.uid

    def is_staying(self, name: str) -> bool:
        return name in self.live or name in self.prefetching

    def drainable(self) -> list[Borrower]:
        """All that could make room for a tenant."""
        return [*self.live.values(), *self.prefetching.values()]

    def borrowers(self) -> Iterator[Borrower]:
        yield from self.drainable()
        yield from (drain.borrower for drain in self.drains.values())

    def unbound(self) -> Iterator[Borrower]:
        draining = (drain.borrower for drain in self.drains.values())
        others = *self.replicas.unsettled.values(), *self.prefetching.values(), *draining
        return (each for each in others if not each.bound)

    def reserved_nodes(self) -> set[str]:
        return {name for placement in self._reservations.values() for name in placement}

    def asks_for_devices(self, shape: Shape) -> bool:
        return bool(shape.claims) or not self.catalog.extended.keys().isdisjoint(shape.requests)

    def node_changed(self, old: Node | None, new: Node | None) -> None:
        node = new or old
        assert node
        info = self.touch(node.name)
        if new is None and info.node is not old:
            return  # another node has taken its name
        if info.node:
            add(info.spare, info.node.allocatable, -1)
        if new:
            add(info.spare, new.allocatable)
        info.node = new
        self._find_extended(info)
        self._drop_if_empty(info)

    def _find_extended(self, info: NodeInfo) -> None:
        """kube-scheduler meets a request for one with devices, where no device plugin offers it."""
        offered = info.node.allocatable if info.node else {}
        add(info.spare, dict.fromkeys(info.extended, _PLENTY), -1)
        info.extended = {
            name: device_class
            for name, device_class in self.catalog.extended.items()
            if info.node and (is_device_resource(name) or name not in offered)
            if self.catalog.devices_of(device_class, info.devices)
        }
        add(info.spare, dict.fromkeys(info.extended, _PLENTY))

    def namespace_changed(self, old: Namespace | None, new: Namespace | None) -> None:
        self.off_node_changes += 1
        if new:
            self.namespaces[new.name] = new.labels
        elif old and self.namespaces.get(old.name) is old.labels:  # and not a namesake's
            del self.namespaces[old.name]

    def tenant_changed(self, old: Tenant | None, new: Tenant | None, now: float) -> None:
        if old and old.node:
            info = self.touch(old.node)
            self._count_tenant(info, old, -1)
            del info.tenants[old.uid]
            if not new or new.node != old.node:
                was_stuck = old.terminating and not self._leaving.pop(old.uid, None)
                if not (new or was_stuck):
                    self.pod_left(old.uid, old.node, now)
                self.start_cooldown(info, old.shape.requests, now)
                self._drop_if_empty(info)
        if new and new.node:
            info = self.touch(new.node)
            if new.terminating and (not (old and old.terminating) or new.uid in self._leaving):
                self._leaving[new.uid] = (self._leaving.get(new.uid, (now,))[0], new)
            info.tenants[new.uid] = new
            self._count_tenant(info, new, 1)
            if not (old and old.node):
                self.end_cooldown(info, new.shape.requests)

    def expire_terminating(self, now: float) -> float | None:
        """Stops counting on pods and claims that are slow to go. Returns when to call it next."""
        due = self._expire_tenants(now), self._expire_claims(now)
        return min(filter(None, due), default=None)

    def pod_left(self, uid: str, node: str, now: float) -> None:
        """Kubernetes deallocates its claims a moment later."""
        self._expire_claims(now)
        if node in self.catalog.allocated:
            self._departed[uid] = now, node
            self.catalog.leaving.add(uid)

    def _expire_claims(self, now: float) -> float | None:
        while self._departed:
            uid, (since, node) = next(iter(self._departed.items()))
            if now < since + LEAVING_SECONDS:
                return since + LEAVING_SECONDS
            del self._departed[uid]
            self.catalog.leaving.discard(uid)
            claims = self.catalog.allocated.get(node, {}).values()
            if node in self.nodes and any(uid in each.reserved_for for each in claims):
                self.touch(node)
        return None

    def _expire_tenants(self, now: float) -> float | None:
        while self._leaving:
            since, tenant = next(iter(self._leaving.values()))
            if now < since + LEAVING_SECONDS:
                return since + LEAVING_SECONDS
            info = self.touch(tenant.node)
            self._count_tenant(info, tenant, -1)
            del self._leaving[tenant.uid]
            self._count_tenant(info, tenant, 1)
        return None

    def start_cooldown(self, info: NodeInfo, requests: Resources, now: float) -> None:
        """Starts the cooldown of the GPUs among `requests`."""
        for resource in self.gpu_resources.intersection(requests):
            most = min(info.node.allocatable.get(resource, 0), MAX_GPUS) if info.node else 0
            times = [now] * min(requests[resource], most) + info.vacated.get(resource, [])
            self.touch(info.name).vacated[resource] = times[:most]

    def end_cooldown(self, info: NodeInfo, taken: Resources) -> None:
        for resource, times in info.vacated.items():
            del times[: taken.get(resource, 0)]

    def rest(self, node: str, until: float) -> None:
        if node in self.nodes:
            self.touch(node).resting_until = until

    def put_borrower(self, borrower: Borrower) -> None:
        if old := self.borrower(borrower.name):
            self._count_borrower(old, -1)
        if drain := self.drains.get(borrower.name):
            self.drains[borrower.name] = attrs.evolve(drain, borrower=borrower)
        elif borrower.prefetches:
            # Its labels and annotations can be edited.
            self.replicas.changed(self.live.pop(borrower.name, None), None)
            self.prefetching[borrower.name] = borrower
        else:
            self.prefetching.pop(borrower.name, None)
            self.replicas.changed(self.live.get(borrower.name), borrower)
            self.live[borrower.name] = borrower
        self._count_borrower(borrower, 1)

    def drop_borrower(self, name: str) -> Drain | None:
        """Returns the drain that this ends, if any."""
        if old := self.borrower(name):
            self._count_borrower(old, -1)
            self.replicas.changed(self.live.pop(name, None), None)
            self.prefetching.pop(name, None)
        return self.drains.pop(name, None)

    def begin_drain(self, drain: Drain) -> bool:
        """False if the borrower is gone or already draining: a drain keeps its first reason."""
        name = drain.borrower.name
        if name in self.drains or not (borrower := self.borrower(name)):
            return False
        self.drop_borrower(borrower.name)
        self.drains[borrower.name] = attrs.evolve(drain, borrower=borrower)
        self._count_borrower(borrower, 1)
        return True

    def give_up_on(self, name: str) -> None:
        """Stops counting a drain that does not end as room that is being released."""
        drain = self.drains[name]
        self._count_borrower(drain.borrower, -1)
        self.drains[name] = attrs.evolve(drain, stuck=True)
        self._count_borrower(drain.borrower, 1)

    def reserve(
        self, key: str, placement: Placement, *, hard: bool, soft: Placement | None = None
    ) -> None:
        """`soft` is further room, which other tenants may count on in any case."""
        self.release(key)
        self._reservations[key] = {**placement, **(soft or {}), **(placement if hard else {})}
        if hard and any(each.shape.anti_affinity for sets in placement.values() for each in sets):
            self.reserved_apart[key] = placement
        for node, pod_sets in self._reservations[key].items():
            info = self.touch(node)
            info.reservations[key] = Reservation(pod_sets, hard and node in placement)
            self._count_reservation(info, info.reservations[key], 1)

    def release(self, key: str) -> None:
        self.reserved_apart.pop(key, None)
        for node in self._reservations.pop(key, ()):
            info = self.touch(node)
            self._count_reservation(info, info.reservations.pop(key), -1)
            self._drop_if_empty(info)

    def _count_reservation(self, info: NodeInfo, reservation: Reservation, sign: int) -> None:
        if reservation.hard:
            for pods in reservation.pod_sets:
                add(info.spare, pods.shape.requests, -sign * pods.count)

    def _count_tenant(self, info: NodeInfo, tenant: Tenant, sign: int) -> None:
        requests = tenant.shape.requests
        add(info.tenancy, requests, sign)
        if tenant.uid in self._leaving:
            add(info.leaving, requests, sign)
            (self.catalog.leaving.add if sign > 0 else self.catalog.leaving.discard)(tenant.uid)
        else:
            add(info.spare, requests, -sign)
        if sign < 0 and info.node:  # a pod can make up any name, which must not stay
            for name in requests.keys() - info.node.allocatable.keys():
                for total in (info.tenancy, info.leaving, info.spare):
                    if total.get(name) == 0:
                        del total[name]
        # Any device, since a pool may yet come to lend it.
        for name in (name for name, amount in requests.items() if amount and "/" in name):
            if tenant.ranks_as_borrower:
                tally(self.ranked_as_borrowers, name, sign)
            else:
                tally(self.priorities.setdefault(name, Counter()), tenant.priority, sign)
                if not self.priorities[name]:
                    del self.priorities[name]
        if tenant.shape is UNKNOWN_SHAPE:
            tally(self.uncertain, info.name, sign)
        for term in tenant.shape.anti_affinity:
            tally(self.anti_affinity.setdefault(term, Counter()), info.name, sign)
            if not self.anti_affinity[term]:
                del self.anti_affinity[term]

    def _count_borrower(self, borrower: Borrower, sign: int) -> None:
        info = self.touch(borrower.node)
        drain = self.drains.get(borrower.name)
        group = info.live if not drain else info.stuck if drain.stuck else info.draining
        if group is not info.draining:
            add(info.spare, borrower.shape.requests, -sign)
        if sign > 0:
            group[borrower.name] = borrower
        else:
            del group[borrower.name]
            self._drop_if_empty(info)

    def touch(self, node: str) -> NodeInfo:
        for reader in self._readers:
            reader.add(node)
        if node not in self.nodes:
            self.nodes[node] = NodeInfo(node, claims=self.claims)
        self.nodes[node].changed()
        return self.nodes[node]

    def _drop_if_empty(self, info: NodeInfo) -> None:
        in_use = info.node or info.tenants or info.reservations
        if not (in_use or info.live or info.draining or info.stuck):
            del self.nodes[info.name]
