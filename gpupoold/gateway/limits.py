"""Bounds on what the gateway holds at once. Past one, a request is refused without waiting."""

from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from gpupoold.gateway.errors import RequestError


@attrs.define
class Limit:
    limit: int
    what: str
    used: int = 0

    @contextmanager
    def hold(self, amount: int = 0) -> Iterator["Share"]:
        """Takes `amount`, and at the end gives back whatever the share has become."""
        share = Share(self)
        share.resize(amount)
        try:
            yield share
        finally:
            share.resize(0)


@attrs.define
class Share:
    """One request's part of a limit."""

    _of: Limit
    _amount: int = 0

    def add(self, more: int) -> None:
        if self._of.used + more > self._of.limit:
            message = f"The gateway is at its limit of {self._of.limit} {self._of.what}."
            raise RequestError(503, "overloaded", message, retry_after=1)
        self._of.used += more
        self._amount += more

    def resize(self, amount: int) -> None:
        self.add(amount - self._amount)
