"""Keeps a request's old attempt open during a move, so that the request can go back to it.

A tenant waits meanwhile. So the overlap ends when the next upstream takes the request, unless that
is a continuation that may well fail its checks: with its old engine gone, it would be cut short.
"""

import asyncio
from collections.abc import Callable, Hashable, Iterable

from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.proxy.attempt import Attempt
from gpupoold.gateway.routing.upstream import Upstream

_OVERLAP = 2.0  # seconds for the next upstream to take the request
_UNSURE = "unsure"  # a kind whose verdict depends on the stream's own words


class Overlap:
    def __init__(self, verified: set[Hashable], dropped: Callable[[Attempt], None]) -> None:
        """All requests share `verified`: the kinds of continuation that have passed the checks."""
        self.previous: Attempt | None = None  # it is not read meanwhile
        self._verified = verified
        self._dropped = dropped
        self._timer: asyncio.TimerHandle | None = None
        self._kinds: set[Hashable] | None = None  # of the continuation that is being checked

    def begin(self, previous: Attempt) -> None:
        self.previous = previous
        self._timer = asyncio.get_running_loop().call_later(_OVERLAP, self.drop)

    def end(self) -> Attempt | None:
        """The old attempt, if it is still open."""
        if self._timer:
            self._timer.cancel()
        previous, self.previous, self._timer = self.previous, None, None
        return previous

    def drop(self) -> None:
        if previous := self.end():
            previous.close()
            self._dropped(previous)

    def taken(self, upstream: Upstream, request: InferenceRequest, rest: list[Progress]) -> None:
        """The upstream has taken a continuation, and has yet to write its first words."""
        self._kinds = set(_kinds(upstream, request, rest))
        if self._timer:
            self._timer.cancel()
        self.check()

    def check(self) -> None:
        """Another request may have passed meanwhile."""
        if self._kinds is not None and self._kinds <= self._verified:
            self.drop()

    def checked(self, passed: bool | None) -> None:
        """With None, the continuation ended before there was a verdict."""
        kinds, self._kinds = self._kinds or set(), None
        if passed:
            self._verified |= kinds - {_UNSURE}
            return
        if passed is False:
            self._verified -= kinds
        if previous := self.end():  # the next upstream has no longer to take it than this one had
            self.begin(previous)


def _kinds(
    upstream: Upstream, request: InferenceRequest, rest: list[Progress]
) -> Iterable[Hashable]:
    """By ids, the verdict depends on the engine's parsers and on the part of the answer."""
    engine = (upstream.weights, upstream.tokenizer) if upstream.is_replica else upstream.name
    for each in rest:
        if request.has_tools and each.text.strip():  # a parser may take what follows for a call
            yield _UNSURE
        elif each.tokens and each.by_ids:
            yield engine, request.protocol.route, bool(each.reasoning), bool(each.text)
        elif each.tokens and request.protocol.has_template:
            yield _UNSURE
