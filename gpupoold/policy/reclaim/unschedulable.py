"""Tenants that would not fit with every borrower gone, and when that may have changed.

A busy cluster has thousands of them and a search visits every node. So equal demands share one
verdict, which stands until a node passes a quick test for one of their members.
"""

import math
from collections.abc import Iterator

import attrs

from gpupoold.api.records import Shape
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.state.ledger import NodeInfo

_PAUSE = 0.5  # after a search that the quick test asked for in vain, as it often does for a gang
_AFFINITY_POLL = 2.0  # pods elsewhere in a domain decide these, so no one node's change tells


@attrs.define(eq=False)
class _Verdict:
    probes: set[Shape]  # its members, less all that the quick test does not read
    polled: bool
    demands: dict[str, Demand] = attrs.Factory(dict)
    doubts: set[NodeInfo] = attrs.Factory(set)  # nodes that have since passed the quick test
    earliest: float = -math.inf  # for the next search


class Unschedulable:
    def __init__(self) -> None:
        self._verdicts: dict[tuple[PodSet, ...], _Verdict] = {}
        self._probes: dict[Shape, set[_Verdict]] = {}
        self._doubted: set[_Verdict] = set()
        self._deadlines = Deadlines[_Verdict]()

    @property
    def wake(self) -> float:
        return self._deadlines.next

    def stands(self, demand: Demand) -> bool:
        """Whether a search is sure to find nothing."""
        if not (verdict := self._verdicts.get(demand.pod_sets)) or verdict.polled:
            return False
        if not any(_passes(info, probe) for info in verdict.doubts for probe in verdict.probes):
            verdict.doubts.clear()  # another tenant has had that room
        return not verdict.doubts

    def add(self, demand: Demand, now: float) -> None:
        if not (verdict := self._verdicts.get(demand.pod_sets)):
            shapes = [members.shape for members in demand.pod_sets]
            polled = any(shape.affinity or shape.anti_affinity for shape in shapes)
            verdict = self._verdicts[demand.pod_sets] = _Verdict(set(map(_probe, shapes)), polled)
            for probe in verdict.probes:
                self._probes.setdefault(probe, set()).add(verdict)
        verdict.demands[demand.key] = demand
        if verdict.doubts:
            verdict.earliest = now + _PAUSE
        verdict.doubts.clear()
        self._doubted.discard(verdict)
        if verdict.polled:
            self._deadlines.set(verdict, now + _AFFINITY_POLL)

    def discard(self, demand: Demand) -> None:
        verdict = self._verdicts.get(demand.pod_sets) if self._verdicts else None
        if not verdict or not verdict.demands.pop(demand.key, None):
            return
        if verdict.demands:
            if verdict.doubts or verdict.polled:  # the next of its kind has its turn
                self._deadlines.set(verdict, verdict.earliest)
            return
        del self._verdicts[demand.pod_sets]
        self._doubted.discard(verdict)
        for probe in verdict.probes:
            self._probes[probe].remove(verdict)
            if not self._probes[probe]:
                del self._probes[probe]

    def reconsider(self, info: NodeInfo) -> None:
        for probe, verdicts in self._probes.items():
            if _passes(info, probe):
                self._doubted |= verdicts
                for verdict in verdicts:
                    verdict.doubts.add(info)
                    self._deadlines.set(verdict, verdict.earliest)

    def due(self, now: float) -> Iterator[str]:
        """The key of one demand of each kind that is in doubt."""
        for verdict in self._deadlines.due(now):
            if verdict.demands:
                yield max(verdict.demands.values(), key=lambda demand: demand.priority).key

    def doubted(self) -> set[NodeInfo]:
        return {info for verdict in self._doubted for info in verdict.doubts}


def _probe(shape: Shape) -> Shape:
    return attrs.evolve(shape, namespace="", labels={}, affinity=(), anti_affinity=())


def _passes(info: NodeInfo, probe: Shape) -> bool:
    return could_use(info, probe, info.live.values())
