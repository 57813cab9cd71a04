"""What is particular to the output of Slurm's sacct."""

import re
from collections.abc import Iterator

import attrs

from gpupoold.history.sheet import Column, Row, Sheet, Tally, key_of

COMMAND = (
    "sacct --allusers --allocations --duplicates --truncate --parsable2 --starttime now-30days"
    " --format JobID,Start,Elapsed,AllocTRES"
)

_FIELDS = re.compile(r"\b(JobID(Raw)?|(Alloc|Req)[TG]RES)\b")
_FREE_TEXT = re.compile("jobname|(admin|system)?comment|constraints|submitline|workdir|extra")
_STEP = re.compile(r"[0-9][0-9_+]*\..+")
# gres/gpu=4 and gres/gpu:a100=4 of a TRES, and gpu:4 and gpu:a100:4 of a GRES. Some releases
# wrote the number by which Slurm knows the name gpu.
_GPU = re.compile(r"(?:gres/)?(?:gpu|7696487)(?:[:=]|$)")
_COUNT = re.compile(r"[^:=]+(:[^:=]+)?[:=]([0-9]{1,9})(K?)(?:\(.*)?")


def is_sacct(sheet: Sheet) -> bool:
    return any(map(_FIELDS.search, sheet.header))


def lists_resources(name: str) -> bool:
    return key_of(name).endswith(("tres", "gres"))


def as_printed(sheet: Sheet) -> Sheet:
    """Takes quotes as text, unless a spreadsheet has saved the table since."""
    if sheet.separator != "|" or sheet.text.startswith('"'):
        return sheet
    free = [i for i, name in enumerate(sheet.header) if _FREE_TEXT.fullmatch(key_of(name))]
    return attrs.evolve(sheet, free_text=free)


def allocations(rows: Iterator[Row], job_id: int, start: int, tally: Tally) -> Iterator[Row]:
    """Each run of a job once. Its steps use the job's own GPUs."""
    seen = set()
    for line, cells in rows:
        run = f"{cells[job_id].strip()} {cells[start].strip()}"
        if _STEP.fullmatch(cells[job_id].strip()):
            tally.add("Left out as steps of a job", line)
        elif run in seen:  # where the periods of two reports meet
            tally.add("Left out as repeats of a job's ID and start", line)
        else:
            seen.add(run)
            yield line, cells


def read_gpus(column: Column) -> dict[str, float]:
    return {text: _gpus(text, column) for text in column.distinct()}


def _gpus(text: str, column: Column) -> int:
    total, typed = 0, 0
    for item in filter(_GPU.match, map(str.strip, text.split(","))):
        if not (match := _COUNT.fullmatch(item)):
            raise column.fault(text, "has no whole number of GPUs")
        count = int(match[2]) * (1024 if match[3] else 1)
        total, typed = (total, typed + count) if match[1] else (total + count, typed)
    return total or typed  # the total includes those that are also listed by type
