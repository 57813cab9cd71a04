"""Indexes of the borrowers that are not draining, so that a plan need not visit them all."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter

import attrs

from gpupoold.api.records import Borrower
from gpupoold.policy.indexes import tally

# Replicas that were started from the same specs agree in these. A rule that reads no other field
# need look at only one of them.
_FROM_SPECS = attrgetter(
    "pool", "pool_uid", "revision", "priority", "grace", "asked_grace", "closes_at"
)

_ByName = dict[str, Borrower]  # oldest first


@attrs.define
class WorkloadReplicas:
    all: _ByName = attrs.Factory(dict)
    unsettled: _ByName = attrs.Factory(dict)  # not seen, not bound or not ready
    alike: dict[Hashable, _ByName] = attrs.Factory(dict)  # by the fields that specs decide
    nodes: Counter[str] = attrs.Factory(Counter)
    gpus: float = 0  # of a shared card, its fraction

    def kinds(self) -> Iterator[tuple[Borrower, int]]:
        """One of each set that is alike, and how many it stands for."""
        return ((next(iter(each.values())), len(each)) for each in self.alike.values())


_NONE = WorkloadReplicas()


class ReplicaIndex:
    def __init__(self) -> None:
        self.by_workload: dict[str, WorkloadReplicas] = {}
        self.unsettled: _ByName = {}
        self.sharing: _ByName = {}  # those on shared cards
        self.serving = Counter[str]()  # by pool, the GPUs of the ready ones that share no card

    def of(self, workload: str) -> WorkloadReplicas:
        return self.by_workload.get(workload, _NONE)

    def kinds(self) -> Iterator[tuple[Borrower, int]]:
        return (kind for each in self.by_workload.values() for kind in each.kinds())

    def where(self, holds: Callable[[Borrower], bool]) -> Iterator[Borrower]:
        """`holds` may read only the workload, and the fields that specs decide."""
        for replicas in self.by_workload.values():
            for alike in replicas.alike.values():
                if holds(next(iter(alike.values()))):
                    yield from alike.values()

    def changed(self, old: Borrower | None, new: Borrower | None) -> None:
        # The new one is entered first, so that it keeps the old one's place in each order.
        places = self._places(new) if new else []
        if new:
            self._count(new, 1)
            for place in places:
                place[new.name] = new
        if old:
            self._count(old, -1)
            for place in self._places(old):
                if not any(place is each for each in places):
                    del place[old.name]
            replicas = self.by_workload[old.workload]
            if not replicas.alike[key := _FROM_SPECS(old)]:
                del replicas.alike[key]
            if not replicas.all:
                del self.by_workload[old.workload]

    def _places(self, borrower: Borrower) -> list[_ByName]:
        if not (replicas := self.by_workload.get(borrower.workload)):
            replicas = self.by_workload[borrower.workload] = WorkloadReplicas()
        places = [replicas.all, replicas.alike.setdefault(_FROM_SPECS(borrower), {})]
        if not (borrower.uid and borrower.bound and borrower.ready):
            places += replicas.unsettled, self.unsettled
        if borrower.share:
            places.append(self.sharing)
        return places

    def _count(self, borrower: Borrower, sign: int) -> None:
        replicas = self.by_workload[borrower.workload]
        replicas.gpus += sign * borrower.fraction
        tally(replicas.nodes, borrower.node, sign)
        if borrower.ready and not borrower.share:
            tally(self.serving, borrower.pool, sign * borrower.gpus)
