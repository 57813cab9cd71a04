"""The nodes to leave unlent because kube-scheduler, when it preempts, looks at only a sample.

It stops once it has found enough nodes on which preemption would help, and takes the cheapest of
those. If none of them has only borrowers to lose, it evicts a tenant. That is likely only when
many nodes have tenants to evict and few have the idle GPUs, so those few are not lent: a pod that
fits on free GPUs preempts nobody.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gpupoold.api.records import Toleration
from gpupoold.api.resources.pool import PoolSpec
from gpupoold.policy.deadlines import Deadlines
from gpupoold.policy.indexes import tally
from gpupoold.policy.instance_types import INSTANCE_TYPE
from gpupoold.policy.selectors import untolerated
from gpupoold.policy.state.flaps import Flaps
from gpupoold.policy.state.ledger import MAX_GPUS, Ledger
from gpupoold.policy.state.node_info import NodeInfo

SAMPLE = 100  # the fewest nodes that kube-scheduler collects: its minCandidateNodesAbsolute
_RISK = 0.001  # that a sample has none of the idle nodes
_BURST = 4  # pods that may be placed before a drain could free their room
_MARGIN = 4  # nodes, so that a count that wavers costs no drains

_Kind = tuple[str, str | None]  # a resource, and a card or None for any


class _Counted(NamedTuple):
    """One resource of one node."""

    card: str
    idle: int
    reach: int  # idle, or held by tenants that a higher priority can evict
    sizes: frozenset[int]  # of its tenants
    kept: bool  # for a waiting tenant


class _Nodes:
    """Those that one node selector might leave a tenant: all of one card, or all of any."""

    def __init__(self) -> None:
        self.by_idle = defaultdict[int, set[str]](set)
        self.risky = list[int]()  # the sizes of pod for which a sample could miss the idle nodes
        self.unlent = set[str]()
        self._spans = Counter[tuple[int, int]]()
        self._sizes = Counter[int]()

    def count(self, name: str, node: _Counted, sign: int) -> None:
        tally(self._spans, (node.idle, node.reach), sign)
        for size in node.sizes:
            tally(self._sizes, size, sign)
        self.by_idle[node.idle].symmetric_difference_update((name,))
        if not self.by_idle[node.idle]:
            del self.by_idle[node.idle]

    @property
    def evictable(self) -> int:
        return sum(count for (idle, reach), count in self._spans.items() if idle < reach)

    def sizes(self) -> list[int]:
        """The GPUs that the next pod may ask for, as far as any node has them idle."""
        most = max(self.by_idle, default=0)
        usual = (1 << power for power in range(most.bit_length()))
        seen = (*self._sizes, *self.risky)  # a size that was risky may well be asked for again
        return sorted({*usual, *(size for size in seen if size <= most)})

    def at_risk(self, size: int, percentage: int) -> bool:
        margin = _MARGIN * (size in self.risky)
        evictable = sum(n for (idle, reach), n in self._spans.items() if idle < size <= reach)
        idle = sum(len(names) for gpus, names in self.by_idle.items() if gpus >= size)
        return miss_chance(evictable + margin, max(1, idle - _BURST - margin), percentage) > _RISK


def miss_chance(evictable: int, idle: int, percentage: int) -> float:
    """At most: that a sample of both kinds of node has only those with tenants to evict."""
    candidates = evictable + idle
    sample = max(SAMPLE, candidates * percentage // 100)
    return (1 - sample / candidates) ** idle if evictable >= sample else 0


class Sampling:
    """Follows the ledger, and counts a node again only when it has changed."""

    def __init__(self, ledger: Ledger, flaps: Flaps) -> None:
        self.unlent = frozenset[tuple[str, str]]()  # nodes, each with a resource
        self.percentage = 100  # of the nodes, that a sample has at least
        self._ledger, self._flaps = ledger, flaps
        self._deadlines = Deadlines[str]()  # when a node's fault has lasted too long to ignore
        self._changed = ledger.subscribe()
        self._highest = 0
        self._tolerations: dict[str, set[Toleration]] = {}  # by each resource that is lent
        self._counted: dict[tuple[str, str], _Counted] = {}
        self._kinds = defaultdict[_Kind, _Nodes](_Nodes)
        self._undecided = set[_Kind]()

    def configure(self, pools: Collection[PoolSpec], highest_priority: int) -> None:
        tolerations: dict[str, set[Toleration]] = {}
        for pool in pools:
            tolerations.setdefault(pool.resource, set()).update(pool.borrower_tolerations)
        percentage = min((p.preemption.min_candidate_nodes_percentage for p in pools), default=100)
        new = tolerations, percentage, highest_priority
        if new != (self._tolerations, self.percentage, self._highest):
            self._tolerations, self.percentage, self._highest = new
            self._changed.update(self._ledger.nodes)

    def start_over(self, nodes: Iterable[str]) -> None:
        """Counts those nodes again, and forgets what was decided from the counts so far."""
        self._changed.update(nodes)
        self._undecided.update(self._kinds)
        for each in self._kinds.values():
            each.risky, each.unlent = [], set()

    @property
    def is_possible(self) -> bool:
        """Whether enough nodes have tenants to evict that a sample could hold no other."""
        return any(nodes.evictable >= SAMPLE for nodes in self._kinds.values())

    def refresh(self, now: float, most: int | None = None) -> bool:
        """Counts up to `most` of the nodes that changed, and says whether that was all."""
        self._changed.update(self._deadlines.due(now))
        for _ in range(min(len(self._changed), most or len(self._changed))):
            self._recount(self._changed.pop(), now)
        if self._undecided and not self._changed:
            self._decide()
        return not self._changed

    def _recount(self, name: str, now: float) -> None:
        info = self._ledger.nodes.get(name)
        for resource in self._ledger.gpu_resources:
            old, new = self._counted.pop((name, resource), None), self._count(info, resource, now)
            if new:
                self._counted[name, resource] = new
            for node, sign in ((old, -1), (new, 1)):
                if node and old != new:
                    for kind in ((resource, node.card), (resource, None)):
                        self._kinds[kind].count(name, node, sign)
                        self._undecided.add(kind)

    def _count(self, info: NodeInfo | None, resource: str, now: float) -> _Counted | None:
        if not (info and info.node) or resource not in self._tolerations or self.percentage == 100:
            return None
        if (node := self._flaps.as_before(info.node, now)) is not info.node:
            self._deadlines.set(
                node.name, self._flaps.standing(node.name, resource, now).changes_at
            )
        if not 0 < (allocatable := node.allocatable.get(resource, 0)) <= MAX_GPUS:
            return None
        held = [
            (gpus, tenant.priority)
            for tenant in info.tenants.values()
            if (gpus := tenant.shape.requests.get(resource))
        ]
        reach = allocatable - sum(gpus for gpus, priority in held if priority >= self._highest)
        idle = max(0, allocatable - sum(gpus for gpus, _ in held))
        if untolerated(node, self._tolerations[resource]):
            idle = reach = 0  # no tenant is known to go there
        card = node.labels.get(f"{resource}.product") or node.labels.get(INSTANCE_TYPE, "")
        waiting = (pods for each in info.reservations.values() for pods in each.pod_sets)
        kept = any(resource in pods.shape.requests for pods in waiting)
        return _Counted(card, idle, reach, frozenset(gpus for gpus, _ in held), kept)

    def _decide(self) -> None:
        while self._undecided:
            nodes = self._kinds[kind := self._undecided.pop()]
            nodes.risky = [size for size in nodes.sizes() if nodes.at_risk(size, self.percentage)]
            nodes.unlent = set(self._to_leave(nodes, kind[0])) if nodes.risky else set()
            if not nodes.by_idle:
                del self._kinds[kind]
        self.unlent = frozenset(
            (name, resource) for (resource, _), each in self._kinds.items() for name in each.unlent
        )

    def _to_leave(self, nodes: _Nodes, resource: str) -> Iterator[str]:
        sizes, smallest = nodes.sizes(), nodes.risky[0]
        last = [name for idle, names in nodes.by_idle.items() if idle >= smallest for name in names]
        yield from last
        if all(self._counted[name, resource].kept for name in last):
            return  # they only pass from one tenant to the next
        # Were those the only free GPUs, every small tenant would break up one of them.
        for size in sizes[: sizes.index(smallest)]:
            names = nodes.by_idle[min(idle for idle in nodes.by_idle if idle >= size)]
            yield min(names & nodes.unlent or names, key=self._cost)

    def _cost(self, name: str) -> tuple[int, str]:
        return len(self._ledger.nodes[name].live), name
