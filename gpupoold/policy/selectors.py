"""Selectors and tolerations, as kube-scheduler reads them."""

import re
from collections.abc import Iterable, Mapping

from gpupoold.api.records import (
    Labels,
    Node,
    NodeTerms,
    PodTerm,
    Requirement,
    Selector,
    Shape,
    Spread,
    Taint,
    Toleration,
)
from gpupoold.policy.cards import is_model

IS_MODEL = "IsModel"  # an operator of our own, for a card that is named in other words

_NAMESPACE_NAME = "kubernetes.io/metadata.name"
_CORDONED = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
_NOT_READY = Taint("node.kubernetes.io/not-ready", "NoSchedule")


def untolerated(node: Node, tolerations: Iterable[Toleration]) -> Taint | None:
    # The taints for a cordon and for a node that is not ready arrive a moment after their causes.
    taints = node.taints + (_CORDONED,) * node.cordoned + (_NOT_READY,) * (not node.ready)
    for taint in taints:
        if taint.effect != "PreferNoSchedule" and not tolerates(tolerations, taint):
            return taint
    return None


def tolerates(tolerations: Iterable[Toleration], taint: Taint) -> bool:
    return any(_covers(each, taint) for each in tolerations)


def picks(term: PodTerm, pod: Shape, namespaces: Mapping[str, Labels]) -> bool:
    """A namespace whose labels are not known is taken to have all that the term asks for."""
    if term.selector is None or not matches(term.selector, pod.labels):
        return False
    if term.namespaces is None or pod.namespace in term.namespaces:
        return True
    if (selector := term.namespace_selector) is None:
        return False
    if (labels := namespaces.get(pod.namespace)) is not None:
        return matches(selector, labels)
    return all(_meets(each, pod.namespace) for each in selector if each.key == _NAMESPACE_NAME)


def selected_keys(pod: Shape) -> set[str]:
    """The keys of the labels by which it picks other pods."""
    terms: tuple[PodTerm | Spread, ...] = *pod.affinity, *pod.anti_affinity, *pod.spread
    return {each.key for term in terms for each in term.selector or ()}


def _covers(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )


def matches(selector: Selector, labels: Mapping[str, str], name: str | None = None) -> bool:
    for each in selector:
        value = name if name and each.key == "metadata.name" else labels.get(each.key)
        if not _meets(each, value):
            return False
    return True


def matches_any(terms: NodeTerms, node: Node) -> bool:
    return not terms or any(matches(term, node.labels, node.name) for term in terms)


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
        difference = _int64(value or "") - _int64(requirement.values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if requirement.operator == "Gt" else difference < 0


def _int64(text: str) -> int:
    """Python's `int` also takes `1_0`, and any size. No label's value is longer than 63."""
    if re.fullmatch("[-+]?[0-9]{1,63}", text) and -(2**63) <= (number := int(text)) < 2**63:
        return number
    raise ValueError(text)
