"""GPUs by state, as they are reported.

Limits count a start as lent from the moment it is planned. But its GPUs are `pending` until its pod
is bound, and that pod may be gated, ignored by its scheduler, or never created.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from gpupoold.api.records import gpus_of
from gpupoold.policy.state.ledger import Ledger
from gpupoold.policy.state.pool_inventory import GPUs, PoolInventory, PoolNode


def nodes_with_pending(ledger: Ledger) -> set[str]:
    return {borrower.node for borrower in ledger.unbound()}


def pool_gpus(pool: PoolInventory, nodes: Collection[str]) -> dict[str, int]:
    """`nodes` include all that have a pending borrower."""
    return _states(pool.gpus, (pool.nodes[name] for name in nodes if name in pool.nodes))


def node_gpus(node: PoolNode) -> dict[str, int]:
    return _states(node.gpus, [node])


def held(gpus: dict[str, int]) -> int:
    """What a status calls lent."""
    return gpus["lent"] + gpus["draining"]


def serving(ledger: Ledger) -> Counter[str]:
    """The GPUs of borrowers that are ready and not draining, by pool."""
    gpus, sharing = ledger.replicas.serving.copy(), ledger.replicas.sharing.values()
    for each in {each.claim: each for each in sharing if each.ready}.values():
        gpus[each.pool] += each.gpus
    return gpus


def _states(gpus: GPUs, nodes: Iterable[PoolNode]) -> dict[str, int]:
    states = gpus._asdict() | {"pending": 0}
    for node in nodes:
        info = node.info
        everyone = *info.live.values(), *info.draining.values(), *info.stuck.values()
        bound = {each.claim for each in everyone if each.bound}
        pending = [b for b in everyone if b.claim not in bound and b.resource == node.resource]
        total, lent = gpus_of(pending), gpus_of(b for b in pending if b.name in info.live)
        states["lent"] -= lent
        states["draining"] -= total - lent
        states["pending"] += total
    return states
