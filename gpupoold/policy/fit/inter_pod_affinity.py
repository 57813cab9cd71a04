"""Required pod affinity and anti-affinity must hold, both the pods' own and other tenants'."""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain

from gpupoold.api.names import HOSTNAME
from gpupoold.api.records import PodTerm, Shape
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.fit.framework import UNLIMITED, CycleState, Filter, Gone, label
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.node_info import NodeInfo


class InterPodAffinity(Filter):
    @staticmethod
    def applies(cycle: CycleState, pod_set: PodSet) -> bool:
        theirs = any(each.shape.anti_affinity for each in cycle.demand.pod_sets)
        others = cycle.ledger.anti_affinity or cycle.ledger.reserved_apart
        return theirs or bool(pod_set.shape.affinity or others)

    def count(self, info: NodeInfo, gone: Gone) -> int:
        return 0 if self._broken_rule(info) else UNLIMITED

    def why(self, info: NodeInfo) -> Cause:
        return Why.POD_AFFINITY(self._broken_rule(info))

    @staticmethod
    def blockers(cycle: CycleState, info: NodeInfo, pod_set: PodSet) -> Gone:
        if not (terms := pod_set.shape.anti_affinity):
            return ()
        here = [term for term in terms if label(info, term.topology_key) is not None]
        return [b for b in info.live.values() if any(cycle.picks(term, b.shape) for term in here)]

    def exclusive_domain(self, info: NodeInfo) -> str | None:
        for key in self._exclusive_keys:
            if (value := label(info, key)) is not None:
                return f"{key}={value}"
        return None

    def _broken_rule(self, info: NodeInfo) -> str:
        shape = self.pod_set.shape
        for key, values in self._closed_domains:
            if label(info, key) in values:
                return "another pod's anti-affinity"
        for term in shape.anti_affinity:
            if self._finds_pod(term, info):
                return "its pod anti-affinity"
        for term in shape.affinity:
            if label(info, term.topology_key) is None or not (
                self.colocated or has_match(self.cycle, shape, info, term.topology_key)
            ):
                return "its pod affinity"
        return ""

    def _finds_pod(self, term: PodTerm, info: NodeInfo) -> bool:
        """Whether the term picks a pod in the node's domain, other than the node's borrowers."""

        def nodes_with_borrowers() -> set[str | None]:
            nodes = self.cycle.domain(info, term.topology_key).values()
            if any(
                self.cycle.picks(term, pod) for each in nodes for pod in self.cycle.tenants(each)
            ):
                return {None}  # a tenant is in the way, whichever node is asked about
            return {
                n.name
                for n in nodes
                if any(self.cycle.picks(term, b.shape) for b in n.live.values())
            }

        if (value := label(info, term.topology_key)) is None:
            return False
        return not self.cycle.cached((term, value), nodes_with_borrowers) <= {info.name}

    @cached_property
    def _exclusive_keys(self) -> list[str]:
        """The topology keys by which the pods keep apart from one another, the widest first."""
        shape = self.pod_set.shape
        keys = {term.topology_key for term in shape.anti_affinity if self.cycle.picks(term, shape)}
        wide = sorted(keys - {HOSTNAME}, key=lambda key: (len(self.cycle.domains(key)), key))
        return wide + [HOSTNAME] * (HOSTNAME in keys)

    @cached_property
    def _closed_domains(self) -> list[tuple[str, set[str]]]:
        """The values of each label that other tenants, or the demand's other pod sets, close."""
        shape, ledger = self.pod_set.shape, self.cycle.ledger
        reserved = (
            (term, [node])
            for key, placement in ledger.reserved_apart.items()
            if key != self.cycle.demand.key
            for node, pod_sets in placement.items()
            for other in pod_sets
            for term in other.shape.anti_affinity
        )
        tenants = chain(ledger.anti_affinity.items(), reserved)
        by_tenants = ((term, nodes) for term, nodes in tenants if self.cycle.picks(term, shape))
        by_placed = (
            (term, [node])
            for node, pod_sets in self.placed.items()
            for other in pod_sets
            for one, pod in ((other.shape, shape), (shape, other.shape))
            for term in one.anti_affinity
            if self.cycle.picks(term, pod)
        )
        return self.cycle.cached(shape, lambda: self._values(by_tenants)) + self._values(by_placed)

    def _values(self, terms: Iterable[tuple[PodTerm, Iterable[str]]]) -> list[tuple[str, set[str]]]:
        found: dict[str, set[str]] = {}
        for term, nodes in terms:
            values = (label(self.cycle.ledger.nodes[name], term.topology_key) for name in nodes)
            found.setdefault(term.topology_key, set()).update(v for v in values if v is not None)
        return list(found.items())


def attracts(cycle: CycleState, pod: Shape, seeker: Shape) -> bool:
    """To kube-scheduler a pod counts for an affinity only if it meets every term of it."""
    return all(cycle.picks(term, pod) for term in seeker.affinity)


def has_match(cycle: CycleState, shape: Shape, info: NodeInfo | None = None, key: str = "") -> bool:
    """Whether a tenant meets the pod's affinity in the node's domain, or without one anywhere."""

    def look() -> bool:
        nodes = (cycle.domain(info, key) if info else cycle.ledger.nodes).values()
        # Replicas share one shape, which makes a look at the whole cluster affordable.
        pods = {
            id(t.shape): t.shape for n in nodes for t in n.tenants.values() if not t.terminating
        }
        return any(attracts(cycle, pod, shape) for pod in pods.values())

    return cycle.cached((shape, key, info and label(info, key)), look)


def meets_own_affinity(cycle: CycleState, shape: Shape) -> bool:
    """Whether the demand's own pods meet the affinity. A lone pod does if no tenant matches."""
    pod_sets = cycle.demand.pod_sets
    return (
        bool(shape.affinity)
        and any(attracts(cycle, each.shape, shape) for each in pod_sets)
        and (cycle.demand.pods > 1 or not has_match(cycle, shape))
    )
