"""One workload's replicas: which revision the next one gets, and when a rollout is over."""

from collections import Counter
from collections.abc import Collection

import attrs

from gpupoold.api.records import Borrower
from gpupoold.api.start import Workload
from gpupoold.policy.lending.desired import Wanted
from gpupoold.policy.lending.outdated import enabled
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.replica_index import WorkloadReplicas

TRIES = 3  # of a changed spec that has never worked, before its place goes back to the stable one


@attrs.define
class Replicas:
    """A workload's borrowers that are not draining. The counts include those of this plan."""

    borrowers: Collection[Borrower] = ()
    unseen: int = 0  # of those, the starts whose pods the watch has not shown
    count: int = 0
    gpus: float = 0  # of a shared card, its fraction
    ready: int = 0
    updated: int = 0
    updated_ready: int = 0
    nodes: Counter[str] = attrs.Factory(Counter)

    @classmethod
    def of(cls, live: WorkloadReplicas, revision: str) -> "Replicas":
        count = ready = len(live.all)
        updated = updated_ready = sum(n for each, n in live.kinds() if each.revision == revision)
        unseen = 0
        for each in live.unsettled.values():
            unseen += not each.uid
            if not each.ready:
                ready -= 1
                updated_ready -= each.revision == revision
        nodes = live.nodes.copy()
        return cls(
            live.all.values(), unseen, count, live.gpus, ready, updated, updated_ready, nodes
        )


def next_revision(snapshot: Snapshot, wanted: Wanted, replicas: Replicas) -> Workload | Cause:
    """What the next replica runs, or why there is to be none yet."""
    workload = wanted.workload
    trying = replicas.updated > replicas.updated_ready
    if wanted.stable and _runs_stable(snapshot, wanted, replicas):
        workload = wanted.stable
        trying = replicas.count - replicas.updated > replicas.ready - replicas.updated_ready
    failures = snapshot.health.failures(workload)
    if failures and failures.refused:  # a try is over once its pod exists
        trying = replicas.count > len(replicas.borrowers) - replicas.unseen
    if failures and (trying or snapshot.now < failures.retry_at):
        return Why.BACKING_OFF(failures.cause)
    if failures and failures.overrun and snapshot.health.quotas.is_kept_from(workload.name):
        return Why.QUOTA_KEPT()
    return workload


def _runs_stable(snapshot: Snapshot, wanted: Wanted, replicas: Replicas) -> bool:
    """Whether the next replica of a rollout is to run the stable revision."""
    failures = snapshot.health.failures(wanted.workload)
    if replicas.updated >= enabled(wanted):
        return True
    if failures and failures.overrun:
        # The room that a drain has freed is for the new revision. Other room goes to what fits.
        if snapshot.health.quotas.is_kept_for(wanted.workload.name):
            return False
        return snapshot.now < failures.retry_at or replicas.updated > replicas.updated_ready
    # Until the new revision has shown that it works, it gets one replica at a time.
    if replicas.updated > replicas.updated_ready:
        return bool(failures) or not replicas.updated_ready
    if not failures:
        return False
    if failures.times >= TRIES and not replicas.updated_ready:
        return True
    # One replica is left unfilled for the retry, so that it drains no working one.
    return snapshot.now < failures.retry_at and replicas.count + 1 < wanted.replicas


def is_rolled_out(wanted: Wanted, replicas: Replicas) -> bool:
    """Whether the revision has worked, and nothing runs or is to run an earlier one."""
    unstaged = not wanted.stable or enabled(wanted) >= max(wanted.workload.replicas, wanted.total)
    return unstaged and replicas.updated_ready > 0 and replicas.updated == replicas.count


def has_recovered(wanted: Wanted, replicas: Replicas, revision: str) -> bool:
    """Whether an error of that revision is past: all is ready, or no more replicas will run it."""
    in_use = any(each and each.revision == revision for each in (wanted.workload, wanted.stable))
    enough = wanted.needed or min(1, wanted.replicas)
    return not in_use or replicas.updated_ready >= enough
