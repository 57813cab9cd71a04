"""The list of filters, and the questions that are answered by asking each of them."""

from collections import Counter

import attrs

from gpupoold.api.records import Borrower, Shape, Spread
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.fit.dynamic_resources import DynamicResources
from gpupoold.policy.fit.framework import UNLIMITED, CycleState, Gone
from gpupoold.policy.fit.inter_pod_affinity import InterPodAffinity, meets_own_affinity
from gpupoold.policy.fit.node_affinity import NodeAffinity
from gpupoold.policy.fit.node_ports import NodePorts
from gpupoold.policy.fit.node_resources_fit import NodeResourcesFit
from gpupoold.policy.fit.pod_topology_spread import Domains, PodTopologySpread
from gpupoold.policy.fit.taint_toleration import TaintToleration
from gpupoold.policy.fit.volume_binding import VolumeBinding
from gpupoold.policy.reasons import Cause
from gpupoold.policy.state.ledger import Ledger, Placement
from gpupoold.policy.state.node_info import NodeInfo

# The first rules out the most nodes. A wider exclusive domain must come before a narrower one.
FILTERS = (
    NodeResourcesFit,
    DynamicResources,
    NodeAffinity,
    TaintToleration,
    VolumeBinding,
    PodTopologySpread,
    InterPodAffinity,
    NodePorts,
)


class Fit:
    """Every filter at once, for one pod set."""

    def __init__(
        self, cycle: CycleState, pod_set: PodSet, placed: Placement, colocated: bool
    ) -> None:
        self.pod_set = pod_set
        applying = (each for each in FILTERS if each.applies(cycle, pod_set))
        self.filters = [each(cycle, pod_set, placed, colocated) for each in applying]
        self.devices = next((f for f in self.filters if isinstance(f, DynamicResources)), None)
        self._unresolvable: set[NodeInfo] = set()

    def count(self, info: NodeInfo, gone: Gone) -> int:
        if info in self._unresolvable:
            return 0
        count = UNLIMITED
        for each in self.filters:
            if not (count := min(count, each.count(info, gone))):
                if not each.resolvable:
                    self._unresolvable.add(info)
                return 0
        for each in self.filters:
            for borrower in each.blockers(each.cycle, info, self.pod_set):
                if all(borrower.name != other.name for other in gone):
                    return 0
        return count

    def exclusive_domain(self, info: NodeInfo) -> str | None:
        for each in self.filters:
            if domain := each.exclusive_domain(info):
                return domain
        return None

    def spread(self) -> list[Domains]:
        """The topology spread constraints that `count` leaves to the caller."""
        found = (each for each in self.filters if isinstance(each, PodTopologySpread))
        return [domains for each in found for domains in each.among_themselves()]

    def why(self, info: NodeInfo) -> Cause | None:
        gone = info.live.values()
        return next((each.why(info) for each in self.filters if not each.count(info, gone)), None)


def blockers(cycle: CycleState, info: NodeInfo, pod_set: PodSet) -> list[Borrower]:
    return [borrower for each in FILTERS for borrower in each.blockers(cycle, info, pod_set)]


def could_use(info: NodeInfo, shape: Shape, gone: Gone = ()) -> bool:
    """A quick test that leaves out the rules about other pods."""
    for each in FILTERS:  # noqa: SIM110 (a generator would double its time)
        if not each.quick_count(info, shape, gone):
            return False
    return True


def for_quick_test(shape: Shape) -> Shape:
    """Without what `could_use` does not read, so that more shapes are equal."""
    keys = tuple(Spread((), each.topology_key) for each in shape.spread)
    return attrs.evolve(shape, namespace="", labels={}, affinity=(), anti_affinity=(), spread=keys)


def depends_on_other_nodes(shape: Shape) -> bool:
    """Whether it can come to fit on a node, or cease to, with no change to that node."""
    late_binding = shape.volumes and shape.volumes.requests
    others = shape.affinity or shape.anti_affinity or shape.spread
    return bool(others or late_binding) or not all(each.is_template for each in shape.claims)


def still_fits(ledger: Ledger, demand: Demand, info: NodeInfo, *, quick: bool = False) -> bool:
    """Whether the room that is reserved for a demand on a node will be there for it.

    `quick` leaves out topology spread, which counts the pods of the whole cluster.
    """
    cycle = CycleState(ledger, demand)
    for pod_set in info.reservations[demand.key].pod_sets:
        fit = Fit(cycle, pod_set, {}, meets_own_affinity(cycle, pod_set.shape))
        filters = (f for f in fit.filters if not (quick and isinstance(f, PodTopologySpread)))
        if not all(each.still_fits(info) for each in filters) or blockers(cycle, info, pod_set):
            return False
    return True


def why_unschedulable(ledger: Ledger, demand: Demand) -> Counter[Cause]:
    """How many nodes each cause is the first to rule out, with every borrower gone.

    Of several pod sets, it counts for the one that the fewest nodes can take.
    """
    cycle, nodes = CycleState(ledger, demand), [n for n in ledger.nodes.values() if n.node]
    fits = (Fit(cycle, p, {}, meets_own_affinity(cycle, p.shape)) for p in demand.pod_sets)
    return max((Counter(filter(None, map(fit.why, nodes))) for fit in fits), key=Counter.total)
