"""All that is on one node, and the sums of it."""

from collections.abc import Iterable, Mapping

import attrs

from gpupoold.api.names import is_device_resource
from gpupoold.api.records import (
    RESIZABLE,
    Borrower,
    Node,
    Resources,
    Shape,
    Tenant,
    gpus_of,
)
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.devices.catalog import Catalog
from gpupoold.policy.devices.claims import Claims
from gpupoold.policy.devices.holdings import Holdings
from gpupoold.policy.devices.needs import NOTHING, Needs, kept_for
from gpupoold.policy.devices.node import Lendable, NodeDevices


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
    extended: Mapping[str, str] = attrs.Factory(dict)  # the class behind each such resource here
    _claims: Claims = attrs.Factory(lambda: Claims(Catalog()))  # the ledger gives it its own
    _holdings: Holdings | None = None

    @property
    def devices(self) -> NodeDevices:
        return self._claims.catalog.on(self.name)

    @property
    def holdings(self) -> Holdings:
        if not self._holdings:
            borrowers = self.stuck | self.draining | self.live
            self._holdings = Holdings(self._claims.catalog, self.name, borrowers, self.draining)
        return self._holdings

    def changed(self) -> None:
        self._holdings = None

    def needs(self, shape: Shape) -> Needs:
        """Which of its devices such a pod must have."""
        asked = shape.requests
        implied = tuple((cls, asked[name]) for name, cls in self.extended.items() if name in asked)
        if not (shape.claims or implied):
            return NOTHING
        return self._claims.of(shape.claims, implied).on(self.name, self.devices)

    def tenants_hold(self, resource: str) -> int:
        """Of a class's devices, also those that their partitions keep from being allocated."""
        if not (lendable := self.devices.lendable.get(resource)):
            return self.tenancy.get(resource, 0)
        left = self.devices.first_fit(lendable.devices, self.holdings.of_tenants)
        return max(0, lendable.most - left.bit_count())

    def left_behind(self, resource: str) -> int:
        """The devices of borrowers that have gone, whose claims are still allocated."""
        lendable = self.devices.lendable.get(resource)
        return (lendable.devices & self.holdings.left_behind).bit_count() if lendable else 0

    def sharing(self, claim: str) -> int:
        """The borrowers on that claim's card that are not draining."""
        return sum(each.claim == claim for each in self.live.values())

    def devices_kept(self, pod_sets: Iterable[PodSet], lendable: Lendable) -> int:
        return kept_for(self.asked_by(pod_sets), lendable, self.devices)

    def asked_by(self, pod_sets: Iterable[PodSet]) -> list[tuple[Needs, int]]:
        return [(self.needs(each.shape), each.count) for each in pod_sets]

    def is_overcommitted(self, resource: str) -> bool:
        """Whether it would lack some of it, even once everything on its way out has gone."""
        if resource not in self.devices.lendable:
            return self.spare.get(resource, 0) < 0
        return self.unreserved(resource) + self.being_drained(resource) < 0

    def being_drained(self, resource: str) -> int:
        if self.draining and is_device_resource(resource):  # a card is released by its last pod
            staying = {each.claim for each in (*self.live.values(), *self.stuck.values())}
            leaving = (each for each in self.draining.values() if each.claim not in staying)
            return gpus_of(each for each in leaving if each.resource == resource)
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
        if lendable := self.devices.lendable.get(resource):
            return self._unreserved_devices(resource, lendable)
        room = self.spare.get(resource, 0) - self.releasing(resource)
        for reservation in self.reservations.values():
            if not reservation.hard:  # a hard one is already out of what is spare
                for pods in reservation.pod_sets:
                    room -= pods.shape.requests.get(resource, 0) * pods.count
        return room

    def _unreserved_devices(self, resource: str, lendable: Lendable) -> int:
        devices = self.devices
        borrowers = *self.live.values(), *self.draining.values(), *self.stuck.values()
        room = lendable.most - self.tenants_hold(resource) - self.left_behind(resource)
        room -= gpus_of(each for each in borrowers if each.resource == resource)
        # The borrowers of another class may have some too.
        free = devices.first_fit(lendable.devices, devices.all & ~self.holdings.free)
        reserved = (pods for each in self.reservations.values() for pods in each.pod_sets)
        return min(room, free.bit_count()) - self.devices_kept(reserved, lendable)
