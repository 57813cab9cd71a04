"""The node must reach the pods' volumes, and have one for each claim that binds late."""

from collections.abc import Iterable, Iterator

from gpupoold.api.records import Node, NodeTerms, Shape, VolumeRequest
from gpupoold.api.records.demand import PodSet
from gpupoold.api.records.storage import Offer
from gpupoold.policy.fit.framework import UNLIMITED, CycleState, Filter, Gone
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.selectors import matches, matches_any
from gpupoold.policy.state.ledger import NodeInfo
from gpupoold.policy.state.storage import Storage

_Affinity = tuple[NodeTerms, ...]


class VolumeBinding(Filter):
    @staticmethod
    def applies(cycle: CycleState, pod_set: PodSet) -> bool:
        return pod_set.shape.volumes is not None

    @staticmethod
    def quick_count(info: NodeInfo, shape: Shape, gone: Gone) -> int:
        if not (volumes := shape.volumes):
            return UNLIMITED
        reached = info.node and not volumes.unbound and _reaches(info.node, volumes.affinity)
        return UNLIMITED if reached else 0

    def count(self, info: NodeInfo, gone: Gone) -> int:
        count = self.quick_count(info, self.pod_set.shape, gone)
        if not (count and info.node and (own := self._unprovisioned(info.node, self.pod_set))):
            return count
        available = self.cycle.cached(_Available, lambda: _Available(self.cycle.ledger.storage))
        others = (*self.cycle.reserved(info), *self.placed.get(info.name, ()))
        taken = tuple((self._unprovisioned(info.node, each), each.count) for each in others)
        groups, wanted = available.near(info.node), self.pod_set.count

        def pods_served() -> int:
            offers = sorted((o for n in groups for o in available.offers[n]), key=lambda o: o.size)
            for requests, pods in taken:
                _serve(offers, [each for each in requests if not each.shared], pods)
            if not _serve(offers, [each for each in own if each.shared], 1):
                return 0
            return _serve(offers, [each for each in own if not each.shared], wanted)

        return self.cycle.cached((own, wanted, groups, taken), pods_served)

    def why(self, info: NodeInfo) -> Cause:
        shape = self.pod_set.shape
        if shape.volumes and shape.volumes.unbound:
            return Why.CLAIM_UNBOUND()
        return Why.NO_VOLUME() if self.quick_count(info, shape, ()) else Why.VOLUME_ELSEWHERE()

    def _unprovisioned(self, node: Node, pod_set: PodSet) -> tuple[VolumeRequest, ...]:
        """The requests that a volume which exists must meet, since none can be made there."""
        classes, volumes = self.cycle.ledger.storage.classes, pod_set.shape.volumes
        return tuple(
            request
            for request in (volumes.requests if volumes else ())
            if (its := classes.get(request.storage_class))
            and not (its.provisions and matches_any(its.topologies, node))
        )


class _Available:
    """The available volumes, grouped by where they are. A cluster can have some on every node."""

    def __init__(self, storage: Storage) -> None:
        grouped: dict[_Affinity, list[Offer]] = {}
        for volume in storage.available.values():
            assert volume.offer
            grouped.setdefault(volume.affinity, []).append(volume.offer)
        self.offers = list(grouped.values())
        self._affinities = list(grouped)
        self._by_label: dict[tuple[str, str], list[int]] = {}
        for group, affinity in enumerate(grouped):
            for label in _labels_sought(affinity):
                self._by_label.setdefault(label, []).append(group)
        self._keys = {key for key, _ in self._by_label}

    def near(self, node: Node) -> frozenset[int]:
        labels = ((key, node.labels.get(key, "")) for key in self._keys)
        groups = (group for label in labels for group in self._by_label.get(label, ()))
        return frozenset(each for each in groups if _reaches(node, self._affinities[each]))


def _labels_sought(affinity: _Affinity) -> Iterator[tuple[str, str]]:
    """Labels of which a node must have one. An empty key stands for every node."""
    for term in affinity[0] if affinity else ((),):
        needed = next((each for each in term if each.operator == "In"), None)
        yield from ((needed.key, value) for value in needed.values) if needed else [("", "")]


def _reaches(node: Node, affinity: Iterable[NodeTerms]) -> bool:
    return all(matches_any(terms, node) for terms in affinity)


def _serve(offers: list[Offer], requests: list[VolumeRequest], pods: int) -> int:
    """Takes the smallest volume that will do for each request. Returns how many pods got theirs."""
    for served in range(pods if requests else 0):
        for request in requests:
            if not (offer := next((each for each in offers if _meets(each, request)), None)):
                return served
            offers.remove(offer)
    return pods


def _meets(offer: Offer, request: VolumeRequest) -> bool:
    return (
        (offer.storage_class, offer.mode) == (request.storage_class, request.mode)
        and offer.size >= request.size
        and offer.access_modes >= request.access_modes
        and matches(request.selector, offer.labels)
    )
