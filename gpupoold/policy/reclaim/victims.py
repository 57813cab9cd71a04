"""The one rule for choosing borrowers to drain, for a tenant, a limit or another workload."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import Protocol

from gpupoold.api.records import Borrower, Resources, gpus_of


def in_victim_order(
    oldest_first: Collection[Borrower], for_batch: Collection[str] = ()
) -> list[Borrower]:
    # 1. those that the scheduler is about to delete anyway  2. those that run only for batch work
    # 3. the lowest QoS  4. the newest
    order = list(oldest_first)[::-1]  # which breaks ties within a second
    order.sort(key=attrgetter("created"), reverse=True)  # three plain sorts beat one by tuples
    order.sort(key=attrgetter("priority"))
    if for_batch:
        order.sort(key=lambda each: each.name not in for_batch)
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
    """The need for an amount of each of some resources, or of a `Share`'s amounts."""

    def __init__(self, missing: Resources, sharing: Mapping[str, int] = {}) -> None:
        """`sharing` has how many borrowers must leave each shared card to free it, by claim."""
        self._missing = dict(missing)
        self._sharing = sharing
        self._taken: dict[str, int] = {}  # likewise

    def is_met(self) -> bool:
        return max(self._missing.values(), default=0) <= 0

    def take(self, borrower: Borrower) -> None:
        self._count(borrower, 1)
        held = self._freed_by(borrower)
        for name in self._missing:
            self._missing[name] -= held.get(name, 0)

    def reprieve(self, borrower: Borrower) -> bool:
        held = self._freed_by(borrower)
        for name, amount in self._missing.items():
            if amount + held.get(name, 0) > 0:
                return False
        for name in self._missing:
            self._missing[name] += held.get(name, 0)
        self._count(borrower, -1)
        return True

    def _count(self, borrower: Borrower, change: int) -> None:
        if borrower.share:
            self._taken[borrower.claim] = self._taken.get(borrower.claim, 0) + change

    def _freed_by(self, taken: Borrower) -> Resources:
        if not taken.share:
            return taken.shape.requests
        is_last = self._taken[taken.claim] >= self._sharing.get(taken.claim, 1)
        return {**taken.shape.requests, **taken.share.amounts, taken.resource: taken.gpus * is_last}


def beyond(most: int, resource: str, order: Collection[Borrower]) -> list[Borrower]:
    """Those that must leave for the others to hold at most so many GPUs."""
    sharing = Counter(each.claim for each in order if each.share)
    return select_victims(Shortage({resource: gpus_of(order) - most}, sharing), order)
