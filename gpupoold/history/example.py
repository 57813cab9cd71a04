"""A made-up history: two weeks of a research team on twelve nodes."""

import random
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

from gpupoold.api.records import Node
from gpupoold.history.nodes import read_nodes
from gpupoold.history.records import History, Job, NodeSpan
from gpupoold.reports.hours import HOUR

_SEED = 1
_MONDAY = datetime(2026, 3, 2, tzinfo=UTC).timestamp()
_DAYS = 14

# The chance that work is submitted in each minute of a working day's hours, in percent.
_BY_HOUR = (1, 1, 1, 1, 1, 1, 1, 3, 9, 15, 16, 15, 9, 12, 15, 15, 13, 9, 4, 2, 2, 1, 1, 1)
_WEEKEND = 0.15

# Kinds of work: its share, its sizes, its least and most minutes, and the chance of another try.
_KINDS = (
    (0.55, (1,), 1, 30, 0.5),  # debugging
    (0.32, (1, 1, 2, 2, 4), 60, 480, 0.1),  # experiments
    (0.13, (4, 8, 8), 120, 600, 0),  # fine-tuning
)
# Training runs: the hour of the history at which each starts, its hours and its GPUs.
_RUNS = (
    *((0, 110, 16), (113, 90, 16), (206, 130, 16)),
    *((0, 62, 8), (65, 130, 8), (212, 100, 8)),
    *((0, 80, 8), (90, 150, 8), (258, 78, 8)),
    *((0, 40, 8), (41, 95, 8), (160, 110, 8), (282, 54, 8)),
)


def history(like: Node) -> History:
    # Python promises the same numbers in every version only for random() itself.
    draw = random.Random(_SEED).random
    jobs = [Job(_MONDAY + at * HOUR, hours * HOUR, gpus) for at, hours, gpus in _RUNS]
    for minute in range(_DAYS * 24 * 60):
        day, hour = divmod(minute // 60, 24)
        if draw() * 100 < _BY_HOUR[hour] * (_WEEKEND if day % 7 >= 5 else 1):
            jobs += _tries(_MONDAY + minute * 60 + int(draw() * 60), draw)
    end = _MONDAY + _DAYS * 24 * HOUR
    return History(
        source="a made-up example",
        start=_MONDAY,
        end=end,
        jobs=sorted(job for job in jobs if job.start < end),
        nodes=[NodeSpan(node) for node in read_nodes("12x8", like)],
        notes=["The jobs are made up, and tell nothing about your cluster. Working hours are UTC."],
    )


def _tries(start: float, draw: Callable[[], float]) -> Iterator[Job]:
    """A job, and those with which its owner follows it up a moment after it ends."""
    sizes, least, most, again = _kind(draw())
    gpus = sizes[int(draw() * len(sizes))]
    while True:
        # The product of two draws makes most jobs short.
        duration = int(60 * (least + (most - least) * draw() * draw()))
        yield Job(start, duration, gpus)
        if draw() >= again:
            return
        start += duration + 20 + int(300 * draw())


def _kind(drawn: float) -> tuple[Sequence[int], int, int, float]:
    for kind in _KINDS:
        if (drawn := drawn - kind[0]) < 0:
            break
    return kind[1:]
