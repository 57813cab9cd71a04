"""One workload's replicas: which revision the next one gets, and which one to replace."""

import math
from collections.abc import Iterator

import attrs

from gpupoold.api.records import Borrower
from gpupoold.api.start import Workload
from gpupoold.policy.lending.desired import Wanted
from gpupoold.policy.lending.placement import Placer
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.reclaim.victims import in_victim_order
from gpupoold.policy.state.ledger import Drain

_TRIES = 3  # of a changed spec that has never worked, before its place goes back to the stable one


@attrs.define
class Replicas:
    """A workload's borrowers that are not draining. The counts include those of this plan."""

    borrowers: list[Borrower] = attrs.Factory(list)
    count: int = 0
    gpus: int = 0
    ready: int = 0
    updated: int = 0
    updated_ready: int = 0

    @classmethod
    def of(cls, borrowers: list[Borrower], revision: str) -> "Replicas":
        updated = [borrower.ready for borrower in borrowers if borrower.revision == revision]
        gpus = sum([borrower.gpus for borrower in borrowers])
        ready = sum([borrower.ready for borrower in borrowers])
        return cls(borrowers, len(borrowers), gpus, ready, len(updated), sum(updated))


def next_revision(snapshot: Snapshot, wanted: Wanted, replicas: Replicas) -> Workload | Cause:
    """What the next replica runs, or why there is to be none yet."""
    workload = wanted.workload
    trying = replicas.updated > replicas.updated_ready
    if wanted.stable and _runs_stable(snapshot, wanted, replicas):
        workload = wanted.stable
        trying = replicas.count - replicas.updated > replicas.ready - replicas.updated_ready
    failures = snapshot.health.failures(workload)
    if failures and failures.refused:  # a try is over once its pod exists
        trying = replicas.count > sum(bool(each.uid) for each in replicas.borrowers)
    if failures and (trying or snapshot.now < failures.retry_at):
        return Why.BACKING_OFF(failures.cause)
    return workload


def _runs_stable(snapshot: Snapshot, wanted: Wanted, replicas: Replicas) -> bool:
    """Whether the next replica of a rollout is to run the stable revision."""
    failures = snapshot.health.failures(wanted.workload)
    if replicas.updated >= _enabled(wanted):
        return True
    # Until the new revision has shown that it works, it gets one replica at a time.
    if replicas.updated > replicas.updated_ready:
        return bool(failures) or not replicas.updated_ready
    if not failures:
        return False
    if failures.times >= _TRIES and not replicas.updated_ready:
        return True
    # One replica is left unfilled for the retry, so that it drains no working one.
    return snapshot.now < failures.retry_at and replicas.count + 1 < wanted.replicas


def plan_replacement(
    snapshot: Snapshot, wanted: Wanted, replicas: Replicas, placer: Placer
) -> Drain | None:
    """One outdated borrower, once the last replacement is ready and the next has a place."""
    workload, failures = wanted.workload, snapshot.health.failures
    promote = replicas.updated < _enabled(wanted) and not failures(workload)
    successor = wanted.stable if wanted.stable and not promote else workload
    if replicas.updated > replicas.updated_ready or failures(successor):
        return None
    for borrower, cause in _outdated(snapshot, wanted, replicas, promote):
        if borrower.ready and replicas.ready < replicas.count and not promote:
            return None
        if place := placer.in_place_of(successor, borrower):
            (shortage := placer.shortage(place, after_drains=True)).take(borrower)
        if (place and shortage.is_met()) or placer.find(successor):
            return Drain(borrower, cause)
    return None


def is_rolled_out(wanted: Wanted, replicas: Replicas) -> bool:
    """Whether the revision has worked, and nothing runs or is to run an earlier one."""
    unstaged = not wanted.stable or _enabled(wanted) >= max(wanted.workload.replicas, wanted.total)
    return unstaged and replicas.updated_ready > 0 and replicas.updated == replicas.count


def has_recovered(wanted: Wanted, replicas: Replicas, revision: str) -> bool:
    """Whether an error of that revision is past: all is ready, or no more replicas will run it."""
    in_use = any(each and each.revision == revision for each in (wanted.workload, wanted.stable))
    return not in_use or replicas.updated_ready >= wanted.replicas


def _enabled(wanted: Wanted) -> float:
    staged = wanted.workload.enabled_replicas
    return math.inf if staged is None else staged


def _outdated(
    snapshot: Snapshot, wanted: Wanted, replicas: Replicas, promote: bool
) -> Iterator[tuple[Borrower, Cause]]:
    workload = wanted.workload
    of_pool = {
        name: (math.ceil(pool.spec.preemption.grace_period), snapshot.availability[name].closes_at)
        for name, pool in snapshot.pools.items()
    }
    stable = wanted.stable.revision if wanted.stable else None
    # All other revisions count together, so that replicas of an abandoned change do not stay.
    changed = sum(borrower.revision != stable for borrower in replicas.borrowers)
    surplus = stable is not None and changed > _enabled(wanted)
    causes = {}
    for borrower in replicas.borrowers:
        if promote and borrower.revision != workload.revision:
            causes[borrower.name] = Why.SPEC_CHANGED()
        elif surplus and borrower.revision != stable:
            causes[borrower.name] = Why.ROLLOUT_LOWERED()
        elif workload.pool not in (None, borrower.pool):
            causes[borrower.name] = Why.MOVED_TO_POOL(workload.pool)
        elif (borrower.asked_grace, borrower.closes_at) != of_pool[borrower.pool]:
            causes[borrower.name] = Why.POOL_CHANGED()
    outdated = in_victim_order([each for each in replicas.borrowers if each.name in causes])
    # Those that do not serve go first, then those of an abandoned revision.
    outdated.sort(key=lambda each: (each.ready, each.revision in (stable, workload.revision)))
    for borrower in outdated:
        yield borrower, causes[borrower.name]
