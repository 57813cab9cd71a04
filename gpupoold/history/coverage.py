"""Finds the times of which Prometheus has a cluster's data, and that it is one cluster's."""

import json
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from gpupoold.history.prometheus import Prometheus, quoted
from gpupoold.history.runs import LOOKBACK, STEP, Reader, Run, clipped, joined
from gpupoold.settings.errors import UserError
from gpupoold.settings.units import format_duration, format_time

# Labels that tell apart one cluster's targets: replicas, shards, and a pod that is scraped twice.
_OF_A_TARGET = re.compile(
    r"(?!.*cluster)(instance|job|service|endpoint|container|namespace|uid"
    r"|(app|helm|kubernetes|controller|statefulset)(_.*)?|.*(pod|node|replica|shard).*)"
)
_HANDOVER = 3 * LOOKBACK  # when a label changes, the old series and the new overlap for a while

_Source = frozenset[tuple[str, str]]


class Coverage(NamedTuple):
    reader: Reader  # from the first data to the last
    spans: Sequence[Run]  # between the gaps
    notes: Sequence[str]


async def find_coverage(
    prometheus: Prometheus,
    query: str,
    since: float,
    progress: Callable[[float], None],
    queries: int,
    missing: str,
) -> Coverage:
    """`query` has a series for each target, with the target's labels. `queries` more will follow.

    `missing` names what it looks for, and gives advice, for when there is none.
    """
    end = time.time() // STEP * STEP
    asked = end - since // STEP * STEP
    # A server that is down or hung is then not tried again with ever smaller pieces.
    await prometheus.read("vector(1)", end, end, STEP)
    reader = Reader(prometheus, asked, end, progress, queries + 1)
    sources = await reader.runs(query, lambda labels: frozenset(labels.items()))
    if not sources:
        matching = f" that matches {prometheus.selector}" if prometheus.selector else ""
        cause = f"since {format_time(asked)} it has no series{matching} of {missing}"
        raise UserError(f"{prometheus.source}: {cause}")
    _refuse_several_clusters(prometheus, sources, min(_HANDOVER, end - asked))
    scraped = [run for runs in sources.values() for run in runs]
    spans = joined(scraped, within=LOOKBACK)
    reader.start, reader.end = spans[0].start, spans[-1].end
    # A restart of the exporter is not the end of all that it exports.
    reader.pauses = {
        before.end: after.start
        for before, after in pairwise(joined(scraped))
        if after.start - before.end <= LOOKBACK
    }
    return Coverage(reader, spans, _notes(spans, asked, end))


def warnings_of(prometheus: Prometheus) -> list[str]:
    return [f"Prometheus warned: {text}" for text in sorted(prometheus.warnings)[:3]]


def _refuse_several_clusters(
    prometheus: Prometheus, sources: Mapping[_Source, list[Run]], overlap: float
) -> None:
    runs_of: defaultdict[str, dict[str, list[Run]]] = defaultdict(dict)
    names = {name for source in sources for name, _ in source if not _OF_A_TARGET.fullmatch(name)}
    for source, runs in sources.items():
        labels = dict(source)
        for name in names:
            runs_of[name].setdefault(labels.get(name, ""), []).extend(runs)
    for name in sorted(names, key=lambda name: ("cluster" not in name, name)):
        times = {value: joined(runs) for value, runs in sorted(runs_of[name].items())}
        for one, other in combinations(times, 2):
            shared = (part for run in times[one] for part in clipped(run, times[other]))
            if any(part.end - part.start >= overlap for part in shared):
                first, second = (quoted(f"{name}={json.dumps(each)}") for each in (one, other))
                raise UserError(
                    f"{prometheus.source} seems to hold several clusters, such as {first} and "
                    f"{second}: choose one, as in --prometheus-selector {shlex.quote(second)}"
                )


def _notes(spans: Sequence[Run], asked: float, end: float) -> list[str]:
    notes = []
    if spans[0].start - asked > LOOKBACK:
        notes.append(
            f"The data begins at {format_time(spans[0].start)}, later than was asked for. "
            "Prometheus keeps 15 days unless its retention is raised."
        )
    if end - spans[-1].end > LOOKBACK:
        notes.append(f"The data ends at {format_time(spans[-1].end)}.")
    if gaps := [(after.start - before.end, before.end) for before, after in pairwise(spans)]:
        length, start = max(gaps)
        longest = f"{format_duration(length)} from {format_time(start)}"
        total = format_duration(sum(length for length, _ in gaps))
        what = f"{len(gaps)} gaps of {total} in all, the longest" if gaps[1:] else "a gap"
        notes.append(f"The data has {what} of {longest}. A gap counts as neither idle nor busy.")
    return notes
