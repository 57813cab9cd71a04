"""Spreads the work that one change to a queue causes, since thousands may wait in it."""

from collections.abc import Iterable
from itertools import islice


class Stale:
    """Keys to look at again, oldest first. One that is added while it waits keeps its place."""

    def __init__(self) -> None:
        self._keys: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._keys)

    def add(self, keys: Iterable[str]) -> None:
        self._keys |= dict.fromkeys(keys)

    def take(self, most: int | None) -> list[str]:
        taken = list(islice(self._keys, most))
        for key in taken:
            del self._keys[key]
        return taken
