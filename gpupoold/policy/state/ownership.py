"""Which pool gets a node that several select."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpupoold.api.records import Node
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.policy.state.selection import unmet


class Rival(NamedTuple):
    """A pool that has a node which another one selects."""

    pool: str
    described: str  # with why it has the node, to follow "belongs to"
    by_precedence: bool = False


class Claim(NamedTuple):
    pool: GPUPool
    owns: bool
    rival: Rival | None  # an owner has one if it meant to withhold what the rival lends


def precedence(pool: GPUPool) -> float:
    """An invalid pool keeps its nodes, unlent, unless it cannot be told which they are."""
    return -math.inf if pool.selection_invalid else pool.spec.precedence


def rank(pool: GPUPool) -> tuple[float, float, str]:
    return -precedence(pool), pool.created, pool.name


def claims(ranked: Sequence[GPUPool], node: Node) -> Iterator[Claim]:
    """One for each pool that selects the node.

    The highest precedence takes all of the node, so that a pool withholds it whatever resource
    its cards are offered as. Among equals, the oldest pool of each resource has that resource.
    """
    matching = [pool for pool in ranked if not unmet(pool.spec, node)]
    served = [pool for pool in matching if pool.spec.resource in node.allocatable]
    selecting = [
        pool
        for pool in matching
        if pool.spec.resource in node.allocatable
        # A node that a selector names is listed even with no GPU, so status can say why.
        or _names_nodes(pool.spec)
        or (served and not _lends(pool) and precedence(pool) > precedence(served[-1]))
    ]
    owners: dict[str, GPUPool] = {}
    for pool in selecting:
        if precedence(pool) == precedence(selecting[0]):
            owners.setdefault(pool.spec.resource, pool)
    lenders = [p for resource, p in owners.items() if _lends(p) and resource in node.allocatable]
    for pool in selecting:
        if (owner := owners.get(pool.spec.resource, selecting[0])) is not pool:
            yield Claim(pool, False, _winner(owner, pool))
        else:
            yield Claim(pool, True, _sharer(lenders[0]) if lenders and not _lends(pool) else None)


def _names_nodes(spec: PoolSpec) -> bool:
    """Leaving some nodes out does not name all the others, most of which have no GPU."""
    operators = {each.operator for each in spec.node_expressions}
    return bool(spec.node_selector or operators & {"In", "Exists"})


def _lends(pool: GPUPool) -> bool:
    return pool.spec.workloads.inference


def _winner(owner: GPUPool, loser: GPUPool) -> Rival:
    if loser.selection_invalid:
        return Rival(owner.name, f"pool {owner.name}, while this one is invalid")
    if precedence(owner) > precedence(loser):
        return Rival(owner.name, f"pool {owner.name}, of higher precedence", by_precedence=True)
    return Rival(owner.name, f"the older pool {owner.name}")


def _sharer(pool: GPUPool) -> Rival:
    return Rival(pool.name, f"pool {pool.name} too, which lends {pool.spec.resource}")
