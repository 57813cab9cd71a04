"""Decides which line is sent next, and how many are under way at once. It has no I/O and no clock.

Of the teams that wait for a model, the one with the least under way goes first. Within a team it
is the batch with the nearest deadline.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator

import attrs

from gpupoold.batch.input_file import Line
from gpupoold.batch.records import Batch

MAX_TRIES = 4  # that end in an engine's failure, since the line itself may be what crashes it
GROWS_EVERY = 0.1  # seconds
_FIRST_LIMIT = 8
_SETTLES = 0.25  # seconds after a refusal, which is how often the gateway reads its engines
_BYTES_PER_LOAD = 16 << 10  # a line of this size counts as one more
_MAX_FAILED = 4096  # lines of one queue that wait for another try, before it sends no new one
_PACE_OVER = 600.0  # seconds


@attrs.define
class Concurrency:
    """Finds how many requests the gateway takes: it sends ever more, until one is refused."""

    limit: float
    open: int = 0
    _step: int = _FIRST_LIMIT
    _grows_at: float = -math.inf

    def has_room(self, now: float) -> bool:
        """Ask only with a line to send."""
        if self.open >= self.limit and now >= self._grows_at:
            self.limit, self._grows_at = self.open + self._step, now + GROWS_EVERY
            self._step *= 2
        return self.open < self.limit

    def refused(self, now: float, pause: float) -> None:
        """Those that are open may be replaced. With none open, nothing is sent for `pause`."""
        self.limit, self._step = self.open, 1 + self.open // 64
        self._grows_at = now + (_SETTLES if self.open else pause)


@attrs.define(eq=False)
class Share:
    """One team's work for one model."""

    model: str
    of_model: Concurrency  # which all teams have in common
    own: Concurrency = attrs.field(factory=lambda: Concurrency(math.inf))
    queues: list["Queue"] = attrs.field(factory=list)  # the nearest deadline first
    load: int = 0
    # Since a result could not be stored: when one line may find out whether there is room again.
    stores_at: float | None = None
    turn: int = 0  # when it last sent a line
    _recent: float = 0  # lines that ended, each fading over _PACE_OVER
    _recent_at: float = 0

    def has_room(self, now: float) -> bool:
        if self.stores_at is not None and (self.own.open or now < self.stores_at):
            return False
        return self.own.has_room(now) and self.of_model.has_room(now)

    def pace(self, now: float) -> float:
        """In lines a second."""
        return self._recent * math.exp(min(0, self._recent_at - now) / _PACE_OVER) / _PACE_OVER

    def count(self, now: float) -> None:
        self._recent, self._recent_at = self.pace(now) * _PACE_OVER + 1, now


