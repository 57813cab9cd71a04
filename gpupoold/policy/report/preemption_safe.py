"""Whether a scheduler could evict a tenant in the place of a pool's borrower."""

from collections.abc import Iterator

from gpupoold.api.resources.status import Condition
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.conditions import condition
from gpupoold.policy.state.pool_inventory import PoolInventory
from gpupoold.policy.state.sampling import SAMPLE

# Without these, it cannot be told where Kueue preempts.
_KUEUE_POLICY = [
    f"{each}.kueue.x-k8s.io" for each in ("clusterqueues", "cohorts", "resourceflavors")
]


def preemption_safe(snapshot: Snapshot, pool: PoolInventory) -> Condition:
    if found := list(_risks(snapshot, pool)):
        return condition("PreemptionSafe", False, found[0][0], "; ".join(m for _, m in found))
    if kueue := _kueue(pool):
        message = f"{kueue}, so they are skipped; spec.preemption.allowKueueEvictions lends them"
        return condition("PreemptionSafe", True, "KueueNodesSkipped", message)
    message = "kube-scheduler finds a borrower before it would evict a tenant"
    return condition("PreemptionSafe", True, "NoSamplingRisk", message)


def _risks(snapshot: Snapshot, pool: PoolInventory) -> Iterator[tuple[str, str]]:
    """Each with its reason and its message."""
    ledger, lowest = snapshot.ledger, snapshot.priorities.lowest
    if cause := snapshot.priorities.obstacle():
        yield "TenantPriority", f"nothing is lent, since {cause}"
    elif any(drain.borrower.priority >= lowest for drain in ledger.drains.values()):
        yield "TenantPriority", f"{Why.NOT_BELOW_TENANT(lowest)}, until borrowers above it are gone"
    if count := ledger.ranked_as_borrowers[pool.spec.resource]:
        message = f"{count} of the tenants took a PriorityClass of gpupoold's, and may go first"
        yield "TenantPriority", message
    if pool.spec.preemption.allow_kueue_evictions and (kueue := _kueue(pool)):
        yield "KueuePreemption", f"{kueue}; spec.preemption.allowKueueEvictions is true"
    mixed = len(ledger.nodes) > SAMPLE and len(snapshot.priorities.in_use) > 1
    if snapshot.sampling.is_possible or (mixed and snapshot.sampling.percentage < 100):
        message = (
            f"above {SAMPLE} nodes kube-scheduler looks at only some when it preempts, so the last"
            " idle nodes are not lent, and a burst of pods may still evict a tenant in a borrower's"
            " place; set minCandidateNodesPercentage: 100 in its DefaultPreemption arguments, and"
            " then in every pool's spec.preemption"
        )
        yield "SchedulerSampling", message
    if unread := ", ".join(each for each in snapshot.watches.forbidden if each in _KUEUE_POLICY):
        message = f"Kueue may evict tenants in borrowers' place; grant list and watch on {unread}"
        yield "KueueForbidden", message


def _kueue(pool: PoolInventory) -> str:
    flavors = ", ".join(sorted({node.preempting_flavor for node in pool.preempting.values()}))
    return flavors and (
        f"Kueue can evict a tenant in a borrower's place on {len(pool.preempting)} of the nodes"
        f" (ResourceFlavor {flavors:.300})"
    )
