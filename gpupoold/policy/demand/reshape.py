"""Rewrites shapes to say what a scheduler knows about a pod and its spec does not."""

from collections import Counter
from collections.abc import Container, Iterable

import attrs

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Requirement, Resources, Selector, Shape, Toleration
from gpupoold.api.records.demand import Demand, PodSet

_UNITS = {"cpu": 1000, "memory": 1 << 30}
_MOST_DEVICES = 4  # kinds of them, each of which is a pod set to search for


def devices(requests: Resources) -> dict[str, int]:
    return {name: amount for name, amount in requests.items() if "/" in name}


def total_requests(pod_sets: Iterable[PodSet]) -> Counter[str]:
    total = Counter[str]()
    for each in pod_sets:
        total.update({name: n * each.count for name, n in each.shape.requests.items()})
    return total


def anywhere(totals: Resources, namespace: str = "") -> tuple[PodSet, ...]:
    """Small pods that add up to about the totals, and that any nodes can take."""
    units = dict.fromkeys(sorted(devices(totals))[:_MOST_DEVICES], 1) | _UNITS
    each = {
        name: min(unit, totals[name]) for name, unit in units.items() if totals.get(name, 0) > 0
    }
    everywhere = (Toleration(operator="Exists"),)
    return tuple(
        PodSet(Shape({name: n}, namespace, tolerations=everywhere), totals[name] // n)
        for name, n in each.items()
    )


def on_any(shape: Shape, choices: Iterable[Selector]) -> Shape:
    """The shape, held to nodes that meet one of the choices, if there are any."""
    terms = tuple(term + choice for choice in choices for term in shape.node_affinity or ((),))
    return attrs.evolve(shape, node_affinity=terms or shape.node_affinity)


def preferring(demand: Demand, requirement: Requirement) -> Demand:
    """Room is sought on other nodes only if those that meet the requirement have none."""
    preferred = tuple(
        tuple(attrs.evolve(each, shape=on_any(each.shape, [(requirement,)])) for each in pod_sets)
        for pod_sets in (*demand.preferred, demand.pod_sets)
    )
    return attrs.evolve(demand, preferred=(*preferred, *demand.preferred))


def if_labelled(shape: Shape, requirement: Requirement) -> Shape:
    """A node without the label gets the benefit of the doubt."""
    return on_any(shape, [(requirement,), (Requirement(requirement.key, "DoesNotExist"),)])


def on_cards(shape: Shape, count: int, mebibytes: int, resource: str = NVIDIA_GPU) -> Shape:
    shape = attrs.evolve(shape, requests={**shape.requests, resource: count})
    large_enough = Requirement("nvidia.com/gpu.memory", "Gt", (str(mebibytes - 1),))
    return if_labelled(shape, large_enough) if mebibytes else shape


def with_labels(pod_set: PodSet, *keys: Container[str]) -> PodSet:
    """The pod set with only the labels whose keys are given."""
    labels = {k: v for each in keys for k, v in pod_set.shape.labels.items() if k in each}
    return attrs.evolve(pod_set, shape=attrs.evolve(pod_set.shape, labels=labels))


def tolerating(shape: Shape, tolerations: Iterable[Toleration]) -> Shape:
    return attrs.evolve(shape, tolerations=(*shape.tolerations, *tolerations))
