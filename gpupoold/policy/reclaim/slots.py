"""Counts the places for one kind of member while borrowers are taken away and put back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpupoold.api.records import Borrower
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.fit.filters import Fit, Nodes, spare_for
from gpupoold.policy.state.ledger import NodeInfo

Gone = Mapping[str, Sequence[Borrower]]  # by node

_CHOICE = 32  # free nodes, beyond those that are needed, among which the tightest fit is sought


def scarcest(members: PodSet) -> tuple[bool, int, str]:
    """The request that most nodes will fail: a device if it asks for one, else its largest."""
    requests = members.shape.requests.items()
    return max(("/" in name, amount, name) for name, amount in requests)


def roomy(nodes: Nodes, members: PodSet) -> Nodes:
    """The nodes that may take a member with no drain. This visits them all, so it does little."""
    _, amount, resource = scarcest(members)
    if members.shares_cards:
        return {n: b for n, b in nodes.items() if spare_for(b, members).get(resource, 0) >= amount}
    return {name: info for name, info in nodes.items() if info.spare.get(resource, 0) >= amount}


class Slots:
    def __init__(self, fit: Fit, nodes: Nodes, free: Nodes, gone: Gone) -> None:
        self.gone = {name: list(borrowers) for name, borrowers in gone.items()}
        self._fit = fit
        self._wanted = fit.members.count
        self._nodes = nodes
        self._slots: dict[str, int] = {}
        self._cells = Counter[str]()  # nodes with a slot, in each cell that takes one pod
        self._total = 0
        _, self._amount, self._resource = scarcest(fit.members)
        choices = 0
        for info in (*(nodes[name] for name in gone if name in nodes), *free.values()):
            self._recount(info)
            choices += self._total >= self._wanted
            if choices > _CHOICE:
                break

    def make_room(self, order: Iterable[Borrower]) -> list[Borrower] | None:
        """Returns the borrowers that it had to take, or None if all of them are not enough."""
        earlier = {each.name for borrowers in self.gone.values() for each in borrowers}
        taken: list[Borrower] = []
        scarce: dict[str, int] = {}  # a bound on each node's slots that is cheap to keep up
        for borrower in order:
            if self._total >= self._wanted:
                break
            if borrower.name in earlier:
                continue
            name = borrower.node
            if name not in scarce:
                scarce[name] = self._scarce(self._nodes[name])
            taken.append(borrower)
            self.gone.setdefault(name, []).append(borrower)
            scarce[name] += borrower.shape.requests.get(self._resource, 0)
            if scarce[name] // self._amount > self._slots.get(name, 0):
                self._recount(self._nodes[name])
        if self._total < self._wanted:
            return None
        needed = [each for each in reversed(taken) if self._is_needed(each, scarce)]
        names = earlier | {each.name for each in needed}
        self.gone = {
            node: kept
            for node, borrowers in self.gone.items()
            if (kept := [each for each in borrowers if each.name in names])
        }
        return needed

    def assign(self) -> dict[str, int]:
        """Room that is free now first, and the tightest fit."""

        def order(info: NodeInfo) -> tuple[bool, int]:
            return bool(info.draining), info.spare[self._resource]

        counts: dict[str, int] = {}
        cells: set[str] = set()
        left = self._wanted
        for info in sorted((self._nodes[n] for n, s in self._slots.items() if s), key=order):
            cell = self._fit.cell(info)
            if not left:
                break
            if cell not in cells:
                counts[info.name] = 1 if cell else min(left, self._slots[info.name])
                left -= counts[info.name]
                cells.update(filter(None, [cell]))
        return counts

    def _scarce(self, info: NodeInfo) -> int:
        freed = (
            each.shape.requests.get(self._resource, 0) for each in self.gone.get(info.name, ())
        )
        return spare_for(info, self._fit.members).get(self._resource, 0) + sum(freed)

    def _is_needed(self, borrower: Borrower, scarce: dict[str, int]) -> bool:
        """Puts it back, unless the members would then no longer fit."""
        name = borrower.node
        if not (slots := self._slots.get(name)):
            return False  # nothing goes there
        info, gone = self._nodes[name], self.gone[name]
        less = scarce[name] - borrower.shape.requests.get(self._resource, 0)
        lost = slots - less // self._amount  # at least
        if self._total - lost < self._wanted and not self._fit.cell(info):
            return True
        self.gone[name] = [each for each in gone if each is not borrower]
        self._recount(info)
        if self._total >= self._wanted:
            scarce[name] = less
            return False
        self.gone[name] = gone
        self._recount(info)
        return True

    def _recount(self, info: NodeInfo) -> None:
        before = self._slots.get(info.name, 0)
        after = self._slots[info.name] = self._fit.slots(info, self.gone.get(info.name, ()))
        if after == before:
            return
        if cell := self._fit.cell(info):
            self._total -= self._cells[cell] > 0
            self._cells[cell] += bool(after) - bool(before)
            self._total += self._cells[cell] > 0
        else:
            self._total += after - before
