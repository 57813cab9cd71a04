"""Tells from a table's header what each of its columns holds."""

import re
from collections.abc import Sequence

from gpupoold.api.schema.checks import shown
from gpupoold.history import slurm
from gpupoold.history.layout import Layout
from gpupoold.history.sheet import Sheet, key_of
from gpupoold.settings.errors import UserError

# A job holds no GPU while it queues, so these count only in a table with no start.
_SUBMITTED = "submit submit_time submitted submitted_at creation_time created created_at"
# Of several that a table has, the first counts.
_NAMES = {
    "start": "start start_time started started_at scheduled_time start_date timestamp "
    + _SUBMITTED,
    "duration": "duration elapsed_raw elapsed elapsed_time run_time",
    "end": "end end_time ended ended_at finished finished_at finish_time deletion_time end_date",
    "gpus": "gpus num_gpus num_gpu gpu_count gpu_num n_gpus gpu AllocTRES AllocGRES ReqTRES",
}
_KEYS = {role: [key_of(name) for name in names.split()] for role, names in _NAMES.items()}
_EXTRAS = {"cpu": "cpu_milli", "memory": "memory_mib", "share": "gpu_milli"}  # Alibaba's

UNITS = {"milliseconds": 0.001, "seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}
_SUFFIXES = {
    spelling: spellings.split()[0]
    for spellings in (
        "milliseconds millis msec ms",
        "seconds second secs sec s",
        "minutes minute mins min m",
        "hours hour hrs hr h",
        "days day d",
        "utc",
    )
    for spelling in spellings.split()
}


def suffix_of(name: str) -> tuple[str, str]:
    """The name without a last word that is a unit or UTC, and that word in full."""
    *words, last = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_a-zA-Z]+", name) or [""]
    suffix = _SUFFIXES.get(last.lower(), "")
    if suffix and words[-1:] == ["in"]:
        words.pop()
    return (" ".join(words), suffix) if suffix else (name, "")


def is_submission(name: str) -> bool:
    return key_of(suffix_of(name)[0]) in map(key_of, _SUBMITTED.split())


def score(header: Sequence[str], layout: Layout) -> int:
    """How much a row looks like the header of a table of jobs."""
    keys = {key_of(spelling) for name in header for spelling in (name, suffix_of(name)[0])}
    return sum(
        not keys.isdisjoint([key_of(given), *_KEYS[role]] if given else _KEYS[role])
        for role, given in _given(layout).items()
    )


def choose(sheet: Sheet, layout: Layout) -> dict[str, int]:
    """The place of the start, of the GPUs, of the duration or the end, and of any extras."""
    if layout.duration_column and layout.end_column:
        raise UserError("give --duration-column or --end-column, and not both")
    given = _given(layout)
    if layout.end_column or layout.duration_column:
        del given["duration" if layout.end_column else "end"]
    found = {role: _find(sheet, role, name) for role, name in given.items()}
    found |= {role: sheet.find(name) for role, name in _EXTRAS.items()}
    places = {role: index for role, index in found.items() if index is not None}
    for roles, what in (
        (["start"], "says when a job started"),
        (["duration", "end"], "says how long a job ran"),
        (["gpus"], "says how many GPUs a job held"),
    ):
        if places.keys().isdisjoint(roles):
            flags = " or ".join(f"--{role}-column" for role in roles)
            advice = f"run {slurm.COMMAND}" if slurm.is_sacct(sheet) else f"name it with {flags}"
            raise sheet.lacks(what, advice)
    return places


def _given(layout: Layout) -> dict[str, str | None]:
    return {role: getattr(layout, f"{role}_column") for role in _NAMES}


def _find(sheet: Sheet, role: str, given: str | None) -> int | None:
    if given:
        if (index := sheet.find(given, typed=True)) is None:
            raise sheet.lacks(f"is called {shown(given)} (--{role}-column)")
        return index
    # "GPU hours" are no count of GPUs.
    bare = {key_of(name if role == "gpus" else suffix_of(name)[0]): name for name in sheet.header}
    bare |= {key_of(name): name for name in sheet.header}
    return next((sheet.find(bare[key]) for key in _KEYS[role] if key in bare), None)
