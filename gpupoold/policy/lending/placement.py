"""Chooses nodes for replicas, and remembers within one plan what it has given away."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

import attrs

from gpupoold.api.records import Borrower
from gpupoold.api.start import Size, Workload
from gpupoold.policy.fit.protected import Protected, is_shut_out
from gpupoold.policy.lending.sizing import Miss, Sizer
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.state.inventory import PoolInventory, PoolNode
from gpupoold.policy.state.ledger import add


@attrs.frozen
class Spot:
    view: PoolInventory
    site: PoolNode
    size: Size


class Placer:
    def __init__(self, snapshot: Snapshot, sizer: Sizer, protected: Protected) -> None:
        self.wake = math.inf
        self._snapshot = snapshot
        self._sizer = sizer
        self._protected = protected
        self._sizes: dict[Hashable, Size | Miss] = {}
        self._kinds: dict[str, list[list[PoolNode]]] = {}
        self._walks: dict[Hashable, tuple[Spot | None, Iterator[Spot]]] = {}
        self._taken: dict[str, dict[str, int]] = defaultdict(dict)  # by node
        self._freed: dict[str, list[Borrower]] = defaultdict(list)  # by node, in this plan
        self._lent = dict.fromkeys(snapshot.inventory.pools, 0)  # GPUs by pool, in this plan
        self._unlent = dict.fromkeys(snapshot.inventory.pools, 0)
        # Borrowers on nodes that have left their pool are in none of its totals, yet count.
        self._strays = Counter[str]()
        for drain in snapshot.ledger.drains.values():
            view = snapshot.inventory.pools.get(drain.borrower.pool)
            if view and drain.borrower.node not in view.sites:
                self._strays[view.pool.name] += drain.borrower.gpus

    def pools(self, workload: Workload) -> list[PoolInventory]:
        """Those that may take a replica now."""
        return [
            view
            for name, view in self._snapshot.inventory.pools.items()
            if workload.pool in (None, name) and not self._snapshot.availability[name].hold
        ]

    def find(self, workload: Workload, *, after_drains: bool = False) -> Spot | None:
        """The best place that is free now, or will be once drains end and tenants are placed."""
        key = (workload.name, workload.revision, after_drains)
        spot, rest = self._walks.get(key) or (None, self._best_first(workload, after_drains))
        # Room only shrinks within a plan, so a place that was passed over need not be seen again.
        if not spot or not self.fits(spot, () if after_drains else None):
            spot = next(
                (
                    each
                    for each in rest
                    if self.fits(each, () if after_drains else None)
                    and self._open(workload, each, now=not after_drains)
                ),
                None,
            )
        self._walks[key] = spot, rest
        return spot

    def in_place_of(self, workload: Workload, borrower: Borrower) -> Spot | None:
        """The borrower's node, if the workload may run there at all."""
        view = self._snapshot.inventory.pools[borrower.pool]
        site = view.sites[borrower.node]
        if (
            workload.pool not in (None, borrower.pool)
            or self._snapshot.availability[borrower.pool].hold
        ):
            return None
        size = self._size(workload, view, site)
        spot = Spot(view, site, size) if isinstance(size, Size) else None
        return spot if spot and not site.resting and self._open(workload, spot, now=True) else None

    def _open(self, workload: Workload, spot: Spot, *, now: bool) -> bool:
        failures = self._snapshot.health.failures(workload, spot.site.info.name)
        if failures and self._snapshot.now < failures.retry_at:
            self.wake = min(self.wake, failures.retry_at)
            return False
        info = spot.site.info
        return not (is_shut_out(info, spot.size.shape) or (now and self._protected.is_wanted(info)))

    def fits(self, spot: Spot, without: Iterable[Borrower] | None) -> bool:
        """With None, now. Otherwise once those borrowers, and all that are draining, have gone."""
        info, resource = spot.site.info, spot.view.pool.spec.resource_name
        gone: list[Borrower] = []
        budget = self._budget(spot.view)
        if without is not None:
            without = list(without)
            gone = [*without, *info.draining.values(), *self._freed.get(info.name, ())]
            budget += spot.view.totals["draining"] + self._unlent[spot.view.pool.name]
            budget += sum(each.gpus for each in without if each.pool == spot.view.pool.name)
        taken = self._taken.get(info.name, {})

        def room(name: str) -> int:
            freed = sum(each.shape.requests.get(name, 0) for each in gone)
            cooling = spot.site.gpus.cooling if name == resource else 0
            return info.unreserved(name) + freed - cooling - taken.get(name, 0)

        return (
            budget >= spot.size.gpus
            and room(resource) >= spot.size.gpus
            and all(room(name) >= n for name, n in spot.size.shape.requests.items())
        )

    def take(self, spot: Spot) -> None:
        add(self._taken[spot.site.info.name], spot.size.shape.requests)
        self._lent[spot.view.pool.name] += spot.size.gpus

    def free(self, borrower: Borrower) -> None:
        self._freed[borrower.node].append(borrower)
        self._unlent[borrower.pool] += borrower.gpus

    def why_not(self, workload: Workload) -> str:
        """Why `find` found nothing."""
        snapshot = self._snapshot
        if not (views := self.pools(workload)):
            holds = [
                f"pool {name}: {availability.hold.message}"
                for name, availability in snapshot.availability.items()
                if availability.hold and workload.pool in (None, name)
            ]
            missing = f"there is no pool {workload.pool}" if workload.pool else "there is no pool"
            return "; ".join(holds[:3]) or missing
        sized = [
            (view, sites, self._size(workload, view, sites[0]))
            for view in views
            for sites in self._sites(view)
            if any(site.gpus.free > self._gpus_taken(view, site) for site in sites)
        ]
        if not sized:
            return "no GPU is free to lend"
        suitable = [(view, sites, size) for view, sites, size in sized if isinstance(size, Size)]
        if not suitable:
            misses = (miss for *_, miss in sized if isinstance(miss, Miss))
            return str(min(misses, key=lambda miss: miss.distance).cause)
        view, sites, size = max(suitable, key=lambda each: self._budget(each[0]) - each[2].gpus)
        if self._budget(view) < size.gpus:
            return f"pool {view.pool.name} may lend only {view.limit} GPUs"
        free = max(site.gpus.free - self._gpus_taken(view, site) for site in sites)
        if free < size.gpus:
            return f"needs {size.gpus} GPUs on one node; no suitable node has more than {free} free"
        if any(self.fits(Spot(view, site, size), None) for site in sites):
            return "a waiting tenant could use the free room, or a replica just failed there"
        return "the nodes with free GPUs lack the CPU, memory or disk for a replica"

    def _gpus_taken(self, view: PoolInventory, site: PoolNode) -> int:
        return self._taken.get(site.info.name, {}).get(view.pool.spec.resource_name, 0)

    def _budget(self, view: PoolInventory) -> int:
        totals = view.totals
        unreserved = totals["free"] + totals["cooling"] - view.pool.spec.capacity.reserve_gpus
        limit = min(view.limit, view.cap - self._strays[view.pool.name])
        under_limit = limit - totals["lent"] - totals["draining"]
        return min(under_limit, unreserved) - self._lent[view.pool.name]

    def _size(self, workload: Workload, view: PoolInventory, site: PoolNode) -> Size | Miss:
        if (key := (workload.name, workload.revision, view, site.hardware)) not in self._sizes:
            assert site.info.node
            self._sizes[key] = self._sizer.size(workload, view.pool, site.info.node)
        return self._sizes[key]

    def _sites(self, view: PoolInventory) -> list[list[PoolNode]]:
        """The pool's nodes with room, by kind of hardware, each kind in the order to fill it."""
        if view.pool.name not in self._kinds:
            kinds = defaultdict(list)
            for site in sorted(view.roomy.values(), key=lambda site: site.order):
                kinds[site.hardware].append(site)
            self._kinds[view.pool.name] = list(kinds.values())
        return self._kinds[view.pool.name]

    def _best_first(self, workload: Workload, after_drains: bool) -> Iterator[Spot]:
        proven = self._snapshot.health.proven.get(workload.model, set())
        streams = []
        for view in self.pools(workload):
            if self._budget(view) <= 0 and not (after_drains and view.totals["draining"]):
                continue
            cache = view.pool.spec.cache
            for sites in self._sites(view):
                if isinstance(size := self._size(workload, view, sites[0]), Size):
                    streams.append(_ranked(view, sites, size, cold=True))
                    if proven and cache.enabled and not cache.claim_name:
                        warm = [site for site in sites if site.info.name in proven]
                        streams.append(_ranked(view, warm, size, cold=False))
        spots = (spot for _, spot in heapq.merge(*streams, key=lambda ranked: ranked[0]))
        if not self._snapshot.health.failures(workload):
            return spots
        # The fault may be the node's, so the next try goes where there have been fewest.
        return iter(sorted(spots, key=lambda spot: self._failures_at(workload, spot)))

    def _failures_at(self, workload: Workload, spot: Spot) -> int:
        failures = self._snapshot.health.failures(workload, spot.site.info.name)
        return failures.count if failures else 0


def _ranked(
    view: PoolInventory, sites: list[PoolNode], size: Size, *, cold: bool
) -> Iterator[tuple[tuple[object, ...], Spot]]:
    # 1. Nodes without tenants: small tenants then land beside other tenants.
    # 2. The fewest and smallest cards.
    # 3. Nodes already begun, so that whole nodes stay whole.
    # 4. Nodes that have the weights.
    for site in sites:
        if site.gpus.free + site.gpus.draining >= size.gpus:
            shared, untouched, *rest = site.order
            yield (shared, size.rank, untouched, cold, *rest), Spot(view, site, size)
