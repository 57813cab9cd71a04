"""Divides whole things in proportion, as seats are divided among parties (Sainte-Laguë)."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Party(NamedTuple):
    has: int
    weight: int  # above zero
    limit: int  # the most that it may be given


def apportion(count: int, parties: Sequence[Party]) -> list[int]:
    """Returns each party's number. The next always goes to the one with least for its weight."""
    given = [0] * len(parties)
    queue = [((p.has + 0.5) / p.weight, i) for i, p in enumerate(parties) if p.limit > 0]
    heapq.heapify(queue)
    weights = sum(parties[i].weight for _, i in queue)
    while count > 0 and queue:
        _, i = heapq.heappop(queue)
        has, weight, limit = parties[i]
        # This party is owed at least its part of what is left, so it gets that in one step.
        step = min(max(1, count * weight // weights), limit - given[i])
        given[i] += step
        count -= step
        if given[i] < limit:
            heapq.heappush(queue, ((has + given[i] + 0.5) / weight, i))
        else:
            weights -= weight
    return given
