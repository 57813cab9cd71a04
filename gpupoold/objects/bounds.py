"""The most that is read of a pod's lists. A search goes through them once for every node."""

from typing import Any

import attrs

from gpupoold.api.records import Selector, Shape, Toleration

_RESOURCES = 64
_LABELS = 1000
_ENTRIES = 256  # of a list; an affinity's are its terms and their expressions
_CONSTRAINTS = 4  # of topology spread, each of which is counted on every node
MAX_CLAIMS = 64
_VALUES = 10_000  # in one selector or affinity, such as names of nodes to avoid


def within_bounds(shape: Shape) -> tuple[Shape, list[str]]:
    """The shape without its fields that are too long, and their names.

    Such a pod seems to fit on more nodes than it does, which is in its favour.
    """
    if len(shape.requests) > _RESOURCES:
        raise ValueError(f"it requests over {_RESOURCES} kinds of resource")
    cut: dict[str, dict[str, Any]] = {}
    if len(shape.labels) > _LABELS:
        cut["metadata.labels"] = {"labels": {}, "affinity": ()}  # which may need its own labels
    if len(shape.host_ports) > _ENTRIES:
        cut["spec.containers.ports"] = {"host_ports": ()}
    if len(shape.tolerations) > _ENTRIES:
        cut["spec.tolerations"] = {"tolerations": (Toleration(operator="Exists"),)}
    if len(shape.node_selector) > _ENTRIES:
        cut["spec.nodeSelector"] = {"node_selector": ()}
    if shape.node_affinity and too_long(shape.node_affinity):
        cut["spec.affinity.nodeAffinity"] = {"node_affinity": ()}
    for field, name in (("podAffinity", "affinity"), ("podAntiAffinity", "anti_affinity")):
        if terms := getattr(shape, name):
            selectors = ((t.selector or ()) + (t.namespace_selector or ()) for t in terms)
            if too_long(tuple(selectors), sum(len(term.namespaces or ()) for term in terms)):
                cut[f"spec.affinity.{field}"] = {name: ()}
    if (spread := shape.spread) and (
        len(spread) > _CONSTRAINTS or too_long(tuple(each.selector for each in spread))
    ):
        cut["spec.topologySpreadConstraints"] = {"spread": ()}
    if len(shape.claims) > MAX_CLAIMS:
        cut["spec.resourceClaims"] = {"claims": shape.claims[:MAX_CLAIMS]}
    for change in cut.values():
        shape = attrs.evolve(shape, **change)
    return shape, list(cut)


def too_long(selectors: tuple[Selector, ...], more_values: int = 0) -> bool:
    entries = len(selectors) + sum(map(len, selectors))
    values = sum(len(each.values) for selector in selectors for each in selector)
    return entries > _ENTRIES or values + more_values > _VALUES
