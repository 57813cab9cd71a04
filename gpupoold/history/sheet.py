"""Finds the header and the rows of a table, as a spreadsheet or sacct saves it."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from pathlib import Path

import attrs

from gpupoold.api.schema.checks import shown
from gpupoold.settings.files import FileError

_SEPARATORS = ",;\t|"
_HEADER_ROWS = 50  # among which the header is looked for
_HEADER_CHARACTERS = 1 << 16
_LISTED = 12
_LINE = re.compile(r".*\n|.+")
_TOTALS = frozenset({"total", "totals", "grand total", "subtotal", "sum", "summe", "average"})
_DATED = re.compile(r"\d[-/:]\d|\d\.\d+\.\d")
_MISSING = frozenset({"", "-", "unknown", "none", "null", "n/a", "na", "nat"})

Row = tuple[int, list[str]]  # its first line, and its cells


def key_of(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def listed(values: Sequence[str]) -> str:
    more = f" and {len(values) - _LISTED:,} more" if len(values) > _LISTED else ""
    return ", ".join(map(shown, values[:_LISTED])) + more


@attrs.define
class Tally:
    """How many rows each remark is about, and the first of them."""

    _counts: Counter[str] = attrs.Factory(Counter)
    _first: dict[str, int] = attrs.Factory(dict)

    def add(self, remark: str, line: int) -> None:
        self._counts[remark] += 1
        self._first.setdefault(remark, line)

    def first_line(self) -> int | None:
        return min(self._first.values(), default=None)

    def sentences(self) -> list[str]:
        return [
            f"{remark}: {count:,} rows, the first on line {self._first[remark]}."
            if count > 1
            else f"{remark}: line {self._first[remark]}."
            for remark, count in self._counts.items()
        ]


@attrs.frozen
class Sheet:
    path: Path
    text: str = attrs.field(repr=False)
    separator: str
    header: Sequence[str]
    line: int  # the header's last
    # sacct quotes nothing, so a separator in one of these columns looks like any other.
    free_text: Sequence[int] | None = None

    def fault(self, line: int, cause: str) -> FileError:
        return FileError(self.path, f"line {line}: {cause}")

    def find(self, name: str, *, typed: bool = False) -> int | None:
        """Only a name that the user `typed` chooses among columns by its exact spelling."""
        spelled = [i for i, each in enumerate(self.header) if typed and each == name]
        alike = [i for i, each in enumerate(self.header) if key_of(each) == key_of(name)]
        found = spelled or alike
        if len(found) > 1:
            places = f"columns {found[0] + 1} and {found[1] + 1}"
            called = shown(self.header[found[0]])
            raise self.fault(self.line, f"{places} are both called {called}: rename one")
        return found[0] if found else None

    def lacks(self, what: str, advice: str = "") -> FileError:
        names = listed([name for name in self.header if name])
        return self.fault(self.line, f"no column {what} among {names}{advice and ': '}{advice}")

    def rows(self, used: Sequence[int], tally: Tally) -> Iterator[Row]:
        """The rows that hold data, each with a cell for every named column.

        The first of the `used` columns tells them from totals and from another header.
        """
        named = max(i for i, name in enumerate(self.header) if name) + 1
        telling = used[0]
        for line, cells in self._split():
            # Nearly every row passes here, on a look at two cells.
            regular = len(cells) == len(self.header) and cells[telling][:1].isdigit()
            if regular and cells[0].lower() not in _TOTALS:
                yield line, cells
                continue
            filled = [text for cell in cells if (text := cell.strip())]
            cell = cells[telling].strip() if telling < len(cells) else ""
            if not filled or cell == self.header[telling]:  # as in two files that were joined
                continue
            labels = (text.lower().rstrip(":") for text in (filled[0], cell))
            if not _TOTALS.isdisjoint(labels) and not _DATED.search(cell):
                tally.add("Left out as totals", line)
            elif len(filled) == 1 and not filled[0][0].isdigit():
                tally.add("Left out as a remark", line)
            elif self.free_text and len(cells) > len(self.header):
                yield line, self._rejoined(line, cells, used, self.free_text)
            elif len(cells) < named or any(map(str.strip, cells[len(self.header) :])):
                raise self.fault(line, f"has {len(cells)} cells, and the header has {named}")
            else:
                yield line, cells

    def _split(self) -> Iterator[Row]:
        reader = csv.reader(
            islice(_lines(self.text), self.line, None),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.free_text is None else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,  # or a quote that is never closed would swallow the rows below it
        )
        line = self.line + 1
        try:
            for cells in reader:
                yield line, cells
                line = self.line + reader.line_num + 1
        except csv.Error as error:
            cause = "a quote is not closed where its cell ends, or the cell is too long"
            raise self.fault(line, f"{cause} ({str(error).expandtabs(1)})") from None

    def _rejoined(
        self, line: int, cells: list[str], used: Sequence[int], free: Sequence[int]
    ) -> list[str]:
        first, last = min(free), max(free)
        if first < last and any(first <= index <= last for index in used):
            names = listed([self.header[index] for index in free])
            cause = f"one of {names} holds a {shown(self.separator)}"
            raise self.fault(line, f"{cause}: leave them out of the table, or put them last")
        end = first + 1 + len(cells) - len(self.header)
        return [*cells[:first], self.separator.join(cells[first:end]), *cells[end:]]


@attrs.frozen
class Column:
    """The values of one column, in the rows that are read."""

    sheet: Sheet
    name: str
    lines: Sequence[int] = attrs.field(repr=False)
    texts: Sequence[str] = attrs.field(repr=False)  # empty where there is no value

    def distinct(self) -> list[str]:
        return [text for text in dict.fromkeys(self.texts) if text]

    def line_of(self, text: str) -> int:
        return self.lines[self.texts.index(text)]

    def fault(self, text: str, cause: str) -> FileError:
        where = f"column {shown(self.name)}"
        return self.sheet.fault(self.line_of(text), f"{where}: {shown(text)} {cause}")


def read_columns(
    sheet: Sheet, rows: Iterator[Row], places: Mapping[str, int], most: int
) -> dict[str, Column]:
    lines: list[int] = []
    picked: list[str] = []  # row after row
    pick = itemgetter(*places.values())
    for line, cells in islice(rows, most + 1):
        lines.append(line)
        picked += pick(cells)
    if len(lines) > most:
        raise FileError(sheet.path, f"has more than {most:,} rows")
    columns = {}
    for place, (role, index) in enumerate(places.items()):
        stripped = map(str.strip, picked[place :: len(places)])
        texts = ["" if text.lower() in _MISSING else text for text in stripped]
        columns[role] = Column(sheet, sheet.header[index], lines, texts)
    return columns


def find_sheet(path: Path, text: str, score: Callable[[list[str]], int]) -> Sheet:
    """The header is the first row with the highest score, and if possible with several names."""
    head = text[:_HEADER_CHARACTERS]
    stated = re.match(r'"?sep=([^\w"\n ])', head, re.IGNORECASE)  # for Excel
    sheets = []
    for separator in stated[1] if stated else _SEPARATORS:
        reader = csv.reader(_lines(head), delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):  # it was another separator, then
            for cells in islice(reader, _HEADER_ROWS):
                header = [cell.strip() for cell in cells]
                if any(header):
                    rank = score(header), sum(map(bool, header)) > 1, -reader.line_num, len(header)
                    sheets.append((rank, Sheet(path, text, separator, header, reader.line_num)))
    if not sheets:
        raise FileError(path, "is empty")
    return max(sheets, key=lambda each: each[0])[1]


def _lines(text: str) -> Iterator[str]:
    """One at a time, where a StringIO would take four bytes for each character of the file."""
    return map(re.Match.group, _LINE.finditer(text))
