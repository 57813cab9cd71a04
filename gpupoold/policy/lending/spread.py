"""Keeps a workload's replicas on two nodes, so that one job cannot take them all.

Two and no more: each further node that a workload touches is one that is no longer whole.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from itertools import chain

from gpupoold.api.records import Borrower


def only_node(nodes: Counter[str], without: Borrower | None = None) -> str:
    """The node that has all of a workload's replicas, or all but that one. Empty if none has."""
    if len(nodes) > 2:
        return ""
    left = [name for name, count in nodes.items() if count > bool(without and without.node == name)]
    return left[0] if len(left) == 1 else ""


def sparing_two_nodes(
    order: list[Borrower], rank: Callable[[Borrower], Hashable] = lambda each: each.ready
) -> list[Borrower]:
    """Those victims, reordered so that the last two of each workload are on different nodes,
    or else on different cards.

    Only a workload's own replicas change places, and only with those of the same `rank`.
    """
    order, places = list(order), defaultdict[str, list[int]](list)
    for index, each in enumerate(order):
        places[each.workload].append(index)
    for *earlier, last in places.values():
        node, claim = order[last].node, order[last].claim
        elsewhere = (i for i in reversed(earlier) if order[i].node != node)
        beside = (i for i in reversed(earlier) if order[i].claim != claim)
        apart = next(chain(elsewhere, beside), None)
        if apart is not None and rank(order[apart]) == rank(order[place := earlier[-1]]):
            order[apart], order[place] = order[place], order[apart]
    return order
