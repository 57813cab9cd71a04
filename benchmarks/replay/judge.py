"""Judges a replay from what the API server showed of its pods, sharing no code with the policy."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence

import attrs

Size = tuple[int, int, int]  # GPUs, millicores, MiB
Rooms = dict[str, Size]
NEVER = math.inf


@attrs.define
class Life:
    """When the watch showed each step of one pod."""

    name: str
    borrower: bool
    size: Size
    created: float
    node: str = ""
    bound: float = NEVER
    ready: float = NEVER
    deleting: float = NEVER
    gone: float = NEVER
    drained_by: str = ""  # the user of the first delete
    nominations: dict[str, float] = attrs.Factory(dict)  # when it first had each node

    def waits(self, at: float) -> bool:
        return self.created <= at < min(self.bound, self.gone)

    def holds(self, at: float) -> bool:
        return self.bound <= at < self.gone

    def stays(self, at: float) -> bool:
        return self.bound <= at < min(self.deleting, self.gone)


class Judge:
    def __init__(self, nodes: Rooms, lives: Iterable[Life], start: float, end: float) -> None:
        """Shares are of the time from `start` to `end`. Waits may run past it."""
        lives = list(lives)
        self.nodes, self.start, self.end = nodes, start, end
        self.tenants = [life for life in lives if not life.borrower]
        self.borrowers = [life for life in lives if life.borrower]
        self.drains = [b for b in self.borrowers if b.bound < b.deleting < NEVER]
        self.evictions = [t for t in self.tenants if t.drained_by == "scheduler"]
        self._held: dict[int, Rooms] = {}
        ends = (step for t in self.tenants for step in (t.bound, t.gone))
        self._tenant_moments = sorted({step for step in ends if step < NEVER})
        steps = (step for p in lives for step in (p.created, p.bound, p.deleting, p.gone))
        self._moments = sorted({step for step in steps if step < NEVER})

    def lent_share(self, *, serving: bool = False) -> float:
        """Of the GPU time that no tenant held, the part with a borrower that was not draining.

        With `serving`, the borrower must also have been ready.
        """
        total = sum(size[0] for size in self.nodes.values()) * (self.end - self.start)
        held = sum(self._gpu_time(t, t.bound, t.gone) for t in self.tenants)
        lent = sum(
            self._gpu_time(b, b.ready if serving else b.bound, min(b.deleting, b.gone))
            for b in self.borrowers
        )
        return lent / (total - held)

    def waits(self, tenant: Life, until: float) -> tuple[float, float]:
        """How long it had no room only because of borrowers, and how long because of tenants."""
        until = min(until, tenant.bound)
        first, last = (bisect.bisect_left(self._moments, t) for t in (tenant.created, until))
        behind_borrowers = behind_tenants = 0.0
        for at, then in itertools.pairwise([*self._moments[first:last], until]):
            rooms = self._left_by_tenants(at)
            if not _fits_somewhere(tenant.size, rooms):
                behind_tenants += then - at
            elif not _fits_somewhere(
                tenant.size, _less(rooms, (b for b in self.borrowers if b.holds(at)))
            ):
                behind_borrowers += then - at
        return behind_borrowers, behind_tenants

    def empty_nodes(self) -> float:
        """How many nodes had no tenant, on average."""
        inside = (at for at in self._tenant_moments if self.start < at < self.end)
        total = 0.0
        for at, then in itertools.pairwise([self.start, *inside, self.end]):
            rooms = self._left_by_tenants(at)
            total += (then - at) * sum(rooms[node] == size for node, size in self.nodes.items())
        return total / (self.end - self.start)

    def is_in_borrowers_place(self, evicted: Life) -> bool:
        """Whether the tenant that took its node would have fitted but for borrowers.

        Room is not counted if a tenant that was nominated earlier is on its way there.
        """
        at = evicted.deleting
        takers = [t for t in self.tenants if evicted.node in t.nominations]
        if not takers:
            return True  # nothing shows that it was needed
        taker = min(takers, key=lambda t: abs(t.nominations[evicted.node] - at))
        at = math.nextafter(min(at, taker.nominations[evicted.node]), 0)
        rooms = dict(self._left_by_tenants(at))
        if not evicted.holds(at):  # the scheduler had placed it before the watch showed that
            rooms[evicted.node] = _minus(rooms[evicted.node], evicted.size)
        for other in self.tenants:
            earlier = [(since, node) for node, since in other.nominations.items() if since < at]
            if other not in (taker, evicted) and other.waits(at) and earlier:
                _, node = max(earlier)
                rooms[node] = _minus(rooms[node], other.size)
        return _fits_somewhere(taker.size, rooms)

    def is_needless(self, drain: Life, lag: float = 0) -> bool:
        """Whether clearing its node would have let no more waiting tenants in.

        Room that was already being released counts as free. A decision takes time to become a
        delete, so the tenants may be as they were up to `lag` earlier. The borrowers may not, or a
        second drain for one need would pass. Deletes that are sent together land in any order, so
        those that follow on other nodes within `lag` may count as made.
        """
        now = math.nextafter(drain.deleting, 0)
        staying = [b for b in self.borrowers if b.stays(now)]
        soon = [b for b in staying if b.node == drain.node or b.stays(now + lag)]
        moments = (now - lag, *(m for m in self._moments if now - lag < m <= now))
        for borrowers, at in itertools.product((staying, soon), moments):
            elsewhere = [b for b in borrowers if b.node != drain.node]
            rooms = _less(self.nodes, (t for t in self.tenants if t.stays(at)))
            sizes = [t.size for t in self.tenants if t.waits(at)]
            if _most(sizes, _less(rooms, elsewhere)) > _most(sizes, _less(rooms, borrowers)):
                return False
        return True

    def is_unused(self, drain: Life) -> bool:
        """With hindsight: none of the tenants that were waiting went to its node."""
        return not any(t.node == drain.node and t.waits(drain.deleting) for t in self.tenants)

    def _left_by_tenants(self, at: float) -> Rooms:
        if (index := bisect.bisect_right(self._tenant_moments, at)) not in self._held:
            self._held[index] = _less(self.nodes, (t for t in self.tenants if t.holds(at)))
        return self._held[index]

    def _gpu_time(self, pod: Life, since: float, until: float) -> float:
        return pod.size[0] * max(0, min(until, self.end) - max(since, self.start))


def _minus(room: Size, size: Size) -> Size:
    return room[0] - size[0], room[1] - size[1], room[2] - size[2]


def _less(rooms: Rooms, pods: Iterable[Life]) -> Rooms:
    rooms = dict(rooms)
    for pod in pods:
        rooms[pod.node] = _minus(rooms[pod.node], pod.size)
    return rooms


def _fits_somewhere(size: Size, rooms: Rooms) -> bool:
    return any(min(_minus(room, size)) >= 0 for room in rooms.values())


def _most(sizes: Sequence[Size], rooms: Rooms) -> int:
    """The most GPUs' worth of these pods that can be placed. Tries every way that could win."""
    pods = sorted((size for size in sizes if _fits_somewhere(size, rooms)), reverse=True)
    best, seen = 0, set()

    def place(index: int, way: tuple[Size, ...], placed: int) -> None:
        nonlocal best
        best, rest = max(best, placed), pods[index:]
        usable = sum(room[0] for room in way if any(min(_minus(room, pod)) >= 0 for pod in rest))
        bound = placed + min(usable, sum(pod[0] for pod in rest))
        if bound <= best or (index, way) in seen:
            return
        seen.add((index, way))
        for at, room in enumerate(way):
            if bound > best and min(left := _minus(room, rest[0])) >= 0:
                after = tuple(sorted((*way[:at], left, *way[at + 1 :])))
                place(index + 1, after, placed + rest[0][0])
        if bound > best:
            place(index + 1, way, placed)

    place(0, tuple(sorted(rooms.values())), 0)
    return best
