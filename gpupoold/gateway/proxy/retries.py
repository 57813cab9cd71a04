"""Decides where one request may go next, given where it has been."""

import math
import time

from gpupoold.gateway.errors import NoRoute, Unavailable, Unreachable, UpstreamError
from gpupoold.gateway.limits import Limit
from gpupoold.gateway.protocols.stream import ResumableStream
from gpupoold.gateway.proxy.attempt import Attempt
from gpupoold.gateway.proxy.continuation import IdsIgnored, Unverified
from gpupoold.gateway.routing.router import Router
from gpupoold.gateway.routing.upstream import Upstream
from gpupoold.gateway.settings import Settings

_MAX_FAILURES = 3  # not counting drains: the request itself may be what crashes engines
_MAX_HANGS = 2  # the request itself may be what hangs them
# Seconds that a stream runs on before it tries to move from a later place. They double each time.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.2
_BACKOFF = 0.5  # seconds before the request tries the same upstream again


class RetryState:
    def __init__(
        self, router: Router, settings: Settings, stream: ResumableStream, local: bool
    ) -> None:
        """A `local` request came from another gateway, which has other places to try."""
        self.exhausted = False
        self.ignores_ids: set[Upstream] = set()  # these can go on only from text
        self._router = router
        self._settings = settings
        self._stream = stream
        self._local = local
        self._moves = 0
        self._failures = 0
        self._failed_at: dict[Upstream, float] = {}
        self._moved_from: list[Upstream] = []  # these were still working on it
        self._futile: list[Upstream] = []  # moves to these failed, and it went back
        self._hung: set[Upstream] = set()
        self._author: Upstream | None = None  # the last replica that wrote some of the answer
        self._pause = _FIRST_PAUSE
        self._stays_until = 0.0
        self._deadline: float | None = None  # of the present wait for an upstream

    def pick(self, current: Upstream | None = None) -> Upstream | None:
        """The best upstream just now. With `current`, only one that is worth moving to."""
        if not self._may_move(bool(current)):
            return None
        now, stream = time.monotonic(), self._stream
        if current and now < self._stays_until:
            return None
        late = not current and self._deadline is not None and now >= self._deadline
        avoid = [each for each, at in self._failed_at.items() if late or now < at + _BACKOFF]
        avoid += [current, *self._futile] if current else []
        if stream.begun:
            replicas = self._router.replicas_of(stream.request.model)
            avoid += filter(self._is_another_model, replicas)
        best = self._router.pick(stream.request, avoid, resumes=stream.begun, local=self._local)
        if current and best and not best.is_replica and best.suspect_until > now:
            return None
        return best

    async def wait_for_upstream(self, waiting: Limit, team: str) -> Upstream | None:
        if not self._may_move():
            return None
        upstream = self.pick()  # before the deadline is set, which may be now
        if self._deadline is None:
            self._deadline = time.monotonic() + (0 if self._local else self._settings.replica_wait)
        if upstream := upstream or self._go_back():
            return upstream
        # A stream that has begun is never turned away.
        with waiting.hold(0 if self._stream.begun else 1, team):
            while (left := self._deadline - time.monotonic()) > 0:
                await self._router.wait_for_change(self._stream.request.model, min(left, _BACKOFF))
                if upstream := self.pick():
                    return upstream
        return None

    def _is_another_model(self, other: Upstream) -> bool:
        """A rollout can put one under the same name. An old borrower's tokenizer is not known."""
        if not ((author := self._author) and other.is_replica):
            return False
        tokenizers = {author.tokenizer, other.tokenizer} - {""}
        return author.weights != other.weights or len(tokenizers) > 1

    def _may_move(self, moves: int = 0) -> bool:
        within_limit = self._moves + moves <= self._settings.max_moves
        return within_limit and not self.exhausted and self._stream.movable

    def _go_back(self) -> Upstream | None:
        """A draining replica may still finish the request, which is better than refusing it."""
        while self._moved_from:
            upstream = self._moved_from.pop()
            able = upstream.continues and not self._is_another_model(upstream)
            able = able or not self._stream.begun
            if able and upstream.reachable and not (upstream.gone or upstream.hung):
                self._futile = list(self._failed_at)
                return upstream
        return None

    def accepted(self, upstream: Upstream) -> None:
        self._deadline = None
        self._pause = _FIRST_PAUSE
        if upstream.is_replica or not self._stream.begun:
            self._author = upstream if upstream.is_replica else None

    def unverified(self, attempt: Attempt, error: Unverified, can_stay: bool) -> None:
        """It says nothing against the upstream, which other requests may go on using."""
        if isinstance(error, IdsIgnored):
            self.ignores_ids.add(attempt.upstream)
            return
        if can_stay:
            self._stays_until = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        else:
            self._failed_at[attempt.upstream] = time.monotonic()
            self._failures += 1
            self.exhausted |= self._failures >= _MAX_FAILURES

    def moved(self, attempt: Attempt) -> None:
        self._moved_from.append(attempt.upstream)
        self._count_move(attempt)

    def stalled(self, upstream: Upstream) -> None:
        self._failed_at[upstream] = time.monotonic()
        upstream.suspect_until = time.monotonic() + self._settings.stall_timeout

    def failed(self, attempt: Attempt, error: UpstreamError) -> None:
        upstream = attempt.upstream
        if not isinstance(error, Unavailable):
            self._failures += not upstream.draining
            self._count_move(attempt)
        if isinstance(error, Unreachable) and upstream.is_replica:
            self._failed_at[upstream] = time.monotonic()
            upstream.reachable = False
            self._router.replica_changed(upstream)
        elif isinstance(error, NoRoute):
            self._failed_at[upstream] = math.inf  # only this request avoids it
        else:
            self.stalled(upstream)
        # The gateway that sent a local request retries it too, and the counts would multiply.
        allowed = 1 if self._local and not self._stream.begun else _MAX_FAILURES
        self.exhausted |= self._failures >= allowed

    def _count_move(self, attempt: Attempt) -> None:
        """When a node is emptied a request can hop several times at once, and that is one move."""
        self._moves += attempt.worked
        self._deadline = None
        if attempt.upstream.hung:
            self._hung.add(attempt.upstream)
            self.exhausted |= len(self._hung) >= _MAX_HANGS
