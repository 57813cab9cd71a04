"""The nodes on which lending would get in a waiting tenant's way."""

import attrs

from gpupoold.api.records import Shape, Toleration
from gpupoold.policy.fit.filters import could_use, for_quick_test
from gpupoold.policy.selectors import picks
from gpupoold.policy.state.node_info import NodeInfo

_MOST_SHAPES = 100  # each is tested on each node with room
_ANYWHERE = Shape({}, tolerations=(Toleration(operator="Exists"),))


@attrs.frozen
class Protected:
    undecided: set[Shape] = attrs.Factory(set)  # of tenants that may yet have borrowers drained
    placed: set[Shape] = attrs.Factory(set)  # of those with room, who may bind anywhere else too
    hinted: set[NodeInfo] = attrs.Factory(set)  # where an unschedulable one may fit now

    def add(self, shape: Shape, *, placed: bool) -> None:
        shapes = self.placed if placed else self.undecided
        shapes.add(for_quick_test(shape) if len(shapes) < _MOST_SHAPES else _ANYWHERE)

    def is_wanted(self, info: NodeInfo) -> bool:
        """Whether a waiting tenant could use the node. That ends within seconds."""
        return (
            info in self.hinted
            or any(could_use(info, shape) for shape in self.placed)
            or any(could_use(info, shape, info.live.values()) for shape in self.undecided)
        )


def is_shut_out(info: NodeInfo, borrower: Shape) -> bool:
    """Whether such a borrower would block a tenant that has room reserved on the node."""
    return any(
        pod_set.whole_node or any(picks(term, borrower, {}) for term in pod_set.shape.anti_affinity)
        for reservation in info.reservations.values()
        for pod_set in reservation.pod_sets
    )
