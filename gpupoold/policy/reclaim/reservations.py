"""Questions about the room that the ledger reserves for waiting tenants."""

from gpupoold.api.records import Borrower
from gpupoold.policy.fit.node_resources_fit import spare_for
from gpupoold.policy.state.ledger import NodeInfo


def is_free(info: NodeInfo, key: str) -> bool:
    """Whether nothing that is still leaving the node holds the room."""
    return all(
        not (info.draining and (each.whole_node or each.shape.anti_affinity))
        and all(spare_for(info, each).get(r, 0) >= info.releasing(r) for r in each.shape.requests)
        for each in info.reservations[key].pod_sets
    )


def unbound_borrowers(info: NodeInfo) -> tuple[Borrower, ...]:
    """Those that could take the room first, if the node is being cleared."""
    clearing = info.draining or any(amount < 0 for amount in info.spare.values())
    return tuple(each for each in info.live.values() if clearing and not each.bound)
