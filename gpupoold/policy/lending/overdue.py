"""Borrowers whose deadline is past their pool's close, and that no rollout has replaced.

A close must hold while no operator runs, even if their workload is invalid or cannot start.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from gpupoold.api.records import Borrower
from gpupoold.policy.lending.outdated import HURRY, MARGIN
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Why
from gpupoold.policy.state.ledger import Drain

_PATIENCE = 600.0  # beyond the longest that one replacement takes


def overdue(snapshot: Snapshot, staying: Mapping[str, Borrower]) -> Iterator[Drain]:
    """They leave in the last hour, unless their workload is still replacing them in turn."""
    closes = {name: each.closes_at or math.inf for name, each in snapshot.availability.items()}

    def is_late(each: Borrower) -> bool:
        ends = min(each.closes_at or math.inf, snapshot.wall + MARGIN)
        return closes.get(each.pool, math.inf) < ends

    late = defaultdict[str, list[Borrower]](list)
    for each in snapshot.ledger.replicas.where(is_late):
        if each.name in staying:
            late[each.workload].append(each)
    before, snapshot.health.overdue = snapshot.health.overdue, {}
    for name, borrowers in late.items():
        count, since = before.get(name, (0, 0))
        since = since if count == len(borrowers) else snapshot.now
        snapshot.health.overdue[name] = len(borrowers), since
        wanted = snapshot.desired.wanted.get(name)
        waited = snapshot.now - since - (wanted.workload.startup_timeout if wanted else 0)
        for each in borrowers:
            if closes[each.pool] < snapshot.wall + HURRY and waited > each.grace + _PATIENCE:
                yield Drain(each, Why.NOT_REPLACED())
