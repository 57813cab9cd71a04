"""Tells whether a borrower's pod is still the one that was planned.

A mutating webhook can rewrite any of it. Such a pod would be drained and created again at once,
without end, so it counts as a failure of its workload.
"""

from gpupoold.api.names import QoS
from gpupoold.api.priority_classes import LOWEST
from gpupoold.api.records import Borrower, Resources


def altered(known: Borrower, seen: Borrower, spare: Resources) -> list[str]:
    """The parts of the pod that differ. `spare` is the node's, with `known` counted on it."""
    differs = {
        "labels": seen.workload != known.workload,
        "node": seen.bound and seen.node != known.node,
        "annotations": _annotated(seen) != _annotated(known) or not seen.node,
    }
    if not known.uid:  # this is the first sight of it
        grown = ((r, n - known.shape.requests.get(r, 0)) for r, n in seen.shape.requests.items())
        differs |= {
            "owner": seen.pool_uid != known.pool_uid,
            "priority": seen.priority > QoS.CRITICAL.priority
            or seen.priority > known.priority == LOWEST.value,
            # A sidecar is welcome if it fits.
            "requests": seen.shape.requests.get(known.resource, 0) != known.gpus
            or any(more > max(spare.get(name, 0), 0) for name, more in grown),
        }
    return [part for part, changed in differs.items() if changed]


def _annotated(pod: Borrower) -> tuple[object, ...]:
    held = pod.resource, pod.share
    return pod.model, pod.served_names, pod.revision, held, pod.asked_grace, pod.closes_at
