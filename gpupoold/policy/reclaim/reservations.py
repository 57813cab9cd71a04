"""Questions about the room that the ledger reserves for waiting tenants."""

from gpupoold.api.records import Borrower
from gpupoold.policy.fit.dynamic_resources import are_free
from gpupoold.policy.fit.node_resources_fit import spare_for
from gpupoold.policy.state.node_info import NodeInfo


def is_free(info: NodeInfo, key: str) -> bool:
    """Whether nothing that is still leaving the node holds the room."""
    reserved = [each for other, each in info.reservations.items() if each.hard or other == key]
    asks = any(info.needs(each.shape).among for each in info.reservations[key].pod_sets)
    if asks and not are_free(info, (pods for each in reserved for pods in each.pod_sets)):
        return False
    return all(
        not (info.draining and (each.whole_node or each.shape.anti_affinity))
        and all(spare_for(info, each).get(r, 0) >= info.releasing(r) for r in each.shape.requests)
        for each in info.reservations[key].pod_sets
    )


def unbound_borrowers(info: NodeInfo) -> tuple[Borrower, ...]:
    """Those that could take the room first, if the node is being cleared."""
    clearing = info.draining or any(map(info.is_overcommitted, info.spare))
    return tuple(each for each in info.live.values() if clearing and not each.bound)
