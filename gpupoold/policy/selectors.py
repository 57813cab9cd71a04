"""Selectors and tolerations, as kube-scheduler reads them."""

from collections.abc import Iterable

from gpupoold.api.records import (
    HostPort,
    Labels,
    Node,
    PodTerm,
    Requirement,
    Selector,
    Shape,
    Taint,
    Toleration,
)
from gpupoold.policy.cards import is_model

IS_MODEL = "IsModel"  # an operator of our own, for a card that is named in other words

_CORDONED = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
_NOT_READY = Taint("node.kubernetes.io/not-ready", "NoSchedule")


def admits(node: Node, shape: Shape) -> bool:
    """Whether the node's labels and taints let the pod on."""
    return (
        _holds(shape.node_selector, node.labels, node.name)
        and (
            not shape.node_affinity
            or any(_holds(term, node.labels, node.name) for term in shape.node_affinity)
        )
        and untolerated(node, shape.tolerations) is None
    )


def untolerated(node: Node, tolerations: Iterable[Toleration]) -> Taint | None:
    # The taints for a cordon and for a node that is not ready arrive a moment after their causes.
    taints = node.taints + (_CORDONED,) * node.cordoned + (_NOT_READY,) * (not node.ready)
    for taint in taints:
        if taint.effect != "PreferNoSchedule" and not any(_covers(t, taint) for t in tolerations):
            return taint
    return None


def picks(term: PodTerm, pod: Shape) -> bool:
    return (
        term.selector is not None
        and (term.namespaces is None or pod.namespace in term.namespaces)
        and pod.namespace not in term.spared
        and _holds(term.selector, pod.labels)
    )


def ports_clash(ours: Iterable[HostPort], theirs: Iterable[HostPort]) -> bool:
    return any(
        (a.port, a.protocol) == (b.port, b.protocol) and (a.ip == b.ip or not a.ip or not b.ip)
        for a in ours
        for b in theirs
    )


def _covers(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )


def _holds(selector: Selector, labels: Labels, name: str | None = None) -> bool:
    return all(
        _meets(each, name if name and each.key == "metadata.name" else labels.get(each.key))
        for each in selector
    )


def _meets(requirement: Requirement, value: str | None) -> bool:
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    if requirement.operator == IS_MODEL:
        return is_model(value or "", requirement.values[0])
    try:
        difference = int(value or "") - int(requirement.values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if requirement.operator == "Gt" else difference < 0
