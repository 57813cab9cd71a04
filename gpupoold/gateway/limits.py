"""Bounds on what the gateway holds at once. Past one, a request is refused without waiting."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from gpupoold.gateway.errors import RequestError

# A team may hold this many times what is still free. So it gets 80% when alone and 44% beside
# another flood, and there is always room for a team that holds nothing yet.
_TEAM_SHARE = 4


@attrs.define
class Limit:
    limit: int
    what: str
    used: int = 0
    held: Counter[str] = attrs.field(factory=Counter)  # by team

    @property
    def is_half_used(self) -> bool:
        return 2 * self.used >= self.limit

    @contextmanager
    def hold(self, amount: int = 0, team: str = "") -> Iterator["Share"]:
        """Takes `amount`, and at the end gives back whatever the share has become."""
        share = Share(self, team)
        share.resize(amount)
        try:
            yield share
        finally:
            share.resize(0)


@attrs.define
class Share:
    """One request's part of a limit."""

    _of: Limit
    _team: str
    _amount: int = 0

    def add(self, more: int) -> None:
        if self._of.used + more > self._of.limit:
            message = f"The gateway is at its limit of {self._of.limit} {self._of.what}."
            raise RequestError(503, "overloaded", message, retry_after=1)
        if self._team and more:
            self._add_to_team(more)
        self._of.used += more
        self._amount += more

    def resize(self, amount: int) -> None:
        self.add(amount - self._amount)

    def _add_to_team(self, more: int) -> None:
        limit, held = self._of, self._of.held[self._team]
        has_others = held > self._amount
        if (
            more > 0
            and has_others
            and held + more > _TEAM_SHARE * (limit.limit - limit.used - more)
        ):
            message = f"Your team has its share of the gateway's {limit.limit} {limit.what}."
            raise RequestError(503, "overloaded", message, retry_after=1)
        limit.held[self._team] = held + more
        if not held + more:
            del limit.held[self._team]
