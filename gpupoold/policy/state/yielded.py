"""The cooldown of CPU, memory and all else but GPUs, where tenants have needed it from borrowers.

Any GPU that a tenant leaves cools. That would not do for CPU, which pods leave all the time. So
it cools only if its tenant would not have fitted beside the borrowers that had made way.
"""

from collections.abc import Sequence

import attrs

from gpupoold.api.records import Borrower, Resources, Tenant
from gpupoold.policy.state.node_info import NodeInfo, add

_MOST_COOLING = 64  # amounts on one node, of which the oldest are dropped


@attrs.define
class _Room:
    borrowers: list[Borrower] = attrs.Factory(list)  # that made way, and have no successor here
    tenants: set[str] = attrs.Factory(set)  # the UIDs of those that are in their room
    vacated: list[tuple[float, dict[str, int]]] = attrs.Factory(list)  # newest first

    def take(self, amounts: Resources) -> None:
        for name, amount in amounts.items():
            for _, vacated in self.vacated:
                if taken := min(amount, vacated.get(name, 0)):
                    vacated[name] -= taken
                    amount -= taken

    def vacate(self, amounts: Resources, now: float) -> None:
        held = {name for each in self.borrowers for name in _beside_gpus(each)}
        self.vacated.insert(0, (now, {name: amounts[name] for name in held & amounts.keys()}))
        self.vacated = [each for each in self.vacated if any(each[1].values())][:_MOST_COOLING]


class Yielded:
    def __init__(self) -> None:
        self._rooms: dict[str, _Room] = {}  # by node

    def cooling(self, node: str) -> Sequence[tuple[float, Resources]]:
        """When tenants have left what. How long that cools is up to the pool."""
        return self._rooms[node].vacated if node in self._rooms else ()

    def borrower_left(self, info: NodeInfo, borrower: Borrower) -> None:
        room = self._rooms.setdefault(info.name, _Room())
        room.borrowers.append(borrower)
        # These did not wait to be bound.
        early = (each for each in info.tenants.values() if each.growing or each.unadmitted)
        room.tenants.update(each.uid for each in early)

    def borrower_came(self, node: str) -> None:
        if room := self._rooms.get(node):
            del room.borrowers[0]
            if not room.borrowers:
                self.forget(node)

    def tenant_changed(
        self, info: NodeInfo, old: Tenant | None, new: Tenant | None, now: float
    ) -> None:
        """`info` shows the change already. None stands for a pod that is not on the node."""
        if not (room := self._rooms.get(info.name)):
            return
        change = dict(new.shape.requests) if new else {}
        add(change, old.shape.requests if old else {}, -1)
        if old and old.uid in room.tenants:
            room.vacate({name: -n for name, n in change.items() if n < 0}, now)
            if not new:
                room.tenants.remove(old.uid)
        more = {name: n for name, n in change.items() if n > 0}
        if new and more and not more.keys().isdisjoint(_lacking(info, room.borrowers)):
            room.tenants.add(new.uid)
            room.take(more)

    def asked_for(self, info: NodeInfo, requests: Resources, now: float) -> None:
        """A tenant has given up the room that was kept for it."""
        room = self._rooms.get(info.name)
        if room and not requests.keys().isdisjoint(_lacking(info, room.borrowers, requests)):
            room.take(requests)
            room.vacate(requests, now)

    def forget(self, node: str) -> None:
        self._rooms.pop(node, None)


def _beside_gpus(borrower: Borrower) -> set[str]:
    return borrower.shape.requests.keys() - {borrower.resource}


def _lacking(info: NodeInfo, gone: list[Borrower], *asked: Resources) -> set[str]:
    """What the node would lack, if those borrowers were back whose GPUs are still idle."""
    spare = dict(info.node.allocatable) if info.node else {}
    for held in (info.tenancy, *asked):
        add(spare, held, -1)
    claims = set[str]()

    def requests(borrower: Borrower) -> Resources:
        shared = {borrower.resource: 0} if borrower.claim in claims else {}
        return {**borrower.shape.requests, **shared}

    def put_back(borrower: Borrower) -> None:
        add(spare, requests(borrower), -1)
        claims.add(borrower.claim)

    for borrower in info.live.values():
        put_back(borrower)
    add(spare, {name: info.tenants_hold(name) for name in info.devices.lendable}, -1)
    wanted = set[str]()
    for borrower in reversed(gone):
        if spare.get(borrower.resource, 0) >= requests(borrower).get(borrower.resource, 0):
            put_back(borrower)
            wanted |= _beside_gpus(borrower)
    return {name for name in wanted if spare[name] < 0}
