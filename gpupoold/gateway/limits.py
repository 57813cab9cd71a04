"""Bounds on what the gateway holds at once. Past one, a request is refused without waiting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpupoold.gateway.errors import RequestError

Reserve = Callable[[int], None]


class Limit:
    def __init__(self, limit: int, what: str) -> None:
        self.used = 0
        self._limit = limit
        self._what = what

    @contextmanager
    def hold(self, amount: int = 0) -> Iterator[Reserve]:
        """Takes `amount`, yields a function that takes more, and gives it all back at the end."""
        taken = 0

        def take(more: int) -> None:
            nonlocal taken
            if self.used + more > self._limit:
                message = f"The gateway is at its limit of {self._limit} {self._what}."
                raise RequestError(503, "overloaded", message, retry_after=1)
            self.used += more
            taken += more

        try:
            take(amount)
            yield take
        finally:
            self.used -= taken
