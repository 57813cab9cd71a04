"""What a pool is told of the nodes that it has lost, or may lose, to other pools."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from gpupoold.api.records import Node, Requirement
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.schema.convert import Problem
from gpupoold.policy.actions import NodesLost
from gpupoold.policy.cards import CARDS
from gpupoold.policy.report.conditions import stored_message
from gpupoold.policy.state.pool_inventory import PoolInventory
from gpupoold.policy.state.selection import PRODUCT_KEYS, meets, requirements

_COMPARED = 200  # pools, since each is compared with every other


def lost_nodes(pool: PoolInventory) -> str:
    counts = sorted(Counter(pool.elsewhere.values()).items())
    return "; ".join(f"{n} of the selected nodes belong to {to.described}" for to, n in counts)


class Losses:
    """Announces each change once. A new leader goes on from the status that the last one wrote."""

    def __init__(self) -> None:
        self._told: dict[str, str] = {}  # by the pool's UID

    def news(self, pools: Iterable[PoolInventory]) -> Iterator[NodesLost]:
        before, self._told = self._told, {}
        for pool in pools:
            record = pool.record
            self._told[record.uid] = lost = lost_nodes(pool)
            if lost and lost != before.get(record.uid, stored_message(record, "NodesOwned")):
                meant = all(each.by_precedence for each in pool.elsewhere.values())
                advice = "" if meant else "; raise spec.precedence in the pool that should win"
                yield NodesLost(record, lost + advice, warning=not meant)


def overlaps(pools: Sequence[GPUPool]) -> Iterator[tuple[GPUPool, Problem]]:
    """Warnings for pools that are not in a cluster yet, so that any node may exist."""
    for index, pool in enumerate(pools[:_COMPARED]):
        if key := _contradicted(pool.spec):
            yield pool, Problem("spec.nodeExpressions", f"no node can have all it asks of {key}")
            continue
        for other in pools[:index]:
            if (outcome := _unsettled(pool, other)) and not _contradicted(pool.spec, other.spec):
                same = f"is the same as that of pool {other.name}, which can select the same nodes"
                yield pool, Problem("spec.precedence", f"{same}; {outcome}")
                break


def _unsettled(one: GPUPool, other: GPUPool) -> str:
    """What becomes of a node that both select, if that may not be what their owners meant."""
    ours, theirs = one.spec, other.spec
    if one.namespace != other.namespace or ours.precedence != theirs.precedence:
        return ""
    if ours.resource == theirs.resource:
        return "whichever is older gets them, so raise it in the one that should"
    if ours.workloads.inference == theirs.workloads.inference:
        return ""
    lent = (ours if ours.workloads.inference else theirs).resource
    return f"their {lent} is lent unless the pool that withholds them has a higher one"


def _contradicted(*specs: PoolSpec) -> str:
    """A label of which no value, nor its absence, satisfies all of these pools."""
    by_key = defaultdict[str, list[Requirement]](list)
    for spec in specs:
        for each in requirements(spec):
            by_key[each.key].append(each)
    return next((key for key, asked in by_key.items() if not _possible(key, asked)), "")


def _possible(key: str, asked: list[Requirement]) -> bool:
    values = ["another value", *(value for each in asked for value in each.values)]
    if key in PRODUCT_KEYS:  # two names can be words of one card's, as H100 and 80GB are
        values += [card.product for card in CARDS]
    nodes = (Node("", {}, {} if value is None else {key: value}) for value in (None, *values))
    return any(all(meets(each, node) for each in asked) for node in nodes)
