"""Chooses nodes for replicas, and remembers within one plan what it has given away."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from functools import reduce
from itertools import islice
from typing import NamedTuple

from gpupoold.api.records import Borrower, gpus_of
from gpupoold.api.start import Size, Start, Workload
from gpupoold.policy.fit.protected import Protected, is_shut_out
from gpupoold.policy.lending.node_filter import NodeFilter
from gpupoold.policy.lending.shared_cards import SharedCard, SharedCards, fullest_first
from gpupoold.policy.lending.sizing import Miss
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.reclaim.victims import Shortage
from gpupoold.policy.state.pool_inventory import PoolInventory, PoolNode


class Candidate(NamedTuple):
    """A node on which a replica could run, room aside."""

    pool: PoolInventory
    node: PoolNode
    size: Size
    card: SharedCard | None = None  # that it joins; without one, it takes GPUs of its own

    @property
    def awaits_turn(self) -> bool:
        return bool(self.card and self.card.starting)

    def start(self, snapshot: Snapshot, workload: Workload, suffix: str) -> Start:
        pool, node, size, card = self
        name = f"{workload.name[:52].rstrip('.-')}-{suffix}"
        closes_at = snapshot.availability[pool.name].closes_at
        rank = snapshot.priorities.of_borrower(workload.qos, beside_tenant=node.gpus.tenant > 0)
        ours, joins = snapshot.borrower_settings, card.claim if card else ""
        return Start(
            name,
            workload,
            pool.record,
            node.name,
            size,
            closes_at,
            rank,
            joins=joins,
            settings=ours,
        )


class Placer:
    def __init__(self, snapshot: Snapshot, protected: Protected) -> None:
        self.wake = math.inf  # when a node that was passed over after a failure may be tried again
        self._snapshot = snapshot
        self._protected = protected
        self._filter = NodeFilter(snapshot.ledger)
        self._sizes: dict[Hashable, Size | Miss] = {}
        self._kinds: dict[str, list[list[PoolNode]]] = {}
        self._searches: dict[Hashable, tuple[Candidate | None, Iterator[Candidate]]] = {}
        # What this plan has given and freed: resources by node, and GPUs by pool.
        self._taken = defaultdict[str, Counter[str]](Counter)
        self._freed = defaultdict[str, Counter[str]](Counter)
        self._lent, self._unlent = Counter[str](), Counter[str]()
        self._cards = SharedCards(snapshot)
        # Of each search: the cards that may still do, and how many it has looked at.
        self._joinable: dict[Hashable, tuple[deque[Candidate], int]] = {}
        strays, stuck = (defaultdict[str, list[Borrower]](list) for _ in range(2))
        for drain in snapshot.ledger.drains.values():
            borrower = drain.borrower
            if (pool := snapshot.pools.get(borrower.pool)) and borrower.node not in pool.nodes:
                strays[pool.name].append(borrower)
            elif drain.stuck and borrower.claim not in self._cards.by_claim:
                stuck[borrower.pool].append(borrower)
        self._strays = Counter({name: gpus_of(each) for name, each in strays.items()})
        self._stuck = Counter({name: gpus_of(each) for name, each in stuck.items()})
        self._nowhere = set[Hashable]()  # searches without one borrower that found nothing

    def find(
        self,
        workload: Workload,
        *,
        after_drains: bool = False,
        apart_from: str = "",
        off_card: str = "",
    ) -> Candidate | None:
        """The best place that is free now, or will be once drains end and tenants are placed.

        With `apart_from`, it is on another node than that one. `off_card` is a claim to avoid.
        """

        def has_room(candidate: Candidate) -> bool:
            return self.shortage(candidate, after_drains=after_drains).is_met()

        def is_apart(candidate: Candidate) -> bool:
            if candidate.card and candidate.card.claim == off_card:
                return False
            if not (apart_from or off_card):
                return True
            # A second node or card is not worth a replica that is likely to fail there.
            failures = self._snapshot.health.failures(workload, candidate.node.name)
            suspect = failures and self._snapshot.now < failures.displace_at
            return candidate.node.name != apart_from and not suspect

        key = (workload.name, workload.revision, after_drains, apart_from, off_card)
        if workload.spec.shares_card:
            places, seen = self._joinable.get(key, (deque(), 0))
            added = islice(self._cards.by_claim.values(), seen, None)
            places += filter(is_apart, self._on_cards(workload, added, after_drains))
            self._joinable[key] = places, len(self._cards.by_claim)
            while places:
                if has_room(places[0]) and self._is_usable(workload, places[0], after_drains):
                    return places[0]
                places.popleft()
        if key not in self._searches:
            self._searches[key] = None, filter(is_apart, self._best_first(workload, after_drains))
        best, rest = self._searches[key]
        # Room only shrinks within a plan, so a place that was passed over need not be seen again.
        if not best or not has_room(best):
            usable = (c for c in rest if has_room(c) and self._is_usable(workload, c, after_drains))
            best = next(usable, None)
        self._searches[key] = best, rest
        return best

    def find_beside(
        self,
        workload: Workload,
        crowded: str,
        *,
        after_drains: bool = False,
        replacing: Borrower | None = None,
    ) -> Candidate | None:
        """The same, and if possible not on the node or the card that has all the other replicas."""
        card = self._cards.only_card(workload.name, replacing) if crowded else ""
        for node, claim in dict.fromkeys([(crowded, ""), ("", card), ("", "")]):
            if found := self.find(
                workload, after_drains=after_drains, apart_from=node, off_card=claim
            ):
                return found
        return None

    def find_without(self, workload: Workload, borrower: Borrower) -> Candidate | None:
        """A free place that the pool's limits will allow once that borrower has gone."""
        node = self._snapshot.pools[borrower.pool].nodes[borrower.node]
        stays_lent = self._cards.holders[borrower.claim] > 1
        freed = 0 if node.resting or node.hold or stays_lent else borrower.gpus
        if (key := (workload.name, workload.revision, borrower.pool, freed)) in self._nowhere:
            return None
        self._lent[borrower.pool] -= freed
        try:
            for each in self._best_first(workload, False):
                has_room = self.shortage(each, after_drains=False).is_met()
                if has_room and self._is_usable(workload, each, False):
                    return each
        finally:
            self._lent[borrower.pool] += freed
        self._nowhere.add(key)
        return None

    def in_place_of(self, workload: Workload, borrower: Borrower) -> Candidate | None:
        """The borrower's shared card or else its node, if the workload may run there at all."""
        pool = self._snapshot.pools[borrower.pool]
        node = pool.nodes[borrower.node]
        if node.resting or node.hold or not self._lends_to(workload, pool):
            return None
        if self._snapshot.too_late(workload, pool.name, after=borrower.grace):
            return None
        if not isinstance(size := self._size(workload, pool, node), Size):
            return None
        card = self._cards.by_claim.get(borrower.claim)
        joins = card and size.share and card.is_open_to(size.share)
        candidate = Candidate(pool, node, size, card if joins else None)
        return candidate if self._is_usable(workload, candidate, False) else None

    def rank_without(self, borrower: Borrower, gpus: int) -> tuple[object, ...]:
        """How its node would rank with so many GPUs fewer lent, and once its drains have ended."""
        node = self._snapshot.pools[borrower.pool].nodes[borrower.node]
        change = (
            self._taken[node.name][node.resource] - self._freed[node.name][node.resource] - gpus
        )
        room = node.gpus.free + node.gpus.draining - change
        return node.gpus.tenant > 0, node.gpus.lent + change <= 0, room, node.name

    def shortage(self, candidate: Candidate, *, after_drains: bool) -> Shortage:
        """What a replica lacks there, on the node, on its card or under the pool's limits."""
        pool, node, size, card = candidate
        taken, freed = self._taken[node.name], self._freed[node.name]
        missing = {}
        for name, amount in size.shape.requests.items():
            room = node.lendable(name, after_drains=after_drains) + freed[name] * after_drains
            missing[name] = amount + taken[name] - room
        if card and size.share:
            missing[node.resource] = 0 if card.replicas else 1
            missing |= card.lacks(size.share, after_drains)
        else:
            over_limit = size.gpus - self._lendable(pool, after_drains)
            missing[node.resource] = max(missing[node.resource], over_limit)
        return Shortage(missing, self._cards.holders)

    def take(self, workload: Workload, candidate: Candidate) -> None:
        pool, node, size, card = candidate
        gpus = size.gpus
        if size.share:
            gpus *= self._cards.take(card, workload.name, size.share, pool.name, node.name)
        self._taken[node.name].update({**size.shape.requests, node.resource: gpus})
        self._lent[pool.name] += gpus

    def free(self, borrower: Borrower) -> None:
        gpus = borrower.gpus if not borrower.share or self._cards.free(borrower) else 0
        self._freed[borrower.node].update({**borrower.shape.requests, borrower.resource: gpus})
        self._unlent[borrower.pool] += gpus

    def holders(self, claim: str) -> int:
        """How many borrowers must yet leave that shared card to free it."""
        return self._cards.holders[claim]

    def why_not(self, workload: Workload) -> Cause:
        """Why `find` found nothing."""
        cause, pools = self._why_no_gpu(workload), self._open_pools(workload)
        if not (workload.spec.shares_card and pools):
            return cause
        if not any(pool.spec.device_class_name for pool in pools):
            return Why.NEEDS_DRA(workload.spec.isolation)
        for place in self._on_cards(workload, self._cards.by_claim.values(), True):
            if not self._filter.objection(workload, place.pool, place.node, place.size):
                has_room = self.shortage(place, after_drains=True).is_met()
                return Why.ROOM_WITHHELD() if has_room else Why.NO_CPU_OR_MEMORY()
        is_full = cause.why in (Why.NO_FREE_GPU, Why.POOL_AT_LIMIT)
        return Why.CARDS_FULL(cause, workload.spec.isolation) if is_full else cause

    def _why_no_gpu(self, workload: Workload) -> Cause:
        if not (pools := self._open_pools(workload)):
            blocked = [
                Why.POOL_BLOCKED(name, self._snapshot.blocked(workload, name))
                for name in self._snapshot.pools
                if workload.pool in (None, name)
            ]
            missing = Why.NO_SUCH_POOL(workload.pool) if workload.pool else Why.NO_POOL()
            return reduce(Why.BOTH, blocked[:3]) if blocked else missing
        sized = [
            (pool, nodes, self._size(workload, pool, nodes[0]))
            for pool in pools
            for nodes in self._by_hardware(pool)
            if any(self._still_free(node) > 0 for node in nodes)
        ]
        if not sized:
            return Why.NO_FREE_GPU()
        suitable = [(pool, nodes, size) for pool, nodes, size in sized if isinstance(size, Size)]
        if not suitable:
            misses = (miss for *_, miss in sized if isinstance(miss, Miss))
            return min(misses, key=lambda miss: miss.distance).cause
        if isinstance(narrowed := self._filter.narrow(workload, suitable, self._still_free), Cause):
            return narrowed
        pool, nodes, size = max(narrowed, key=lambda each: self._lendable(each[0]) - each[2].gpus)
        if self._lendable(pool) < size.gpus:
            return Why.POOL_AT_LIMIT(pool.name, pool.limit)
        if (free := max(map(self._still_free, nodes))) < size.gpus:
            return Why.FRAGMENTED(size.gpus, free)
        lacks = (self.shortage(Candidate(pool, node, size), after_drains=False) for node in nodes)
        return Why.ROOM_WITHHELD() if any(map(Shortage.is_met, lacks)) else Why.NO_CPU_OR_MEMORY()

    def _lends_to(self, workload: Workload, pool: PoolInventory) -> bool:
        blocked = self._snapshot.blocked(workload, pool.name)
        return workload.pool in (None, pool.name) and not blocked

    def _open_pools(self, workload: Workload) -> list[PoolInventory]:
        return [pool for pool in self._snapshot.pools.values() if self._lends_to(workload, pool)]

    def _is_usable(self, workload: Workload, candidate: Candidate, after_drains: bool) -> bool:
        """Whether no recent failure and no waiting tenant keeps the replica off the node."""
        if self._filter.objection(workload, candidate.pool, candidate.node, candidate.size):
            return False
        info = candidate.node.info
        failures = self._snapshot.health.failures(workload, info.name)
        if failures and self._snapshot.now < failures.retry_at:
            self.wake = min(self.wake, failures.retry_at)
            return False
        if is_shut_out(info, candidate.size.shape):
            return False
        return after_drains or not self._protected.is_wanted(info)

    def _still_free(self, node: PoolNode) -> int:
        return node.gpus.free - self._taken[node.name][node.resource]

    def _lendable(self, pool: PoolInventory, after_drains: bool = False) -> int:
        lendable = pool.lendable(after_drains=after_drains, strays=self._strays[pool.name])
        freed = self._unlent[pool.name] - self._stuck[pool.name]
        return lendable - self._lent[pool.name] + freed * after_drains

    def _size(self, workload: Workload, pool: PoolInventory, node: PoolNode) -> Size | Miss:
        if (key := (workload.name, workload.revision, pool, node.hardware)) not in self._sizes:
            self._sizes[key] = self._snapshot.sizer.size(workload, pool.record, node.record)
        return self._sizes[key]

    def _by_hardware(self, pool: PoolInventory) -> list[list[PoolNode]]:
        """The pool's nodes with room: a list for each kind of hardware, in the order to fill it."""
        if pool.name not in self._kinds:
            kinds = defaultdict(list)
            for node in sorted(pool.with_room.values(), key=_rank):
                kinds[node.hardware].append(node)
            self._kinds[pool.name] = list(kinds.values())
        return self._kinds[pool.name]

    def _on_cards(
        self, workload: Workload, cards: Iterable[SharedCard], after_drains: bool
    ) -> Iterator[Candidate]:
        """Those of the cards that have room for a replica."""
        least = (workload.spec.vram_limit or 0) >> 20
        cards = fullest_first(each for each in cards if each.after_drains.vram > least)
        pools = {pool.name: pool for pool in self._open_pools(workload)} if cards else {}
        for card in cards:
            node = pool.nodes.get(card.node) if (pool := pools.get(card.pool)) else None
            if pool and node and not (node.skip or node.resting or node.hold):
                size = self._size(workload, pool, node)
                if (
                    isinstance(size, Size)
                    and size.share
                    and card.room_for(size.share, after_drains)
                ):
                    yield Candidate(pool, node, size, card)

    def _best_first(self, workload: Workload, after_drains: bool) -> Iterator[Candidate]:
        health = self._snapshot.health
        streams = []
        for pool in self._open_pools(workload):
            later = after_drains and (pool.gpus.draining or pool.in_doubt)
            if self._lendable(pool) <= 0 and not later:
                continue
            for nodes in self._by_hardware(pool):
                if isinstance(size := self._size(workload, pool, nodes[0]), Size):
                    streams.append(_ranked(pool, nodes, size, cold=True))
                    if warm := health.warm.preferred(workload, pool.record, size):
                        cached = [node for node in nodes if node.name in warm]
                        streams.append(_ranked(pool, cached, size, cold=False))
        candidates = (each for _, each in heapq.merge(*streams, key=lambda ranked: ranked[0]))
        if not health.failures(workload):
            return candidates

        def failures_on(candidate: Candidate) -> int:
            failures = health.failures(workload, candidate.node.name)
            return failures.times if failures else 0

        # The fault may be the node's, so the next try goes where there have been fewest.
        return iter(sorted(candidates, key=failures_on))


def _rank(node: PoolNode, size: tuple[float, ...] = (), cold: bool = True) -> tuple[object, ...]:
    # 1. Nodes without tenants: small tenants then land beside other tenants.
    # 2. The fewest and smallest cards.
    # 3. Nodes that already have borrowers, so that whole nodes stay whole.
    # 4. Nodes that have the weights.
    # 5. The tightest fit.
    return node.gpus.tenant > 0, size, not node.gpus.lent, cold, node.gpus.free, node.name


def _ranked(
    pool: PoolInventory, nodes: list[PoolNode], size: Size, *, cold: bool
) -> Iterator[tuple[tuple[object, ...], Candidate]]:
    for node in nodes:
        if node.gpus.free + node.gpus.draining >= size.gpus:
            yield _rank(node, size.rank, cold), Candidate(pool, node, size)
