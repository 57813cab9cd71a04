"""Counts how many pods of a pod set fit on some nodes, as borrowers are taken and spared."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpupoold.api.records import Borrower
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.fit.dynamic_resources import DynamicResources
from gpupoold.policy.fit.filters import Fit
from gpupoold.policy.fit.framework import Nodes
from gpupoold.policy.fit.node_resources_fit import spare_for
from gpupoold.policy.reclaim.skew import Skew, spread_out
from gpupoold.policy.reclaim.victims import select_victims
from gpupoold.policy.state.node_info import NodeInfo

GoneByNode = Mapping[str, Sequence[Borrower]]

_CHOICE = 32  # free nodes, beyond those that are needed, among which the tightest fit is sought


def scarcest(pod_set: PodSet) -> tuple[bool, int, str]:
    """The request that most nodes will fail: a device if it asks for one, else its largest."""
    return max(("/" in name, amount, name) for name, amount in pod_set.shape.requests.items())


def free_nodes(nodes: Nodes, pod_set: PodSet) -> Nodes:
    """The nodes that may take a pod with no drain. This visits them all, so it does little."""
    _, amount, resource = scarcest(pod_set)
    if pod_set.shape.claims:
        nodes = DynamicResources.with_room(nodes, pod_set.shape)
    if pod_set.shares_cards or pod_set.preempts:
        return {n: i for n, i in nodes.items() if spare_for(i, pod_set).get(resource, 0) >= amount}
    return {name: info for name, info in nodes.items() if info.spare.get(resource, 0) >= amount}


class Slots:
    """A `Need` that is met once every pod of the set fits."""

    def __init__(self, fit: Fit, nodes: Nodes, free: Nodes, gone: GoneByNode) -> None:
        self.gone = {name: list(borrowers) for name, borrowers in gone.items()}
        self._fit = fit
        self._nodes = nodes
        self._missing = fit.pod_set.count
        self._slots: dict[str, int] = {}
        self._domains = Counter[str]()  # nodes with a slot, in each exclusive domain
        self._skews = [Skew(each) for each in fit.spread()]
        _, self._amount, self._resource = scarcest(fit.pod_set)
        # A node's room in the scarcest resource bounds its slots, which saves most recounts.
        self._room: dict[str, int] = {}
        self._lacking: dict[str, int] = {}  # likewise, the devices that its first pod lacks
        choices = 0
        for info in (*(nodes[name] for name in gone if name in nodes), *free.values()):
            self._recount(info)
            choices += self.is_met()
            if choices > _CHOICE:
                break

    def make_room(self, order: Iterable[Borrower]) -> list[Borrower] | None:
        """Returns the borrowers that it had to take, or None if all of them are not enough."""
        earlier = [each for borrowers in self.gone.values() for each in borrowers]
        if names := {each.name for each in earlier}:
            order = (each for each in order if each.name not in names)
        victims = select_victims(self, order)
        if not self.is_met():
            return None
        names.update(each.name for each in victims)
        nodes = {each.node for each in earlier + victims}
        self.gone = {
            node: [each for each in borrowers if each.name in names]
            for node, borrowers in self.gone.items()
            if node in nodes
        }
        return victims

    def is_met(self) -> bool:
        if self._missing > 0:
            return False
        return not self._skews or all(s.capacity() >= self._fit.pod_set.count for s in self._skews)

    def take(self, borrower: Borrower) -> None:
        node, resource = borrower.node, self._resource
        if (room := self._room.get(node)) is None:
            room = spare_for(self._nodes[node], self._fit.pod_set).get(resource, 0)
            for each in self.gone.setdefault(node, []):
                room += each.shape.requests.get(resource, 0)
            if devices := self._fit.devices:
                self._lacking[node] = devices.lacking(self._nodes[node], self.gone[node])
        self.gone[node].append(borrower)
        room = self._room[node] = room + borrower.shape.requests.get(resource, 0)
        if self._lacking:
            self._lacking[node] -= borrower.gpus
            if self._lacking[node] > 0:
                return
        if room // self._amount > self._slots.get(node, 0):
            self._recount(self._nodes[node])

    def reprieve(self, borrower: Borrower) -> bool:
        if not (slots := self._slots.get(node := borrower.node)):
            return True  # no pod goes there
        info, gone = self._nodes[node], self.gone[node]
        room = self._room[node] - borrower.shape.requests.get(self._resource, 0)
        lost = slots - room // self._amount  # at least
        if self._missing + lost > 0 and not self._fit.exclusive_domain(info):
            return False
        self.gone[node] = [each for each in gone if each is not borrower]
        self._recount(info)
        if self.is_met():
            self._room[node] = room
            return True
        self.gone[node] = gone
        self._set(info, slots)
        return False

    def assign(self) -> dict[str, int]:
        """How many pods go on each node: room that is free now first, then the tightest fit."""
        usable: dict[NodeInfo, int] = {}
        used: set[str | None] = set()
        nodes = (self._nodes[name] for name, slots in self._slots.items() if slots)
        for info in sorted(nodes, key=lambda n: (bool(n.draining), n.spare.get(self._resource, 0))):
            if not (domain := self._fit.exclusive_domain(info)) or domain not in used:
                usable[info] = 1 if domain else self._slots[info.name]
                used.add(domain)
        counts = spread_out(self._fit.pod_set.count, usable, self._skews)
        return {info.name: count for info, count in counts.items()}

    def _recount(self, info: NodeInfo) -> None:
        self._set(info, self._fit.count(info, self.gone.get(info.name, ())))

    def _set(self, info: NodeInfo, slots: int) -> None:
        before, self._slots[info.name] = self._slots.get(info.name, 0), slots
        if (more := slots - before) and (domain := self._fit.exclusive_domain(info)):
            had_one = self._domains[domain] > 0
            self._domains[domain] += bool(slots) - bool(before)
            more = (self._domains[domain] > 0) - had_one
        self._missing -= more
        for skew in self._skews:
            skew.add_slots(info, more)
