"""Which borrowers are to be replaced, and by what.

Rollouts and limits both ask here, so that a limit never drains what a rollout has just started.
The answers follow from the pods and the specs alone, so a new leader gives the same ones.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpupoold.api.records import Borrower
from gpupoold.api.start import Workload
from gpupoold.policy.lending.desired import Wanted
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.lending.spread import only_node, sparing_two_nodes
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.reclaim.victims import in_victim_order

# A pod's deadline makes a close hold while no operator runs. Wrong ones are mended this long
# before they matter, so that an outage which begins any later finds them right.
MARGIN = 6 * 3600.0
HURRY = 3600.0  # with less slack than this, a workload waits for no other


class Replacement(NamedTuple):
    old: Borrower
    cause: Cause
    successor: Workload
    slack: float = math.inf  # seconds that it can be put off
    off_card: str = ""  # the claim of a card that has all the replicas


class Surge(NamedTuple):
    """A replica above `replicas`, and what it is for."""

    new: Borrower
    replacement: Replacement


def due_replacements(snapshot: Snapshot, wanted: Wanted) -> Iterator[Replacement]:
    """Those among all of a workload's replicas. They are visited only if there may be one."""
    workload = wanted.workload
    live = snapshot.ledger.replicas.of(workload.name)
    differs = (
        each.revision != workload.revision or _unlike_pool(snapshot, workload, each, slack=0)
        for each, _ in live.kinds()
    )
    if wanted.stable or len(live.nodes) == 1 or any(differs):
        yield from replacements(snapshot, wanted, live.all.values())


def replacements(
    snapshot: Snapshot, wanted: Wanted, borrowers: Collection[Borrower]
) -> Iterator[Replacement]:
    """The most pressing first. A borrower comes twice if either of two revisions would do."""
    workload, stable = wanted.workload, wanted.stable
    nodes = Counter(each.node for each in borrowers)

    def in_order(outdated: list[Borrower]) -> list[Borrower]:
        # 1. those that do not serve  2. those of an abandoned revision  3. not a second node's last
        known = workload.revision, stable and stable.revision
        return sorted(
            in_victim_order(outdated),
            key=lambda each: (each.ready, each.revision in known, bool(only_node(nodes, each))),
        )

    def like(borrower: Borrower) -> Workload:
        return stable if stable and borrower.revision != workload.revision else workload

    earlier = [each for each in borrowers if each.revision != workload.revision]
    if len(borrowers) - len(earlier) < enabled(wanted):
        yield from (Replacement(each, Why.SPEC_CHANGED(), workload) for each in in_order(earlier))
    if stable:
        # All other revisions count together, so that replicas of an abandoned change do not stay.
        changed = [each for each in borrowers if each.revision != stable.revision]
        for each in in_order(changed) if len(changed) > enabled(wanted) else ():
            yield Replacement(each, Why.ROLLOUT_LOWERED(), stable)
    slack = _slack(snapshot, workload, borrowers)
    causes = {b.name: c for b in borrowers if (c := _unlike_pool(snapshot, workload, b, slack))}
    for each in in_order([each for each in borrowers if each.name in causes]):
        yield Replacement(each, causes[each.name], like(each), slack)
    if len(nodes) == 1 and len(borrowers) > 1:
        for each in in_order([each for each in borrowers if each.movable])[:1]:
            yield Replacement(each, Why.SPREAD(wanted.replicas, "node"), like(each))
            if all(other.claim == each.claim for other in borrowers):
                cause = Why.SPREAD(wanted.replicas, "card")
                yield Replacement(each, cause, like(each), off_card=each.claim)


def scale_down_order(wanted: Wanted, borrowers: Collection[Borrower]) -> list[Borrower]:
    """The replicas that cost least to lose come first."""

    def worth(each: Borrower) -> tuple[bool, ...]:
        return each.ready, bool(each.uid), each.revision == wanted.workload.revision

    return sparing_two_nodes(sorted(in_victim_order(borrowers), key=worth), worth)


def batch_replicas(snapshot: Snapshot) -> dict[str, Borrower]:
    """By name, the borrowers that run only for batch work. They are the first to leave."""
    found: dict[str, Borrower] = {}
    for name, wanted in snapshot.desired.wanted.items():
        if wanted.for_batch:
            borrowers = snapshot.ledger.replicas.of(name).all.values()
            excess = max(0, len(borrowers) - wanted.needed)
            found |= {each.name: each for each in scale_down_order(wanted, borrowers)[:excess]}
    return found


def find_surge(snapshot: Snapshot, wanted: Wanted, borrowers: Collection[Borrower]) -> Surge | None:
    """The newest replica, if a rollout would start one like it beside the others that may stay."""
    if not 0 < wanted.replicas < len(borrowers):
        return None
    order = scale_down_order(wanted, borrowers)
    newest = {each.ready: each for each in sorted(borrowers, key=lambda each: each.created)}
    for new in filter(None, (newest.get(False), newest.get(True))):
        staying = set([each.name for each in order if each is not new][-wanted.replicas :])
        others = [each for each in borrowers if each.name in staying]
        # One that serves is not to leave in place of one that does not.
        spares_ready = new.ready and not all(each.ready for each in others)
        for each in replacements(snapshot, wanted, others):
            if _mends(snapshot, new, each) and not (spares_ready and each.old.ready):
                return Surge(new, each)
    return None


def enabled(wanted: Wanted) -> float:
    """How many replicas may run the present spec."""
    staged = wanted.workload.enabled_replicas
    return math.inf if staged is None else staged


def _mends(snapshot: Snapshot, new: Borrower, replacement: Replacement) -> bool:
    old, cause, successor, slack, off_card = replacement
    if new.revision != successor.revision:
        return False
    if cause.why is Why.SPREAD:
        return new.claim != off_card if off_card else new.node != old.node
    return cause.why in (Why.SPEC_CHANGED, Why.ROLLOUT_LOWERED) or not _unlike_pool(
        snapshot, successor, new, slack
    )


def _unlike_pool(
    snapshot: Snapshot, workload: Workload, borrower: Borrower, slack: float
) -> Cause | None:
    if workload.pool not in (None, borrower.pool):
        return Why.MOVED_TO_POOL(workload.pool)
    # A longer one is no cause: the drain that replaced the pod would itself have the short one.
    if borrower.asked_grace > math.ceil(snapshot.pools[borrower.pool].spec.preemption.grace_period):
        return Why.GRACE_SHORTENED()
    if slack < MARGIN and borrower.closes_at != snapshot.availability[borrower.pool].closes_at:
        return Why.CLOSE_CHANGED()
    return None


def _slack(snapshot: Snapshot, workload: Workload, borrowers: Collection[Borrower]) -> float:
    """The time left over if those with a wrong deadline were replaced in turn, each at its slowest.

    Such a deadline matters at the close or when it falls due, whichever is first.
    """
    matters, takes = math.inf, 0.0
    for each in borrowers:
        if each.closes_at != (close := snapshot.availability[each.pool].closes_at):
            matters = min(matters, each.closes_at or math.inf, close or math.inf)
            takes += workload.startup_timeout + each.grace
    return matters - takes - snapshot.wall
