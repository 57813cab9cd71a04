"""The nodes that replicas are likely to get, by asking placement as if their pools were open."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import attrs

from gpupoold.api.resources.pool import Capacity
from gpupoold.api.start import Size, Workload
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.lending.availability import Availability
from gpupoold.policy.lending.desired import Wanted
from gpupoold.policy.lending.placement import Placer
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.lending.spread import only_node
from gpupoold.policy.state.node_info import NodeInfo
from gpupoold.policy.state.pool_inventory import GPUs, PoolInventory, PoolNode

# A forecast holds up the event loop, and no lead time is enough for more than this.
_MOST_REPLICAS, _MOST_BUSY_NODES = 1024, 256


class Likely(NamedTuple):
    workload: Workload
    pool: str
    node: str
    size: Size


def expected_replicas(wanted: Wanted) -> int:
    """A hub gives a cluster no share of a workload while its pools are closed."""
    return max(wanted.replicas, wanted.total)


def expected_revision(snapshot: Snapshot, wanted: Wanted) -> Workload:
    """The one that most of its replicas will run."""
    workload = wanted.workload
    held = workload.enabled_replicas is not None or snapshot.health.failures(workload)
    return wanted.stable if wanted.stable and held else workload


def likely_places(snapshot: Snapshot, opening: Collection[str]) -> list[Likely]:
    """One for each replica: first on GPUs that are idle now, then where tenants may have gone."""
    missing = Counter({name: expected_replicas(w) for name, w in snapshot.desired.wanted.items()})
    nodes = defaultdict[str, Counter[str]](Counter)  # of each workload's replicas
    for each in snapshot.ledger.live.values():
        missing[each.workload] -= 1
        nodes[each.workload][each.node] += 1
    pools = {name: snapshot.pools[name] for name in opening}
    places = list(_place(snapshot, pools, missing, nodes, _MOST_REPLICAS))
    if most := min((+missing).total(), _MOST_REPLICAS - len(places)):
        vacated = {name: _vacated(pool, places) for name, pool in pools.items()}
        places += _place(snapshot, vacated, missing, nodes, most)
    return places


def _place(
    snapshot: Snapshot,
    pools: dict[str, PoolInventory],
    missing: Counter[str],
    nodes: defaultdict[str, Counter[str]],
    most: int,
) -> Iterator[Likely]:
    """Takes turns as a plan does: the highest QoS first, and within it the fewest GPUs."""
    opened = attrs.evolve(snapshot, pools=pools, availability=dict.fromkeys(pools, Availability()))
    placer, wanted = Placer(opened, Protected()), snapshot.desired.wanted
    turns = sorted((-wanted[name].workload.qos.priority, 0.0, name) for name in +missing)
    while turns and most:
        rank, gpus, name = heapq.heappop(turns)
        workload = expected_revision(snapshot, wanted[name])
        if place := placer.find_beside(workload, only_node(nodes[name])):
            placer.take(workload, place)
            nodes[name][place.node.name] += 1
            missing[name], most = missing[name] - 1, most - 1
            yield Likely(workload, place.pool.name, place.node.name, place.size)
            if missing[name]:
                heapq.heappush(turns, (rank, gpus + place.size.fraction, name))


def _vacated(pool: PoolInventory, places: list[Likely]) -> PoolInventory:
    """The pool's other nodes without their tenants, and what its limits would then leave."""
    taken, kinds = {each.node for each in places}, defaultdict[Hashable, list[PoolNode]](list)
    usable = 0
    for node in pool.nodes.values():
        if not (node.skip or node.resting or node.hold):
            usable += node.allocatable
            if node.name not in taken:
                kinds[node.hardware].append(node)
    limit = min(pool.cap, usable - pool.spec.capacity.reserve_gpus)
    left = limit - math.ceil(sum(each.size.fraction for each in places if each.pool == pool.name))
    spec = attrs.evolve(pool.spec, capacity=Capacity(max_gpus=max(0, left)))
    vacated = PoolInventory(attrs.evolve(pool.record, spec=spec))
    for nodes in kinds.values():
        # Of too many, those that tenants have nearly left.
        for node in heapq.nsmallest(_MOST_BUSY_NODES // len(kinds) + 1, nodes, key=_busyness):
            empty = NodeInfo(node.name, node.record, spare=dict(node.record.allocatable))
            gpus = GPUs(free=node.allocatable)
            vacated.add(attrs.evolve(node, info=empty, gpus=gpus, cooling={}))
    return vacated


def _busyness(node: PoolNode) -> tuple[int, str]:
    return node.gpus.tenant, node.name
