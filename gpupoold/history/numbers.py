"""Reads a column of numbers or of durations, however its locale writes them."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress

from gpupoold.api.schema.checks import shown
from gpupoold.history.sheet import Column
from gpupoold.settings.units import parse_duration

_SPACES = " \xa0\u202f'\u2019"  # which stand between thousands, and are never a decimal mark
_SPELLINGS = {
    mark: (
        re.compile(
            rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})++|\d++|(?=[{point}]\d))"
            rf"(?:[{point}]\d*+)?(?:[eE][-+]?\d++)?"
        ),
        str.maketrans(point, ".", group + _SPACES),
    )
    for mark, point, group in (("point", ".", ","), ("comma", ",", "."))
}
# Slurm's 1-02:03:04, Python's "1 day, 2:03:04" and a spreadsheet's 26:03:04.
_CLOCK = re.compile(r"(?:(\d{1,9})(?:-| days?,? ))?(\d{1,9}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_TWO_PARTS = re.compile(r"(\d{1,9}):([0-5]\d(?:\.\d+)?)")


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern, _ in _SPELLINGS.values())


def read_numbers(
    column: Column, mark: str | None, texts: Iterable[str] | None = None
) -> dict[str, float]:
    """The value of each text, which is finite and not negative."""
    texts = column.distinct() if texts is None else list(texts)
    mark = mark or _decimal_mark(column, [text for text in texts if not text.isdecimal()])
    pattern, plain = _SPELLINGS[mark]
    values = {}
    for text in texts:
        if not pattern.fullmatch(text):
            kind = f" with a decimal {mark}" if is_number(text) else ""
            raise column.fault(text, f"is not a number{kind}")
        values[text] = value = float(text.translate(plain))
        if not 0 <= value < math.inf:
            raise column.fault(text, "is negative" if value < 0 else "is too large")
    return values


def _decimal_mark(column: Column, texts: list[str]) -> str:
    """The first number that can be read in only one way decides for the column."""
    doubtful = None
    for text in texts:
        fitting = [mark for mark, (pattern, _) in _SPELLINGS.items() if pattern.fullmatch(text)]
        if len(fitting) == 1:
            return fitting[0]
        if fitting and ("," in text or "." in text):
            doubtful = doubtful or text
    # Where the decimal mark is a comma, spreadsheets put semicolons or tabs between cells.
    if doubtful and ("," in doubtful or column.sheet.separator in ";\t"):
        cause = "may have thousands or decimals: give --decimal-mark point or --decimal-mark comma"
        raise column.fault(doubtful, cause)
    return "point"


def read_durations(column: Column, mark: str | None, unit: float, sacct: bool) -> dict[str, float]:
    """Seconds for each text. A plain number counts in `unit` seconds."""
    seconds, numbers = {}, []
    for text in column.distinct():
        if is_number(text):
            numbers.append(text)
        else:
            seconds[text] = _spelled(text, column, sacct)
    return seconds | {text: n * unit for text, n in read_numbers(column, mark, numbers).items()}


def _spelled(text: str, column: Column, sacct: bool) -> float:
    if match := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (float(n.replace(",", ".")) for n in match.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if match := _TWO_PARTS.fullmatch(text):
        if not sacct:
            both = f"{shown(text + ':00')} or {shown('0:' + text)}"
            raise column.fault(text, f"may be {both}: write durations as h:mm:ss")
        return int(match[1]) * 60 + float(match[2])
    with suppress(ValueError):
        return parse_duration(text.replace(" ", ""))
    raise column.fault(text, "is not a duration such as 5400, 1:30:00 or 1h30m")
