"""Whether a node has room for a pod that is bound to it, in the words of a 1.34 kubelet."""

from collections import Counter
from collections.abc import Iterable

from gpupoold.api import Json
from gpupoold.settings.units import parse_quantity

_IN_ORDER = ("pods", "cpu", "memory", "ephemeral-storage")  # only the first shortage is told


def requests_of(containers: Iterable[Json]) -> Counter[str]:
    requests = Counter(pods=1)
    for container in containers:
        requests += _amounts(container.get("resources", {}).get("requests", {}))
    return requests


def rejection(requests: Counter[str], used: Counter[str], node: Json) -> dict[str, str]:
    """The reason and message for the pod's status, or nothing if it is admitted."""
    capacity = _amounts(node["status"].get("allocatable", {}))
    # The device manager is asked first. An extended resource that the node lacks is ignored.
    devices = [name for name in capacity if "/" in name]
    for name in (*devices, *_IN_ORDER):
        free = max(capacity[name] - used[name], 0)
        if requests[name] <= free:
            continue
        if name in devices:
            reason = "UnexpectedAdmissionError"
            cause = (
                f"Allocate failed due to requested number of devices unavailable for {name}. "
                f"Requested: {requests[name]}, Available: {free}, which is unexpected"
            )
        else:
            reason = f"OutOf{name}"
            cause = (
                f"Node didn't have enough resource: {name}, requested: {requests[name]}, "
                f"used: {used[name]}, capacity: {capacity[name]}"
            )
        return {"reason": reason, "message": f"Pod was rejected: {cause}"}
    return {}


def _amounts(quantities: Json) -> Counter[str]:
    return Counter(
        {name: parse_quantity(n, 1000 if name == "cpu" else 1) for name, n in quantities.items()}
    )
