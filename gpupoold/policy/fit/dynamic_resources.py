"""The node must have devices for the pods' ResourceClaims."""

from collections.abc import Iterable
from functools import cached_property

from gpupoold.api.records import Shape
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.devices.allocator import Allocator
from gpupoold.policy.devices.needs import NOTHING, Needs, claims_of
from gpupoold.policy.fit.framework import UNLIMITED, CycleState, Filter, Gone, Nodes
from gpupoold.policy.fit.node_resources_fit import NodeResourcesFit
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.node_info import NodeInfo

_TOO_HARD = "there are too many ways to allocate it"


class DynamicResources(Filter):
    resolvable = True

    @staticmethod
    def applies(cycle: CycleState, pod_set: PodSet) -> bool:
        return cycle.ledger.asks_for_devices(pod_set.shape)

    @staticmethod
    def quick_count(info: NodeInfo, shape: Shape, gone: Gone) -> int:
        if not (shape.claims or info.extended) or not (needs := info.needs(shape)).least:
            return UNLIMITED
        available = info.holdings.without(gone)
        if needs.doubt and available != info.holdings.without(info.live.values()):
            return 0
        return (needs.among & available).bit_count() // needs.least

    @staticmethod
    def with_room(nodes: Nodes, shape: Shape) -> Nodes:
        """Those that may have the devices with no drain. It visits them all, so it does little."""
        is_named = not all(each.is_template for each in shape.claims)  # and may be allocated
        is_full: dict[object, bool] = {}  # by layout, if none is available

        def may_do(info: NodeInfo) -> bool:
            if is_named or info.holdings.available:
                return DynamicResources.quick_count(info, shape, ()) > 0
            if (layout := info.devices.layout) not in is_full:
                is_full[layout] = info.needs(shape).least > 0
            return not is_full[layout]

        return {name: info for name, info in nodes.items() if may_do(info)}

    def lacking(self, info: NodeInfo, gone: Gone) -> int:
        """Borrowers with fewer devices than this cannot make room for a pod by leaving."""
        needs = info.needs(self.pod_set.shape)
        return needs.least - (needs.among & info.holdings.without(gone)).bit_count()

    def count(self, info: NodeInfo, gone: Gone) -> int:
        pod_set = self.pod_set
        if not (most := min(self.quick_count(info, pod_set.shape, gone), pod_set.count)):
            return 0
        if (needs := info.needs(pod_set.shape)) == NOTHING:
            return UNLIMITED
        if needs.shared and not self._can_all_share(info, gone):
            return 0
        others = [*self.cycle.reserved(info), *self.placed.get(info.name, ())]
        for count in range(most, pod_set.count - 1 if needs.shared else 0, -1):
            if fit_together(self._allocator, info, others, gone, (needs, count)):
                return count
        return 0

    def why(self, info: NodeInfo) -> Cause:
        claims = self.cycle.ledger.claims.of(self.pod_set.shape.claims)
        if claims.missing:
            return Why.RESOURCE_CLAIM_MISSING(claims.missing)
        elsewhere = claims.nodes - {info.name}
        return Why.ALLOCATED_ELSEWHERE() if elsewhere else Why.NO_DEVICES_FOR_CLAIM()

    def _can_all_share(self, info: NodeInfo, gone: Gone) -> bool:
        """Pods that name the same claim can run only on the node where it is allocated."""
        room = NodeResourcesFit(self.cycle, self.pod_set, self.placed, self.colocated)
        return self._sharing <= {info.name} and room.count(info, gone) >= self.pod_set.count

    @cached_property
    def _sharing(self) -> set[str]:
        ledger = self.cycle.ledger
        names = ledger.claims.of(self.pod_set.shape.claims).shared
        reserved = ((n, self.cycle.reserved(ledger.nodes[n])) for n in ledger.reserved_nodes())
        return {
            node
            for node, pod_sets in (*reserved, *self.placed.items())
            if any(ref.name in names for each in pod_sets for ref in each.shape.claims)
        }

    @cached_property
    def _allocator(self) -> Allocator:
        return self.cycle.cached(Allocator, Allocator)


def fit_together(
    allocator: Allocator,
    info: NodeInfo,
    pod_sets: Iterable[PodSet],
    gone: Gone,
    more: tuple[Needs, int] = (NOTHING, 0),
) -> bool:
    """Where that cannot be told, they fit only once no borrower has a device there."""
    asked = [*info.asked_by(pod_sets), more]
    available = info.holdings.without(gone)
    fits = allocator.fits(info.devices, claims_of(asked), available)
    if fits is None or (fits and any(needs.doubt for needs, _ in asked)):
        return available == info.holdings.without(info.live.values())
    return fits


def are_free(info: NodeInfo, pod_sets: Iterable[PodSet]) -> bool:
    """Whether they need no device that is still being released."""
    holdings, asked = info.holdings, info.asked_by(pod_sets)
    if holdings.free == holdings.available:
        return True
    fits = Allocator().fits(info.devices, claims_of(asked), holdings.free)
    return bool(fits) and not any(needs.doubt for needs, _ in asked)


def doubt_about(info: NodeInfo, pod_sets: Iterable[PodSet]) -> str:
    """Why every borrower's device must be freed for them, if it must."""
    asked = info.asked_by(pod_sets)
    if doubt := next((needs.doubt for needs, _ in asked if needs.doubt), ""):
        return doubt
    available = info.holdings.without(info.live.values())
    return _TOO_HARD if Allocator().fits(info.devices, claims_of(asked), available) is None else ""
