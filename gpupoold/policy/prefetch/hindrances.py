"""What keeps a pod that prefetches off a node, or ends it early."""

from gpupoold.api.records import RESIZABLE, Borrower
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.errors import unbound_because
from gpupoold.policy.state.pool_inventory import PoolNode

_BOUND_WITHIN = 60.0


def fault_of(node: PoolNode) -> Cause | None:
    """A replica rides out a fault that may pass. This pod may be its cause, so it does not."""
    return node.skip or (node.hold and Why.NODE_UNWELL(node.hold.facts[0]))


def in_the_way(snapshot: Snapshot, pod: Borrower) -> Cause | None:
    if not (node := snapshot.pools[pod.pool].nodes.get(pod.node)):
        return Why.NODE_LEFT_POOL()
    if fault := fault_of(node):
        return Why.NODE_SKIPPED(fault)
    if pod.priority >= (lowest := snapshot.priorities.lowest):
        return Why.NOT_BELOW_TENANT(lowest)
    short = (name for name in RESIZABLE if node.info.shortfall(name))
    return Why.TENANT_RESIZED(resource) if (resource := next(short, None)) else None


def error_of(snapshot: Snapshot, pod: Borrower) -> object:
    """Whatever the kubelet would try again, such as a pull, holds up the other nodes meanwhile."""
    if pod.error or pod.failed:
        return pod.error or "its pod failed"
    late = pod.uid and not pod.bound and snapshot.wall > pod.created + _BOUND_WITHIN
    return unbound_because(pod) if late and snapshot.watches.pods_fresh else None


def refused_replica(snapshot: Snapshot) -> Cause | None:
    """The namespace's quota may be what it lacks, and these pods count towards that."""
    for name, error in snapshot.health.errors.items():
        availability = snapshot.availability.get(error.borrower.pool)
        if error.cause.why is Why.CREATE_REFUSED and availability and not availability.blocked:
            return Why.REPLICA_REFUSED(name)
    return None
