"""Volcano's overcommit plugin, which counts borrowers as used when it enqueues a job.

It lets a job in if its `minResources`, and those of every Inqueue job, fit in 1.2 times the
cluster less what is used. A running job counts too, for what it lacks of its own.
So an Inqueue job that fits nowhere must be made up for with other room.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

import attrs

from gpupoold.api.records import Resources
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.demand.reshape import anywhere, total_requests
from gpupoold.policy.indexes import tally
from gpupoold.policy.state.ledger import Ledger, Placement

_OVER = 5  # its default factor allows one fifth more than the cluster has


class Overcommit:
    def __init__(self) -> None:
        self.changes = 0
        self._inqueue: dict[str, Resources] = {}  # by the key of the job's demand
        self._total = Counter[str]()

    def put(self, key: str, inqueue: Resources) -> None:
        before = self._inqueue.pop(key, {})
        if inqueue:
            self._inqueue[key] = inqueue
        if inqueue != before:
            self.changes += 1
            for name in {*before, *inqueue}:
                tally(self._total, name, inqueue.get(name, 0) - before.get(name, 0))

    def to_enqueue(
        self, ledger: Ledger, demand: Demand, others: Iterable[tuple[Demand, Placement]]
    ) -> tuple[PodSet, ...]:
        """What must be free besides the demand's own pods and the room that others hold."""
        if not demand.min_resources:
            return ()
        lacking = Counter({r: n + self._total[r] for r, n in demand.min_resources.items()})
        lacking -= total_requests(demand.pod_sets)
        for other, placement in others if lacking else ():
            lacking -= self._made_up_for(other, placement)
        nodes = [info.node for info in ledger.nodes.values() if info.node] if lacking else []
        for name in lacking:
            lacking[name] -= sum(node.allocatable.get(name, 0) for node in nodes) // _OVER
        return anywhere(lacking)

    def _made_up_for(self, other: Demand, placement: Placement) -> Mapping[str, int]:
        """How much of the Inqueue minimums another demand's room stands for."""
        if other.key not in self._inqueue and not other.min_resources:
            return {}
        held = total_requests(each for pod_sets in placement.values() for each in pod_sets)
        if other.min_resources:
            return held - Counter(other.min_resources)
        return held & Counter(self._inqueue[other.key])


def variants(demand: Demand, besides: tuple[PodSet, ...]) -> list[Demand]:
    """What to search for, in turn."""
    if not (demand.preferred or besides):
        return [demand]
    choices = (*demand.preferred, demand.pod_sets)
    return [attrs.evolve(demand, pod_sets=each + besides, preferred=()) for each in choices]
