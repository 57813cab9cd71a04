"""Holds demands to what is left of their queues' quotas."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import attrs

from gpupoold.api.records.demand import Demand, Quota
from gpupoold.api.records.schedulers import Queue
from gpupoold.policy.demand.reshape import total_requests

Q = TypeVar("Q", bound=Queue)
_DEEPEST = 16  # of a tree of queues, which may have a loop


class Limit(NamedTuple):
    """What is left of one resource, for all who wait there."""

    where: str  # such as "Volcano Queue team"
    resource: str
    left: int


def with_parents(queues: Mapping[str, Q], name: str) -> Iterator[Q]:
    for _ in range(_DEEPEST):
        if not (queue := queues.get(name)):
            return
        yield queue
        name = queue.parent


def within(limits: Sequence[Limit], demand: Demand) -> Demand | None:
    """The demand with what it asks of each limit, or None if it is over one even alone."""
    if not limits:
        return demand
    asked = total_requests(demand.pod_sets) | Counter(demand.min_resources)
    quotas = tuple(
        Quota(f"{resource} in {where}", asked[resource], left)
        for where, resource, left in limits
        if asked[resource]
    )
    if any(each.asked > each.left for each in quotas):
        return None
    return attrs.evolve(demand, quotas=quotas)
