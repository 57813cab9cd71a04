"""Workloads whose pods admission has gated, rewritten or refused, and what follows when it stops.

No event says that a webhook was mended or a quota raised, and a real pod is too dear a way to
find out.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gpupoold.api.records import Borrower, Resources
from gpupoold.api.start import Size, Start
from gpupoold.borrower.record import as_borrower
from gpupoold.policy.lending.placement import Candidate
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Why
from gpupoold.policy.state.admission import altered
from gpupoold.policy.state.ledger import Drain


class Recheck(NamedTuple):
    start: Start  # like the one that came to harm, and never to be stored
    spare: Resources  # of its node, with that start counted
    wall: float

    def is_passed_by(self, admitted: Borrower | None) -> bool:
        planned = as_borrower(self.start, self.wall)
        return bool(admitted and not admitted.gates and not altered(planned, admitted, self.spare))


def rechecks(snapshot: Snapshot) -> Iterator[Recheck]:
    """At most one for each workload."""
    harmed = {
        name: error.borrower
        for name, error in snapshot.health.errors.items()
        if error.cause.why is Why.ALTERED or error.borrower.gates
    } | {each.workload: each for each in _gated(snapshot)}
    for name, pod in harmed.items():
        wanted, pool = snapshot.desired.wanted.get(name), snapshot.pools.get(pod.pool)
        if not (wanted and pool and (node := pool.nodes.get(pod.node))):
            continue
        stable, availability = wanted.stable, snapshot.availability[pool.name]
        workload = stable if stable and stable.revision == pod.revision else wanted.workload
        size = snapshot.sizer.size(workload, pool.record, node.record)
        if availability.blocked or not isinstance(size, Size):
            continue
        start = Candidate(pool, node, size).start(snapshot, workload, "dry-run")
        counted = {} if snapshot.ledger.borrower(pod.name) else size.shape.requests
        spare = {each: n - counted.get(each, 0) for each, n in node.info.spare.items()}
        yield Recheck(start, spare, snapshot.wall)


def quota_rechecks(snapshot: Snapshot) -> Iterator[Start]:
    """For each revision that is in question, a pod that could take a running one's place."""
    questions = snapshot.health.quota_questions(snapshot.now)
    for pod in snapshot.ledger.live.values():
        wanted, pool = snapshot.desired.wanted.get(pod.workload), snapshot.pools.get(pod.pool)
        if not (wanted and pool and (node := pool.nodes.get(pod.node))):
            continue
        for workload in filter(None, (wanted.workload, wanted.stable)):
            if (key := (workload.name, workload.revision)) in questions:
                size = snapshot.sizer.size(workload, pool.record, node.record)
                if isinstance(size, Size):
                    questions.remove(key)
                    yield Candidate(pool, node, size).start(snapshot, workload, "dry-run")


def replace_gated(snapshot: Snapshot, workload: str) -> list[Drain]:
    """Whatever gated them has let go of the namespace, and will not lift their gates."""
    gated = (each for each in _gated(snapshot) if each.workload == workload)
    return [Drain(each, Why.NO_LONGER_GATED()) for each in gated]


def _gated(snapshot: Snapshot) -> Iterator[Borrower]:
    for each in snapshot.ledger.live.values():
        if each.gates and snapshot.now >= snapshot.health.stalls_at(each):
            yield each
