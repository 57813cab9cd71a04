"""Admits a team's request within its limits, and charges the team when the request ends."""

import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

import attrs
import structlog

from gpupoold.gateway.auth.authenticator import Caller
from gpupoold.gateway.call import BATCH_PRIORITY, Call
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.protocols.tokenize import Detokenize, Tokenize
from gpupoold.gateway.routing.upstream import Upstream
from gpupoold.gateway.settings import Team
from gpupoold.gateway.teams.account import Account
from gpupoold.gateway.teams.fair_queue import FairQueue, Place
from gpupoold.gateway.teams.membership import DEFAULT, Member, member_of

if TYPE_CHECKING:
    from gpupoold.gateway.teams.shared import SharedCounts

log = structlog.get_logger(__name__)

_BYTES_IN_A_TOKEN = 4
_MAX_ESTIMATE = 32_768  # an image takes far fewer tokens than its bytes suggest
_FREE_ROUTES = (Tokenize.route, Detokenize.route)  # the model does no work for these
_KEPT_FROM_BATCH = 0.5  # of each limit, for the team's interactive requests
_MAX_WEIGHT = 1024  # `n` is the client's number
_MAX_TOKENS = 1 << 31  # and the counts are an engine's


class Teams:
    def __init__(
        self,
        teams: Mapping[str, Team],
        shared: "SharedCounts | None",
        replicas_of: Callable[[str], Iterable[Upstream]],
        metrics: GatewayMetrics,
    ) -> None:
        self._replicas_of = replicas_of
        self._shared = shared
        self._metrics = metrics
        self._accounts: dict[str, Account] = {}
        self._prune_at = 0
        self._queues = defaultdict[str, FairQueue](FairQueue)  # by a model's first name
        self._open = Counter[str]()  # by label
        self._teams = teams
        self.change(teams)
        metrics.gauge(
            "gpupoold_gateway_team_requests_in_flight",
            "A team's requests that were admitted and have not ended.",
            lambda: [(self._open[label], {"team": label}) for label in self._labels],
        )

    def change(self, teams: Mapping[str, Team]) -> None:
        """Counts are kept, and so are open requests."""
        if self._teams and not teams:  # an emptied file looks like this
            log.warning("no teams are left, so every caller may use every model without limit")
        self._teams = teams
        self._labels = {*teams, DEFAULT} if teams else set()
        for label in self._labels:
            self._metrics.add_team(label)

    def member(self, caller: Caller) -> Member:
        """The batch service's requests have an account of their own, with no limits."""
        member = member_of(self._teams, caller)
        if caller.by_batch_service and member.account:
            unlimited = Team(member.team.models)
            return attrs.evolve(member, account=f"batch:{member.account}", team=unlimited)
        return member

    @asynccontextmanager
    async def admitted(
        self, member: Member, request: InferenceRequest, call: Call
    ) -> AsyncIterator[Place | None]:
        """Raises RateLimited. At its end it charges for `call.tokens`, or for its own estimate."""
        call.priority = BATCH_PRIORITY if call.backlog else 0
        if not member.account:
            yield None
            return
        account, estimate = self._account(member), _estimate(request)
        shared = self._shared if member.team.is_limited else None
        if shared:
            await shared.consult(account, estimate)
        try:
            account.take(estimate, _KEPT_FROM_BATCH if call.backlog else 0)
        finally:
            call.response_headers |= account.headers()
        self._open[member.label] += 1
        unreported = estimate  # a client may hang up early, and a server may give no usage
        try:
            with self._queued(member, request, call) as place:
                yield place
        except RequestError as error:
            unreported = 0
            if call.backlog and error.status == 503:  # it will come again
                account.give_back()
            raise
        finally:
            self._open[member.label] -= 1
            prompt, completion = (min(max(0, count), _MAX_TOKENS) for count in call.tokens)
            prompt = prompt or unreported
            account.advance(time.monotonic())
            account.settle(estimate, prompt + completion)
            self._metrics.count_team_tokens(member.label, call.model, prompt, completion)
            if shared:
                shared.settled(account)

    @contextmanager
    def _queued(
        self, member: Member, request: InferenceRequest, call: Call
    ) -> Iterator[Place | None]:
        if call.backlog:  # it comes after all of those
            yield None
            return
        queue = self._queues[name := self._first_name(request.model)]
        place = queue.join(member.account, min(max(1, request.choices), _MAX_WEIGHT), time.time())
        call.priority = place.priority
        try:
            yield place
        finally:
            queue.leave(place)
            if not queue:
                del self._queues[name]

    def _first_name(self, model: str) -> str:
        """A model's other names and its adapters wait in the same engines."""
        names = (name for replica in self._replicas_of(model) for name in replica.served_names)
        return next(names, model)

    def _account(self, member: Member) -> Account:
        now = time.monotonic()
        if not (account := self._accounts.get(member.account)):
            if len(self._accounts) >= self._prune_at:
                self._prune(now)
            account = self._accounts[member.account] = Account(member.account, member.team, now)
        account.advance(now)
        account.team = member.team
        return account

    def _prune(self, now: float) -> None:
        """A claim can have a value for each user that there ever was."""
        for account in self._accounts.values():
            account.advance(now)
        self._accounts = {name: each for name, each in self._accounts.items() if not each.idle}
        self._prune_at = 2 * len(self._accounts) + 256


def _estimate(request: InferenceRequest) -> int:
    """Of its prompt's tokens. An upload's size says nothing about them."""
    if request.content_type != "application/json" or request.protocol.route in _FREE_ROUTES:
        return 0
    return min(request.body.size // _BYTES_IN_A_TOKEN, _MAX_ESTIMATE)