@attrs.define(eq=False)
class Queue:
    """One batch's lines for one model. Only a page of them is in memory."""

    batch: Batch
    share: Share
    left: int  # with no result yet
    unread: int
    done: int  # as far as is known after a restart: those of the whole batch
    is_open: bool = True  # more of its lines may be sent
    last_read: Line | None = None
    unknown_since: float | None = None  # the gateway has not known its model since then
    _ready: deque[Line] = attrs.field(factory=deque)
    _failures: dict[int, int] = attrs.field(factory=dict)  # by the line's number
    # Heaps, by when each is due. Last tries run one at a time, so that a line which crashes its
    # engine cannot use up the tries of those that ran beside it.
    _again: list[tuple[float, Line]] = attrs.field(factory=list)
    _last_tries: list[tuple[float, Line]] = attrs.field(factory=list)
    _on_last_try: Line | None = None

    def add(self, lines: list[Line]) -> None:
        self._ready += lines
        self.unread, self.last_read = self.unread - len(lines), lines[-1]

    def has_line(self, now: float) -> bool:
        takes_new = len(self._again) + len(self._last_tries) < _MAX_FAILED
        return self.is_open and bool(self._due(now) or self._ready or (self.unread and takes_new))

    def pop(self, now: float) -> Line | None:
        """None if another page must be added first."""
        if not (heap := self._due(now)):
            return self._ready.popleft() if self._ready else None
        _, line = heapq.heappop(heap)
        if heap is self._last_tries:
            self._on_last_try = line
        return line

    def _due(self, now: float) -> list[tuple[float, Line]] | None:
        heaps = [self._again] if self._on_last_try else [self._again, self._last_tries]
        return next((heap for heap in heaps if heap and heap[0][0] <= now), None)

    def put_back(self, line: Line, first: bool) -> None:
        """It has not failed. Unless it goes `first`, others get a try before it does."""
        if line == self._on_last_try:
            self._on_last_try = None
            heapq.heappush(self._last_tries, (0, line))
        elif first:
            self._ready.appendleft(line)
        else:
            self._ready.append(line)

    def try_again(self, line: Line, now: float) -> bool:
        """After an engine's failure. Returns whether it has a try left."""
        if line == self._on_last_try:
            return False
        failures = self._failures[line.number] = self._failures.get(line.number, 0) + 1
        heap = self._again if failures < MAX_TRIES - 1 else self._last_tries
        heapq.heappush(heap, (now + 2 ** (failures - 1), line))
        return True

    def recorded(self, line: Line, now: float) -> None:
        self.left, self.done = self.left - 1, self.done + 1
        self._failures.pop(line.number, None)
        if line == self._on_last_try:
            self._on_last_try = None
        self.share.stores_at = None
        self.share.count(now)


class Scheduler:
    def __init__(self, max_load: int) -> None:
        self.shares: dict[tuple[str, str], Share] = {}  # by owner and model
        self._max_load = max_load
        self._load = 0
        self._turns = 0

    def add(self, batch: Batch, model: str, left: int) -> Queue:
        if not (share := self.shares.get(key := (batch.owner, model))):
            common = (each.of_model for each in self.shares.values() if each.model == model)
            share = self.shares[key] = Share(model, next(common, Concurrency(0)))
        share.queues.append(queue := Queue(batch, share, left, left, batch.total - batch.left))
        share.queues.sort(key=lambda each: (each.batch.expires_at, each.batch.id))
        return queue

    def remove(self, queue: Queue) -> None:
        """Once none of its lines is under way."""
        queue.share.queues.remove(queue)
        if not queue.share.queues:
            del self.shares[queue.batch.owner, queue.share.model]

    def next(self, now: float) -> Queue | None:
        if self._load >= self._max_load:
            return None
        for share in sorted(self.shares.values(), key=lambda each: (each.load, each.turn)):
            queue = next((each for each in share.queues if each.has_line(now)), None)
            if queue and share.has_room(now):
                return queue
        return None

    def begin(self, share: Share, line: Line) -> None:
        self._turns = share.turn = self._turns + 1
        self._count(share, line, 1)

    def end(self, share: Share, line: Line) -> None:
        self._count(share, line, -1)

    def _count(self, share: Share, line: Line, sign: int) -> None:
        load = sign * (1 + line.length // _BYTES_PER_LOAD)
        self._load += load
        share.load += load
        share.own.open += sign
        share.of_model.open += sign

    def backlog(self, model: str) -> int:
        shares = (each for each in self.shares.values() if each.model == model)
        return sum(queue.left for share in shares for queue in share.queues)

    def late(self, now: float, wall: float) -> Iterator[Batch]:
        """Those that will miss their windows at the better of their mean and their recent pace.

        One is judged only in the second half of its window, since its GPUs may come at night.
        """
        for share in self.shares.values():
            ahead = 0  # with its own lines
            for queue in share.queues:
                batch, ahead = queue.batch, ahead + queue.left
                age, rest = wall - batch.created_at, batch.expires_at - wall
                if queue.left and age >= rest > 0:
                    own = queue.done / age
                    if ahead > rest * max(own, share.pace(now)):
                        yield batch
