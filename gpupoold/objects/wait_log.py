"""The records of tenants' waits, as the data of one ConfigMap."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Self

import msgspec

from gpupoold.api.records.waits import Time, Wait

CONFIG_MAP = "gpupoold-waits"
MAX_BYTES = 512 << 10  # half of what a ConfigMap may hold
_VERSION = "1"

_waits = msgspec.json.Decoder(Wait)


class _Since(msgspec.Struct):
    all: Time
    namespaces: dict[str, Time] = {}  # that have lost later records than the others


class WaitLog:
    """The oldest records are dropped first, but a namespace with over half the room loses its own.

    So a flood in one namespace leaves the others their newest half.
    """

    def __init__(self, since: str) -> None:
        self._since = _Since(since)
        # A write whose reply was lost is made again, so equal lines count once.
        self._lines: dict[bytes, Wait] = {}

    @classmethod
    def read(cls, data: Mapping[str, str]) -> Self:
        """Leaves out any line that is damaged. Raises ValueError if the rest is."""
        if data.get("version") != _VERSION:
            raise ValueError(f"data.version is not {_VERSION}")
        log = cls("")
        try:
            log._since = msgspec.json.decode(data.get("since", ""), type=_Since)
        except (ValueError, RecursionError):
            raise ValueError("data.since cannot be read") from None
        for line in data.get("waits", "").encode().splitlines():
            with suppress(ValueError, RecursionError):
                log._lines[line] = _waits.decode(line)
        return log

    @property
    def data(self) -> dict[str, str]:
        return {
            "version": _VERSION,
            "since": msgspec.json.encode(self._since).decode(),
            "waits": b"\n".join(self._lines).decode(),
        }

    @property
    def waits(self) -> list[Wait]:
        """Oldest first."""
        return list(self._lines.values())

    def since(self, namespace: str | None = None) -> str:
        """The time after which no record of that namespace, or of any, has been dropped."""
        later = self._since.namespaces
        times = later.values() if namespace is None else [later.get(namespace, "")]
        return max([self._since.all, *times])

    def add(self, waits: Iterable[Wait]) -> None:
        self._lines |= {msgspec.json.encode(each): each for each in waits}
        self._trim()

    def extend(self, later: "WaitLog") -> None:
        self._lines |= later._lines
        self._since.all = max(self._since.all, later._since.all)
        for namespace, time in later._since.namespaces.items():
            self._since.namespaces[namespace] = max(self.since(namespace), time)
        self._trim()

    def _trim(self) -> None:
        since, sizes = self._since, Counter[str]()
        by_namespace = defaultdict[str, deque[bytes]](deque)
        for line, wait in self._lines.items():
            sizes[wait.namespace] += len(line) + 1
            by_namespace[wait.namespace].append(line)
        total, oldest = sizes.total(), iter(list(self._lines))
        large = [namespace for namespace, size in sizes.items() if size > MAX_BYTES / 2]
        while total > MAX_BYTES:
            flood = next((each for each in large if sizes[each] > MAX_BYTES / 2), None)
            line = next(oldest) if flood is None else by_namespace[flood].popleft()
            if not (dropped := self._lines.pop(line, None)):
                continue
            sizes[dropped.namespace] -= len(line) + 1
            total -= len(line) + 1
            if flood is None:
                since.all = max(since.all, dropped.ended)
            else:
                since.namespaces[flood] = max(self.since(flood), dropped.ended)
        since.namespaces = {name: t for name, t in since.namespaces.items() if t > since.all}
