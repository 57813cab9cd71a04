"""Reads a long time from Prometheus in pieces, and keeps only the changes."""

import bisect
import sys
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Sequence,
)
from operator import attrgetter
from typing import NamedTuple, TypeVar

import attrs

from gpupoold.api.records import Labels
from gpupoold.history.prometheus import Overloaded, Prometheus, Series

STEP = 60
LOOKBACK = 300  # for which Prometheus takes a sample to hold

_STEPS = 360  # in a piece, at first
_WINDOWS = 32  # likewise
_HALVINGS = 5

K = TypeVar("K", bound=Hashable)
_Reading = Awaitable[Iterator[Series]]


class Run(NamedTuple):
    """A time for which a series had one value."""

    start: float
    end: float
    value: float = 1


def by(*names: str) -> Callable[[Labels], tuple[str, ...]]:
    return lambda labels: tuple(sys.intern(labels.get(name, "")) for name in names)


def joined(runs: Iterable[Run], within: float = 0) -> list[Run]:
    """When any of them lasted, counting the pauses of up to `within` seconds."""
    whole: list[Run] = []
    for start, end, _ in sorted(runs):
        if whole and start - whole[-1].end <= within:
            whole[-1] = Run(whole[-1].start, max(end, whole[-1].end))
        else:
            whole.append(Run(start, end))
    return whole


def latest(runs: Sequence[Run], time: float) -> Run:
    """The last that had begun by then, or else the first."""
    return runs[max(0, bisect.bisect_right(runs, time, key=attrgetter("start")) - 1)]


def clipped(run: Run, to: Sequence[Run]) -> Iterator[Run]:
    """Its parts within these, which are in order."""
    for index in range(bisect.bisect_right(to, run.start, key=attrgetter("end")), len(to)):
        if to[index].start >= run.end:
            return
        yield Run(max(run.start, to[index].start), min(run.end, to[index].end), run.value)


@attrs.define
class Reader:
    """Times are multiples of `STEP`, and a value at one of them holds until the next."""

    prometheus: Prometheus
    start: float
    end: float
    progress: Callable[[float], None]
    queries: int  # how many will be made, for the progress
    pauses: dict[float, float] = attrs.field(factory=dict)  # by start: over these, runs go on
    _done: float = 0

    async def runs(self, query: str, key: Callable[[Labels], K]) -> dict[K, list[Run]]:
        """No two of the query's series may have the same key at the same time."""

        def read(start: float, end: float) -> _Reading:
            return self.prometheus.read(query, start, end - STEP, STEP)

        found: dict[K, list[Run]] = {}
        async for _, _, series in self._pieces(read, self.start, self.end, STEP, _STEPS):
            for labels, points in series:
                found.setdefault(key(labels), []).extend(_runs(points))
        return {name: self._merged(runs) for name, runs in found.items() if runs}

    async def peaks(
        self, query: Callable[[str], str], key: Callable[[Labels], K]
    ) -> dict[K, list[Run]]:
        """For what hardly changes: the value at the end of each piece, where it is a new one.

        `query` is given the range that covers the piece.
        """

        def read(start: float, end: float) -> _Reading:
            return self.prometheus.read(query(f"[{end - start + LOOKBACK:.0f}s]"), end, end, STEP)

        found: dict[K, list[Run]] = {}
        async for start, end, series in self._pieces(read, self.start, self.end, STEP, _STEPS):
            for labels, points in series:
                for _, value in points:
                    runs = found.setdefault(key(labels), [])
                    if not runs or runs[-1].value != value:
                        runs.append(Run(start, end, value))
        return found

    async def windows(
        self, query: str, start: float, end: float, window: float
    ) -> AsyncIterator[Series]:
        """The query's values at the end of each of the windows that fill this time."""

        def read(start: float, end: float) -> _Reading:
            # A caching front end rounds the times down to multiples of the step.
            step = window if end - start > window else STEP
            return self.prometheus.read(query, start + window, end, step)

        async for _, _, series in self._pieces(read, start, end, window, _WINDOWS):
            for each in series:
                yield each

    async def _pieces(
        self,
        read: Callable[[float, float], _Reading],
        start: float,
        end: float,
        step: float,
        steps: int,
    ) -> AsyncIterator[tuple[float, float, Iterator[Series]]]:
        halvings = _HALVINGS
        while start < end:
            steps = min(steps, round((end - start) / step))
            stop = start + steps * step
            try:
                series = await read(start, stop)
            except Overloaded:
                if not halvings or steps == 1:
                    raise
                steps, halvings = steps // 2, halvings - 1
                continue
            yield start, stop, series
            self._done += (stop - start) / (self.end - self.start) / self.queries
            self.progress(min(1, self._done))
            start = stop

    def _merged(self, runs: list[Run]) -> list[Run]:
        merged: list[Run] = []
        for start, end, value in sorted(runs):
            if merged and (merged[-1].end, merged[-1].value) == (start, value):
                start = merged.pop().start
            merged.append(Run(start, self.pauses.get(end, end), value))
        return merged


def _runs(points: list[tuple[float, float]]) -> Iterator[Run]:
    start = end = held = 0.0
    for time, value in points:
        if time != end or value != held:
            if end:
                yield Run(start, end, held)
            start, held = time, value
        end = time + STEP
    if end:
        yield Run(start, end, held)
