"""The one rule for choosing borrowers to drain, for a tenant, a limit or another workload."""

from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import Protocol

from gpupoold.api.records import Borrower, Resources


def in_victim_order(oldest_first: Collection[Borrower]) -> list[Borrower]:
    # 1. those that the scheduler is about to delete anyway  2. the lowest QoS  3. the newest
    order = list(oldest_first)[::-1]  # which breaks ties within a second
    order.sort(key=attrgetter("created"), reverse=True)  # three plain sorts beat one by tuples
    order.sort(key=attrgetter("priority"))
    order.sort(key=attrgetter("preempted"), reverse=True)
    return order


class Need(Protocol):
    """Something that draining borrowers can satisfy."""

    def is_met(self) -> bool: ...

    def take(self, borrower: Borrower) -> None:
        """Counts the borrower as gone."""

    def reprieve(self, borrower: Borrower) -> bool:
        """Puts a borrower back if the need is met without it, and says whether it did."""


def select_victims(need: Need, order: Iterable[Borrower]) -> list[Borrower]:
    """Takes borrowers until the need is met, then spares each that it can, the last taken first.

    If all of them are not enough, all are returned and the need stays unmet.
    """
    taken = []
    for borrower in order:
        if need.is_met():
            break
        need.take(borrower)
        taken.append(borrower)
    if not need.is_met():
        return taken[::-1]
    return [borrower for borrower in reversed(taken) if not need.reprieve(borrower)]


class Shortage:
    """The need for an amount of each of some resources."""

    def __init__(self, missing: Resources) -> None:
        self._missing = dict(missing)

    def is_met(self) -> bool:
        return max(self._missing.values(), default=0) <= 0

    def take(self, borrower: Borrower) -> None:
        for name in self._missing:
            self._missing[name] -= borrower.shape.requests.get(name, 0)

    def reprieve(self, borrower: Borrower) -> bool:
        held = borrower.shape.requests
        for name, amount in self._missing.items():
            if amount + held.get(name, 0) > 0:
                return False
        for name in self._missing:
            self._missing[name] += held.get(name, 0)
        return True
