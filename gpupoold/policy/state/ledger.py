"""Who holds what on each node. Every update costs the same, whatever the size of the cluster."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TypeVar

import attrs

from gpupoold.api.names import NVIDIA_GPU, DrainReason
from gpupoold.api.records import (
    RESIZABLE,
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
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.storage import Storage

# A terminating tenant's room counts as being released for this long. After that (a long grace
# period, a finalizer, a dead node) nobody is made to wait for it.
LEAVING_SECONDS = 45.0
MAX_GPUS = 4096  # of a node
UNKNOWN_SHAPE = Shape({"pods": 1})  # of a pod that cannot be read

Placement = Mapping[str, tuple[PodSet, ...]]  # by node
_K = TypeVar("_K")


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


@attrs.frozen
class Reservation:
    """Room on one node for a waiting tenant. It is never lent."""

    pod_sets: tuple[PodSet, ...]
    hard: bool  # no other tenant may count on it either


def add(total: dict[str, int], amounts: Resources, times: int = 1) -> None:
    for name, amount in amounts.items():
        total[name] = total.get(name, 0) + amount * times


@attrs.define(eq=False)
class NodeInfo:
    """All that is on one node. It exists while the node does, or while anything is on it."""

    name: str
    node: Node | None = None
    tenants: dict[str, Tenant] = attrs.Factory(dict)
    live: dict[str, Borrower] = attrs.Factory(dict)
    draining: dict[str, Borrower] = attrs.Factory(dict)
    stuck: dict[str, Borrower] = attrs.Factory(dict)  # draining, and no longer waited for
    reservations: dict[str, Reservation] = attrs.Factory(dict)
    # What is left once everything on its way out has gone and every hard reservation is met.
    spare: dict[str, int] = attrs.Factory(dict)
    tenancy: dict[str, int] = attrs.Factory(dict)  # all that tenants hold
    leaving: dict[str, int] = attrs.Factory(dict)  # the part of that which is being released
    vacated: dict[str, list[float]] = attrs.Factory(dict)  # when, for each GPU that tenants left
    resting_until: float = 0

    def being_drained(self, resource: str) -> int:
        return sum(each.shape.requests.get(resource, 0) for each in self.draining.values())

    def releasing(self, resource: str) -> int:
        return self.leaving.get(resource, 0) + self.being_drained(resource)

    def could_admit(self, requests: Resources) -> bool:
        """Whether its kubelet would take such a pod, with every borrower gone."""
        allocatable = self.node.allocatable if self.node else {}
        known = requests.keys() & allocatable.keys()  # it lets a pod ask for others
        return all(self.tenancy.get(r, 0) + requests[r] <= allocatable[r] for r in known)

    def shortfall(self, resource: str) -> int:
        """How much borrowers must give up for its tenants to grow in place, if that will do."""
        if self.spare.get(resource, 0) >= 0 or not any(t.growing for t in self.tenants.values()):
            return 0
        allocatable = self.node.allocatable if self.node else {}
        room = {
            name: allocatable.get(name, 0) - self.tenancy.get(name, 0) + self.leaving.get(name, 0)
            for name in RESIZABLE
        }
        lent = sum(each.shape.requests.get(resource, 0) for each in self.live.values())
        return max(0, lent - room[resource]) if min(room.values()) >= 0 else 0

    def unreserved(self, resource: str) -> int:
        """What is unused this moment, and asked for by no tenant."""
        room = self.spare.get(resource, 0) - self.releasing(resource)
        for reservation in self.reservations.values():
            if not reservation.hard:  # a hard one is already out of what is spare
                for pods in reservation.pod_sets:
                    room -= pods.shape.requests.get(resource, 0) * pods.count
        return room


class Ledger:
    def __init__(self) -> None:
        self.nodes: dict[str, NodeInfo] = {}
        self.live: dict[str, Borrower] = {}  # oldest first; those not yet created included
        self.prefetching: dict[str, Borrower] = {}  # live too, as their nodes show, but no replicas
        self.drains: dict[str, Drain] = {}
        self.anti_affinity: dict[PodTerm, Counter[str]] = {}  # of tenants, with their nodes
        self.reserved_apart: dict[str, Placement] = {}  # hard reservations with an anti-affinity
        self.gpu_resources = {NVIDIA_GPU}
        self.priorities: dict[str, Counter[int]] = {}  # of the tenants that hold each device
        self.ranked_as_borrowers = Counter[str]()  # such tenants, by device, which those leave out
        self.uncertain = Counter[str]()  # pods of unknown shape, by node
        self.storage = Storage()
        self.namespaces: dict[str, Labels] = {}
        self.off_node_changes = 0  # to those two, which no reader of nodes is told of
        self._leaving: dict[str, tuple[float, Tenant]] = {}  # oldest first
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

    def node_changed(self, old: Node | None, new: Node | None) -> None:
        node = new or old
        assert node
        info = self._touch(node.name)
        if new is None and info.node is not old:
            return  # another node has taken its name
        if info.node:
            add(info.spare, info.node.allocatable, -1)
        if new:
            add(info.spare, new.allocatable)
        info.node = new
        self._drop_if_empty(info)

    def namespace_changed(self, old: Namespace | None, new: Namespace | None) -> None:
        self.off_node_changes += 1
        if new:
            self.namespaces[new.name] = new.labels
        elif old and self.namespaces.get(old.name) is old.labels:  # and not a namesake's
            del self.namespaces[old.name]

    def tenant_changed(self, old: Tenant | None, new: Tenant | None, now: float) -> None:
        if old and old.node:
            info = self._touch(old.node)
            self._count_tenant(info, old, -1)
            del info.tenants[old.uid]
            if not new or new.node != old.node:
                self._leaving.pop(old.uid, None)
                self.start_cooldown(info, old.shape.requests, now)
                self._drop_if_empty(info)
        if new and new.node:
            info = self._touch(new.node)
            if new.terminating and (not (old and old.terminating) or new.uid in self._leaving):
                self._leaving[new.uid] = (self._leaving.get(new.uid, (now,))[0], new)
            info.tenants[new.uid] = new
            self._count_tenant(info, new, 1)
            if info.vacated and not (old and old.node):
                for resource, times in info.vacated.items():
                    del times[: new.shape.requests.get(resource, 0)]

    def expire_terminating(self, now: float) -> float | None:
        """Stops counting on tenants that are slow to terminate. Returns when to call it next."""
        while self._leaving:
            since, tenant = next(iter(self._leaving.values()))
            if now < since + LEAVING_SECONDS:
                return since + LEAVING_SECONDS
            info = self._touch(tenant.node)
            self._count_tenant(info, tenant, -1)
            del self._leaving[tenant.uid]
            self._count_tenant(info, tenant, 1)
        return None

    def start_cooldown(self, info: NodeInfo, requests: Resources, now: float) -> None:
        """Starts the cooldown of the GPUs among `requests`."""
        for resource in self.gpu_resources.intersection(requests):
            most = min(info.node.allocatable.get(resource, 0), MAX_GPUS) if info.node else 0
            times = [now] * min(requests[resource], most) + info.vacated.get(resource, [])
            self._touch(info.name).vacated[resource] = times[:most]

    def rest(self, node: str, until: float) -> None:
        if node in self.nodes:
            self._touch(node).resting_until = until

    def put_borrower(self, borrower: Borrower) -> None:
        if old := self.borrower(borrower.name):
            self._count_borrower(old, -1)
        if drain := self.drains.get(borrower.name):
            self.drains[borrower.name] = attrs.evolve(drain, borrower=borrower)
        elif borrower.prefetches:
            self.live.pop(borrower.name, None)  # its labels and annotations can be edited
            self.prefetching[borrower.name] = borrower
        else:
            self.prefetching.pop(borrower.name, None)
            self.live[borrower.name] = borrower
        self._count_borrower(borrower, 1)

    def drop_borrower(self, name: str) -> Drain | None:
        """Returns the drain that this ends, if any."""
        if old := self.borrower(name):
            self._count_borrower(old, -1)
            self.live.pop(name, None)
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
            info = self._touch(node)
            info.reservations[key] = Reservation(pod_sets, hard and node in placement)
            self._count_reservation(info, info.reservations[key], 1)

    def release(self, key: str) -> None:
        self.reserved_apart.pop(key, None)
        for node in self._reservations.pop(key, ()):
            info = self._touch(node)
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
        info = self._touch(borrower.node)
        drain = self.drains.get(borrower.name)
        group = info.live if not drain else info.stuck if drain.stuck else info.draining
        if group is not info.draining:
            add(info.spare, borrower.shape.requests, -sign)
        if sign > 0:
            group[borrower.name] = borrower
        else:
            del group[borrower.name]
            self._drop_if_empty(info)

    def _touch(self, node: str) -> NodeInfo:
        for reader in self._readers:
            reader.add(node)
        if node not in self.nodes:
            self.nodes[node] = NodeInfo(node)
        return self.nodes[node]

    def _drop_if_empty(self, info: NodeInfo) -> None:
        in_use = info.node or info.tenants or info.reservations
        if not (in_use or info.live or info.draining or info.stuck):
            del self.nodes[info.name]


def tally(counter: Counter[_K], key: _K, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]
