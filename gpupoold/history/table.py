"""Reads a table of jobs. Whatever it leaves out or assumes, it says in a note."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median
from zoneinfo import ZoneInfo

import attrs

from gpupoold.api.schema.checks import shown
from gpupoold.history import slurm
from gpupoold.history.columns import UNITS, choose, is_submission, score, suffix_of
from gpupoold.history.layout import Layout
from gpupoold.history.numbers import read_durations, read_numbers
from gpupoold.history.records import Job
from gpupoold.history.sheet import Column, Row, Sheet, Tally, find_sheet, listed, read_columns
from gpupoold.history.times import read_times
from gpupoold.reports.hours import DAY
from gpupoold.settings.files import FileError, read_text

MAX_BYTES = 256 << 20
MAX_ROWS = 1_000_000  # without Slurm's steps, and those that --where leaves out

_YEAR = 365 * DAY
_MOST = {"gpus": 100_000, "gres": 100_000, "share": 1000, "cpu": 10**10, "memory": 10**11}
_MAX_DURATION = 3 * _YEAR
_MAX_SPAN = 10 * _YEAR
# With no job at all for so long, a date is wrong, or a part of the table is missing.
_DOUBTFUL_GAP, _MAX_GAP = 30 * DAY, _YEAR

Columns = Mapping[str, Column]  # by what they hold


def read_jobs(path: Path, layout: Layout, zone: ZoneInfo) -> tuple[list[Job], list[str]]:
    """The jobs in the order of their starts, of which there is at least one, and the notes."""
    tally = Tally()
    columns, notes = _read(path, layout, tally)
    times, assumed = read_times(
        [columns[r] for r in ("start", "end") if r in columns], layout, zone
    )
    jobs = sorted(_jobs(columns, times, layout, zone, tally), key=attrgetter("start"))
    if not jobs:
        raise FileError(path, _why_none(columns, tally))
    gaps = _gaps(jobs, columns["start"], times)
    return jobs, [*notes, *assumed, *tally.sentences(), *gaps]


def _read(path: Path, layout: Layout, tally: Tally) -> tuple[Columns, list[str]]:
    sheet = find_sheet(path, read_text(path, MAX_BYTES), partial(score, layout=layout))
    places = choose(sheet, layout)
    notes = [_meaning({role: sheet.header[index] for role, index in places.items()})]
    wanted = _conditions(sheet, layout)
    job_id = None
    if slurm.lists_resources(sheet.header[places["gpus"]]):
        sheet = slurm.as_printed(sheet)
        found = (index for index in map(sheet.find, ("JobID", "JobIDRaw")) if index is not None)
        if (job_id := next(found, None)) is None:
            notes.append("With no JobID, a job's steps count as jobs. sacct -X leaves them out.")
        # AllocTRES has GPUs only where Slurm was set up to account for them.
        if not layout.gpus_column and (gres := sheet.find("AllocGRES")) is not None:
            places["gres"] = gres
    used = [*places.values(), *wanted, *([] if job_id is None else [job_id])]
    rows = sheet.rows(used, tally)
    if job_id is not None:
        rows = slurm.allocations(rows, job_id, places["start"], tally)
    if wanted:
        rows = _matching(rows, wanted, sheet, tally)
    columns = read_columns(sheet, rows, places, MAX_ROWS)
    if "duration" in columns and "end" in columns:
        # A duration is the more exact: a spreadsheet often saves dates without their seconds.
        pairs = zip(columns["duration"].texts, columns["end"].texts, strict=True)
        ends = ["" if duration else end for duration, end in pairs]
        columns["end"] = attrs.evolve(columns["end"], texts=ends)
    return columns, notes


def _meaning(names: Mapping[str, str]) -> str:
    if "duration" in names:
        length = f"for {shown(names['duration'])} {_unit(names['duration'])}"
    else:
        length = f"until {shown(names['end'])}"
    sentence = f"Each job holds {shown(names['gpus'])} from {shown(names['start'])} {length}."
    if not is_submission(names["start"]):
        return sentence
    if "duration" in names:
        return f"{sentence} That is when it was submitted, so it may have started later."
    return f"{sentence} That includes its time in the queue, so less seems idle than was."


def _unit(name: str) -> str:
    return unit if (unit := suffix_of(name)[1]) in UNITS else "seconds"


def _conditions(sheet: Sheet, layout: Layout) -> dict[int, list[str]]:
    """The values of which each column must have one."""
    wanted: dict[int, list[str]] = {}
    for name, value in layout.where:
        if (index := sheet.find(name, typed=True)) is None:
            raise sheet.lacks(f"is called {shown(name)} (--where)")
        wanted.setdefault(index, []).append(value)
    return wanted


def _matching(
    rows: Iterator[Row], wanted: Mapping[int, Sequence[str]], sheet: Sheet, tally: Tally
) -> Iterator[Row]:
    seen: dict[int, Counter[str]] = {index: Counter() for index in wanted}
    for line, cells in rows:
        matches = True
        for index, values in wanted.items():
            seen[index][value := cells[index].strip()] += 1
            matches &= value in values
        if matches:
            yield line, cells
        else:
            tally.add("Left out by --where", line)
    for index, values in wanted.items():
        for value in values:
            if seen[index] and value not in seen[index]:
                there = listed([each for each, _ in seen[index].most_common()])
                cause = f"no row has {shown(value)} in column {shown(sheet.header[index])}"
                raise FileError(sheet.path, f"--where: {cause}, which holds {there}")


def _jobs(
    columns: Columns, times: Mapping[str, float], layout: Layout, zone: ZoneInfo, tally: Tally
) -> Iterator[Job]:
    amounts = [_amounts(role, columns, layout) for role in _MOST]
    durations = _durations(columns, layout)
    ends = columns["end"].texts if "end" in columns else None
    starts = [times.get(text) for text in columns["start"].texts]
    known = (
        start + (length or 0) for start, length in zip(starts, durations, strict=True) if start
    )
    last = max(max(known, default=0), max(times.values(), default=0))

    rows = zip(columns["start"].lines, starts, durations, *amounts, strict=True)
    for row, (line, start, duration, gpus, gres, share, cpu, mebibytes) in enumerate(rows):
        gpus = gpus or gres
        if start is None:
            tally.add("Left out as never started", line)
            continue
        if not gpus:
            tally.add("Left out for holding no GPU", line)
            continue
        if duration is None:
            if ends is None:
                tally.add("Left out for having no duration", line)
                continue
            if ends[row]:
                duration = _between(start, times[ends[row]], zone, columns, row)
            elif duration := last - start:
                tally.add("Taken to run until the table's last time, for having no end", line)
        if not duration:
            tally.add("Left out for lasting no time", line)
            continue
        if gpus % 1 or 0 < share < 1000:
            tally.add("A part of a GPU counts as a whole one", line)
        yield Job(start, duration, math.ceil(gpus), "", int(cpu), int(mebibytes) << 20)


def _amounts(role: str, columns: Columns, layout: Layout) -> Sequence[float]:
    """For each row, with zero for no value."""
    if not (column := columns.get(role)):
        return bytes(len(columns["start"].lines))
    if slurm.lists_resources(column.name):
        values = slurm.read_gpus(column)
    else:
        values = read_numbers(column, layout.decimal_mark)
    for text, value in values.items():
        if value > _MOST[role]:
            raise column.fault(text, f"is more than {_MOST[role]:,}")
    return [values.get(text, 0) for text in column.texts]


def _durations(columns: Columns, layout: Layout) -> Sequence[float | None]:
    if not (column := columns.get("duration")):
        return [None] * len(columns["start"].lines)
    unit, sacct = _unit(column.name), slurm.lists_resources(columns["gpus"].name)
    seconds = read_durations(column, layout.decimal_mark, UNITS[unit], sacct)
    advice = f'if these are not {unit}, end the column\'s name with their unit, such as "(hours)"'
    for text, value in seconds.items():
        if value > _MAX_DURATION:
            raise column.fault(text, f"is longer than {_MAX_DURATION // _YEAR} years: {advice}")
    # A spreadsheet's difference of two dates is in days.
    lasting = {text: value for text, value in seconds.items() if value}
    if lasting and median(lasting.values()) < 1:
        text = min(lasting, key=lasting.__getitem__)
        raise column.fault(text, f"is under a second, as most are: {advice}")
    return [seconds.get(text) for text in column.texts]


def _between(start: float, end: float, zone: ZoneInfo, columns: Columns, row: int) -> float:
    if end < start:  # it may be in the hour that comes twice when the clocks go back
        end = datetime.fromtimestamp(end, zone).replace(fold=1).timestamp()
    if 0 <= end - start <= _MAX_DURATION:
        return end - start
    how = "before" if end < start else f"more than {_MAX_DURATION // _YEAR} years after"
    began, ended = (shown(columns[role].texts[row]) for role in ("start", "end"))
    column = columns["end"]
    cause = f"column {shown(column.name)}: {ended} is {how} the start, {began}"
    raise column.sheet.fault(column.lines[row], cause)


def _gaps(jobs: Sequence[Job], starts: Column, times: Mapping[str, float]) -> list[str]:
    """Refuses a stray date, which would make years of idle time. Notes the longest lesser gap."""

    def line_of(job: Job) -> int:
        return starts.line_of(next(text for text in starts.texts if times.get(text) == job.start))

    busy_until, longest, after = jobs[0].start, 0.0, 0
    for index, job in enumerate(jobs):
        if (gap := job.start - busy_until) > longest:
            longest, after = gap, index
        if (end := job.start + job.duration) > busy_until:
            busy_until = end
    notes = []
    if longest > _DOUBTFUL_GAP:
        # The side of the gap with fewer jobs is the one to suspect.
        side, job = ("after", jobs[after - 1]) if 2 * after < len(jobs) else ("before", jobs[after])
        quiet, line = f"for {longest // DAY:,.0f} days {side}", line_of(job)
        if longest > _MAX_GAP:
            cause = f"no job runs {quiet} this one: correct its date, or remove it"
            raise starts.sheet.fault(line, cause)
        notes.append(f"No job runs {quiet} the one on line {line}. That time counts as idle.")
    if busy_until - jobs[0].start > _MAX_SPAN:
        cause = f"the jobs span more than {_MAX_SPAN // _YEAR} years from this one on"
        raise starts.sheet.fault(line_of(jobs[0]), f"{cause}: check how their dates are spelled")
    return notes


def _why_none(columns: Columns, tally: Tally) -> str:
    reasons = tally.sentences()
    if not reasons:
        return "has no rows below its header"
    if slurm.lists_resources(columns["gpus"].name):
        reasons.append("sacct lists GPUs only if AccountingStorageTRES has gres/gpu.")
    return " ".join(["no job is left to replay.", *reasons])
