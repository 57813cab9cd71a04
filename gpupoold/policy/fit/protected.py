"""The nodes on which lending would get in a waiting tenant's way."""

import attrs

from gpupoold.api.records import Shape
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.selectors import picks
from gpupoold.policy.state.ledger import NodeInfo


@attrs.frozen
class Protected:
    undecided: set[Shape] = attrs.Factory(set)  # of tenants that may yet have borrowers drained
    placed: set[Shape] = attrs.Factory(set)  # of those with room, who may bind anywhere else too
    doubted: set[NodeInfo] = attrs.Factory(set)  # where one that did not fit before may fit now

    def is_wanted(self, info: NodeInfo) -> bool:
        """This passes within seconds, so a replica that has a place there waits for it."""
        return (
            info in self.doubted
            or any(could_use(info, shape) for shape in self.placed)
            or any(could_use(info, shape, info.live.values()) for shape in self.undecided)
        )


def is_shut_out(info: NodeInfo, borrower: Shape) -> bool:
    """Whether a tenant with room on the node could not use it beside such a borrower."""
    return any(
        members.whole_node or any(picks(term, borrower) for term in members.shape.anti_affinity)
        for reservation in info.reservations.values()
        for members in reservation.members
    )
