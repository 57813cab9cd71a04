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
    count = min(count, sum(party.limit for party in parties))
    given = _all_but_a_few(count, parties) if count > len(parties) else [0] * len(parties)
    queue = [
        ((party.has + given[i] + 0.5) / party.weight, i)
        for i, party in enumerate(parties)
        if given[i] < party.limit
    ]
    heapq.heapify(queue)
    for _ in range(count - sum(given)):
        _, i = heapq.heappop(queue)
        has, weight, limit = parties[i]
        given[i] += 1
        if given[i] < limit:
            heapq.heappush(queue, ((has + given[i] + 0.5) / weight, i))
    return given


def _all_but_a_few(count: int, parties: Sequence[Party]) -> list[int]:
    """Bisects for a level to fill every party to, which leaves at most one a party to be given."""
    scale = max(party.weight for party in parties)  # one level more gives no party more than one
    low = min(has * scale // weight for has, weight, _ in parties)
    high = max((has + limit) * scale // weight for has, weight, limit in parties) + 1
    given = [0] * len(parties)
    while count - sum(given) > len(parties):
        level = (low + high) // 2
        filled = [
            min(limit, max(0, (2 * level * weight + scale - 1) // (2 * scale) - has))
            for has, weight, limit in parties
        ]
        if sum(filled) <= count:
            low, given = level, filled
        else:
            high = level
    return given
