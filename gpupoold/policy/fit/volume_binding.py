"""The node must reach the pods' volumes, and have one for each claim that binds late."""

from collections.abc import Container, Hashable, Iterable, Iterator
from functools import cached_property

from gpupoold.api.records import Node, NodeTerms, Shape, VolumeRequest
from gpupoold.api.records.demand import PodSet
from gpupoold.api.records.storage import Offer, StorageClass
from gpupoold.policy.fit.framework import UNLIMITED, CycleState, Filter, Gone
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.selectors import matches, matches_any
from gpupoold.policy.state.node_info import NodeInfo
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
        if not (count and info.node and self._classes):
            return count
        made = frozenset(each.name for each in self._classes if _provisions(each, info.node))
        if len(made) == len(self._classes):
            return count
        others = (*self.cycle.reserved(info), *self.placed.get(info.name, ()))
        key = made, self._available.near(info.node), tuple(p for p in others if p.shape.volumes)
        if key not in self._counts:
            self._counts[key] = self._pods_served(*key)
        return self._counts[key]

    def why(self, info: NodeInfo) -> Cause:
        shape = self.pod_set.shape
        if shape.volumes and shape.volumes.unbound:
            return Why.CLAIM_UNBOUND()
        return Why.NO_VOLUME() if self.quick_count(info, shape, ()) else Why.VOLUME_ELSEWHERE()

    def _pods_served(
        self, made: Container[str], groups: Iterable[int], others: Iterable[PodSet]
    ) -> int:
        """`made` are the classes that can provision a volume, and so need none that exists."""

        def requests(pod_set: PodSet, *, shared: bool) -> list[VolumeRequest]:
            asked = pod_set.shape.volumes.requests if pod_set.shape.volumes else ()
            return [
                each for each in asked if each.shared == shared and each.storage_class not in made
            ]

        offers = sorted(
            (o for n in groups for o in self._available.offers[n]), key=lambda o: o.size
        )
        for each in others:
            _serve(offers, requests(each, shared=False), each.count)
        own = self.pod_set
        if not _serve(offers, requests(own, shared=True), 1):
            return 0
        return _serve(offers, requests(own, shared=False), own.count)

    @cached_property
    def _classes(self) -> set[StorageClass]:
        """Those of its claims that bind late."""
        classes, volumes = self.cycle.ledger.storage.classes, self.pod_set.shape.volumes
        names = {each.storage_class for each in volumes.requests} if volumes else set()
        return {classes[name] for name in names & classes.keys()}

    @cached_property
    def _available(self) -> "_Available":
        return self.cycle.cached(_Available, lambda: _Available(self.cycle.ledger.storage))

    @cached_property
    def _counts(self) -> dict[Hashable, int]:
        return {}


class _Available:
    """The available volumes, grouped by where they are. A cluster can have some on every node."""

    def __init__(self, storage: Storage) -> None:
        grouped: dict[_Affinity, list[Offer]] = {}
        for volume in storage.available.values():
            assert volume.offer
            grouped.setdefault(volume.affinity, []).append(volume.offer)
        self.offers = list(grouped.values())
        # Nodes with like disks share one answer, so a group goes by the first with its offers.
        first: dict[tuple[Offer, ...], int] = {}
        self._like = [first.setdefault(tuple(each), n) for n, each in enumerate(self.offers)]
        self._affinities = list(grouped)
        self._by_label: dict[tuple[str, str], list[int]] = {}
        for group, affinity in enumerate(grouped):
            for label in _labels_sought(affinity):
                self._by_label.setdefault(label, []).append(group)
        self._keys = {key for key, _ in self._by_label}

    def near(self, node: Node) -> tuple[int, ...]:
        labels = ((key, node.labels.get(key, "")) for key in self._keys)
        groups = {group for label in labels for group in self._by_label.get(label, ())}
        return tuple(self._like[each] for each in groups if _reaches(node, self._affinities[each]))


def _labels_sought(affinity: _Affinity) -> Iterator[tuple[str, str]]:
    """Labels of which a node must have one. An empty key stands for every node."""
    for term in affinity[0] if affinity else ((),):
        needed = next((each for each in term if each.operator == "In"), None)
        yield from ((needed.key, value) for value in needed.values) if needed else [("", "")]


def _provisions(storage_class: StorageClass, node: Node) -> bool:
    return storage_class.provisions and matches_any(storage_class.topologies, node)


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
