"""What a pool's status says of its warm nodes, and of the prefetch that warms them."""

from collections.abc import Iterator

from gpupoold.api.resources.status import Condition, WarmNodes
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.conditions import condition
from gpupoold.policy.state.pool_inventory import PoolInventory

_REASONS = {
    Why.PREFETCH_UNDER_WAY: "Running",
    Why.PREFETCH_DONE: "Done",
    Why.PREFETCH_FAILED: "Failed",
}


def warm_nodes(snapshot: Snapshot, pool: PoolInventory) -> tuple[WarmNodes, ...] | None:
    if not (pool.spec.cache.enabled or pool.spec.prefetches):
        return None
    return snapshot.health.warm.for_status(pool.name, pool.nodes, snapshot.now) or None


def prefetch_condition(snapshot: Snapshot, pool: PoolInventory) -> Iterator[Condition]:
    if pool.spec.prefetches and (state := snapshot.prefetch.get(pool.name)):
        reason = _REASONS.get(state.why, "Waiting")
        yield condition("Prefetch", reason != "Failed", reason, state)
