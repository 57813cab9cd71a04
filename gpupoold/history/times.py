"""Reads a table's columns of times, which are dates or else numbers."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import cache

from dateutil import parser  # type: ignore[import-untyped]

from gpupoold.api.schema.checks import shown
from gpupoold.history.columns import UNITS, suffix_of
from gpupoold.history.layout import Layout
from gpupoold.history.numbers import is_number, read_numbers
from gpupoold.history.sheet import Column

_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (2000, 2100))
_MAX_LENGTH = 64

_ZERO = 2024, 1, 1  # for times that count from the start of a trace
_SERIAL_ZERO = datetime(1899, 12, 30, tzinfo=UTC).timestamp()
_SERIALS = 36526, 54789  # the years 2000 to 2049
_EPOCH_UNITS = {"nanoseconds": 1e9, "microseconds": 1e6, "milliseconds": 1e3, "seconds": 1}
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+\d+")  # as a spreadsheet shows a long number

_COMPACT = re.compile(r"20\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?")
_NUMERIC = re.compile(r"(?<![\d:])(\d{4}|\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d?)(?![\d:])\.?")
_MINUTES = re.compile(r"(?<=\d):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?![\d:])")
# dateutil would turn the sign round for a name before an offset, and refuse one after it.
_BESIDE_OFFSET = re.compile(r"\b(UTC|GMT)(?=[+-])|(?<=:\d\d [+-]\d{4}) [A-Z]{3,5}\b")
# Both are leap years and long months. A date that depends on which is the default lacks a part.
_DEFAULTS = datetime(2004, 1, 1), datetime(2008, 3, 3)  # noqa: DTZ001

Times = dict[str, float]  # for each text


def read_times(columns: Sequence[Column], layout: Layout, zone: tzinfo) -> tuple[Times, list[str]]:
    """Unix times, and notes. Starts and ends are read together, so that they are read alike."""
    texts = {text: column for column in reversed(columns) for text in column.distinct()}
    if not texts:
        return {}, []
    sample = [text for column in columns for text in column.distinct()[:100]]
    zone = UTC if suffix_of(columns[0].name)[1] == "utc" else zone
    if 2 * sum(map(is_number, sample)) > len(sample) and not all(map(_COMPACT.fullmatch, texts)):
        times, notes = _counted(columns, texts, layout, zone)
    else:
        times, notes = _dated(texts, layout, zone)
    for text, time in times.items():
        if not _EARLIEST <= time < _LATEST:
            raise texts[text].fault(text, "is not between the years 2000 and 2099")
    return times, notes


def _counted(
    columns: Sequence[Column], texts: dict[str, Column], layout: Layout, zone: tzinfo
) -> tuple[Times, list[str]]:
    numbers: Times = {}
    for column in columns:
        numbers |= read_numbers(column, layout.decimal_mark)
    # Quartiles, so that a stray value is refused and does not change how the others are read.
    ordered = sorted(numbers.values())
    low, high = ordered[len(ordered) // 4], ordered[len(ordered) * 3 // 4]
    for unit, scale in _EPOCH_UNITS.items():
        if high >= _EARLIEST * scale:
            if rounded := next(filter(_ROUNDED.fullmatch, numbers), None):
                cause = "has lost its last digits: format the column as numbers, and save it again"
                raise texts[rounded].fault(rounded, cause)
            return {text: n / scale for text, n in numbers.items()}, [f"Times are Unix {unit}."]

    unit = suffix_of(columns[0].name)[1]
    if unit not in UNITS and _SERIALS[0] <= low and high < _SERIALS[1]:
        if not all(n.is_integer() for n in ordered):
            note = f"Times are a spreadsheet's days since 1900, in {zone}."
            return {text: _serial(n, zone) for text, n in numbers.items()}, [note]
        if ordered[0] >= _SERIALS[0]:
            text = next(iter(numbers))
            cause = "may be a spreadsheet's day or a count of seconds: format the column as dates"
            raise texts[text].fault(text, f'{cause}, or end its name with "(s)"')
    unit = unit if unit in UNITS else "seconds"
    zero = datetime(*_ZERO, tzinfo=zone)
    note = (
        f"Times are {unit} from an unknown start, for which {zero:%Y-%m-%d} 00:00 in {zone} stands."
        " Dates, weekdays and hours of the day mean nothing."
    )
    origin = zero.timestamp()
    return {text: origin + n * UNITS[unit] for text, n in numbers.items()}, [note]


def _serial(days: float, zone: tzinfo) -> float:
    # To the second, since a spreadsheet writes few digits of the fraction.
    wall = round(_SERIAL_ZERO + min(days, 2 * _SERIALS[1]) * 86400)
    return datetime.fromtimestamp(wall, UTC).replace(tzinfo=zone).timestamp()


def _dated(texts: dict[str, Column], layout: Layout, zone: tzinfo) -> tuple[Times, list[str]]:
    spelled = _parser(layout.date_order or _date_order(texts), zone)
    times, example, local, timed = {}, "", False, False
    for text, column in texts.items():
        try:
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                moment, example = spelled(text), example or text
            if not moment.tzinfo:  # twice as fast as replace()
                moment, local = datetime.combine(moment, moment.time(), zone), True
            times[text], timed = moment.timestamp(), timed or any(moment.timetuple()[3:6])
        except KeyError as unknown:
            cause = f"is in the zone {unknown.args[0]}: give a --timezone that has this name"
            raise column.fault(text, f"{cause}, such as Europe/Berlin for CET") from None
        except (ValueError, ArithmeticError):
            order = f" in the order {layout.date_order}" if layout.date_order else ""
            raise column.fault(text, f"is not a date{order}, such as 2027-03-04 13:05") from None
    notes = [f"Times with no offset are in {zone}."] if local else []
    if example:
        moment = spelled(example)
        notes.append(f"{shown(example)} is read as {moment.day} {moment:%B %Y, %H:%M}.")
    if not timed:
        notes.append("The dates have no time of day, so every job starts at midnight.")
    return times, notes


def _date_order(texts: dict[str, Column]) -> str:
    """A number over 12 decides for all dates."""
    proofs: dict[str, str] = {}
    doubtful = None
    for text, first, mark, second in _year_last(texts):
        if first > 12 >= second or second > 12 >= first:
            proofs.setdefault("dmy" if first > 12 else "mdy", text)
        elif first != second and mark != ".":  # no country puts the month first with points
            doubtful = doubtful or text
    if len(proofs) > 1:
        one, other = proofs.values()
        place = f"{shown(one)} on line {texts[one].line_of(one)}"
        raise texts[other].fault(other, f"has its day and month in another order than {place}")
    if doubtful and not proofs:
        cause = "may have its day or its month first: give --date-order dmy or --date-order mdy"
        raise texts[doubtful].fault(doubtful, cause)
    return next(iter(proofs), "dmy")


def _year_last(texts: dict[str, Column]) -> Iterator[tuple[str, int, str, int]]:
    for text in texts:
        if not text[:4].isdigit() and (match := _NUMERIC.search(text)) and len(match[1]) < 4:
            yield text, int(match[1]), match[2], int(match[3])


def _parser(order: str, zone: tzinfo) -> Callable[[str], datetime]:
    # dateutil would swap a day and a month that do not fit, so it is given them in ISO's order.
    def iso(match: re.Match[str]) -> str:
        places = "ymd" if len(match[1]) == 4 else order
        year, month, day = (int(match.group(1, 3, 4)[places.index(part)]) for part in "ymd")
        return f"{date(year if year > 99 else 2000 + year, month, day)} "

    @cache
    def parse(text: str) -> datetime:
        text = _BESIDE_OFFSET.sub("", _NUMERIC.sub(iso, text.upper(), count=1))
        wall, other = (parser.parse(text, default=day, ignoretz=True) for day in _DEFAULTS)
        if wall != other:
            raise ValueError(text)

        def named(abbreviation: str | None, offset: int | None) -> tzinfo | None:
            if offset is not None:
                return timezone(timedelta(seconds=offset))
            for local in (wall.replace(tzinfo=zone, fold=fold) for fold in (0, 1)):
                if local.tzname() == abbreviation:
                    return timezone(local.utcoffset() or timedelta())
            if abbreviation:
                raise KeyError(abbreviation)
            return None

        moment: datetime = parser.parse(text, default=wall, tzinfos=named)
        return moment

    def spelled(text: str) -> datetime:
        if len(text) > _MAX_LENGTH:
            raise ValueError(text)
        if not (match := _MINUTES.search(text)):
            return parse(text)
        # dateutil is slow, so it is asked once for each hour.
        hour = parse(f"{text[: match.start()]}:00{text[match.end() :]}")
        seconds = int(match[1]) * 60 + float((match[2] or "0").replace(",", "."))
        return hour + timedelta(seconds=seconds)

    return spelled
