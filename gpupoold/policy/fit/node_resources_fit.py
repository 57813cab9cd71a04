"""The node must have what the pods request."""

from collections.abc import Iterable

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Resources, Shape
from gpupoold.api.records.demand import PodSet
from gpupoold.api.records.kueue import KUEUE_WORKLOAD
from gpupoold.policy.demand.kai import unused_reservations
from gpupoold.policy.fit.framework import UNLIMITED, CycleState, Filter, Gone
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.node_info import NodeInfo, add


class NodeResourcesFit(Filter):
    resolvable = True

    @staticmethod
    def quick_count(info: NodeInfo, shape: Shape, gone: Gone) -> int:
        return _count(shape.requests, info.spare, gone)

    def count(self, info: NodeInfo, gone: Gone) -> int:
        spare, placed = spare_for(info, self.pod_set), self.placed.get(info.name, ())
        return _count(self.pod_set.shape.requests, spare, gone, placed)

    def why(self, info: NodeInfo) -> Cause:
        spare, requests = spare_for(info, self.pod_set), self.pod_set.shape.requests
        short = (r for r, n in requests.items() if not _count({r: n}, spare, info.live.values()))
        return Why.INSUFFICIENT(" and ".join(sorted(short)))

    def still_fits(self, info: NodeInfo) -> bool:
        # A hard reservation has already been taken out of what is spare.
        pods = 0 if info.reservations[self.cycle.demand.key].hard else self.pod_set.count
        spare = spare_for(info, self.pod_set)
        return all(spare.get(r, 0) >= n * pods for r, n in self.pod_set.shape.requests.items())

    @staticmethod
    def blockers(cycle: CycleState, info: NodeInfo, pod_set: PodSet) -> Gone:
        return info.live.values() if pod_set.whole_node else ()


def spare_for(info: NodeInfo, pod_set: PodSet) -> Resources:
    """KAI reserves a card some seconds before it binds the fraction that the card is for."""
    if pod_set.shares_cards and (cards := unused_reservations(info.tenants.values())):
        return info.spare | {NVIDIA_GPU: info.spare.get(NVIDIA_GPU, 0) + cards}
    return _after_preemption(info, pod_set.preempts) if pod_set.preempts else info.spare


def _after_preemption(info: NodeInfo, workloads: frozenset[str]) -> Resources:
    """Kueue evicts nobody until that would be enough, so borrowers must leave first."""
    spare = dict(info.spare)
    for pod in info.tenants.values():
        workload = f"{pod.shape.namespace}/{pod.annotations.get(KUEUE_WORKLOAD)}"
        if workload in workloads and not pod.terminating:
            add(spare, pod.shape.requests)
    return spare


def _count(requests: Resources, spare: Resources, gone: Gone, placed: Iterable[PodSet] = ()) -> int:
    count = UNLIMITED
    for resource, amount in requests.items():
        room = spare.get(resource, 0)
        for borrower in gone:
            room += borrower.shape.requests.get(resource, 0)
        for pod_set in placed:
            room -= pod_set.shape.requests.get(resource, 0) * pod_set.count
        if room < amount:
            return 0
        count = min(count, room // amount)
    return count
