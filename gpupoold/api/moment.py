"""A time as people type it, such as `22:00`, `sat 2am` or `2027-03-01 22:00 Europe/Berlin`."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NoReturn, Self

import attrs
from dateutil import parser  # type: ignore[import-untyped]

from gpupoold.api.resources.schedule import DAYS, zone, zone_names

_EXAMPLES = 'write a time such as "22:00", "sat 2am" or "2027-03-01 22:00 Europe/Berlin"'
_MAX_LENGTH = 100
# What a time is tried out on: the shortest month, so that what parses then parses on any day.
_ANY_DAY = datetime(2001, 2, 1)  # noqa: DTZ001
_WEEKDAY = re.compile(rf"\b({'|'.join(DAYS)})", re.IGNORECASE)
_MONTH = re.compile(r"JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC")
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}
_SPELLINGS = {
    r"\bnoon\b": "12:00",
    r"([ap])\.m\.?": r"\1m",
    r"\b(UTC|GMT)(?=[+-])": "",  # dateutil would turn the sign round, as POSIX does
}
_IANA_NAME = re.compile(r"\[?\b([A-Za-z]+/[-+\w/]+)\]?")
_DAY_OR_MONTH_FIRST = re.compile(r"(^|\s)\d{1,2}[-/.]\d")
# dateutil takes a lone number for a day of the month, where people mean an hour.
_EXACT = re.compile(r"\d:\d\d|\d\s*[ap]m|\d{4}-\d\d-\d\d|\d{8}T\d{4}", re.IGNORECASE)


@attrs.frozen
class Moment:
    text: str  # without the words that dateutil does not know
    days_ahead: int = 0
    zone: tzinfo | None = None  # if it names one
    has_year: bool = True

    @classmethod
    def parse(cls, typed: str) -> Self:
        def refuse(cause: str) -> NoReturn:
            raise ValueError(f"{typed[:_MAX_LENGTH]!r} {cause}") from None

        def offset(abbreviation: str | None, seconds: int | None) -> tzinfo | None:
            if seconds is None and abbreviation:
                raise KeyError(abbreviation)
            return None if seconds is None else timezone(timedelta(seconds=seconds))

        if typed.lower() == "now":
            return cls(datetime.now(UTC).isoformat(), zone=UTC)
        # A window may end at 24:00, which is the next day's first minute.
        (text, days), named = re.subn(r"(?<![\d:+-])24:00", "00:00", typed, count=1), None
        if found := _IANA_NAME.search(text):
            names = {each.lower(): each for each in zone_names()}
            if not (name := names.get(found[1].lower())):
                refuse("has an unknown time zone: use an IANA name such as Europe/Berlin")
            text, named = text.replace(found[0], " "), zone(name)
        if relative := re.search("|".join(_DAYS_AHEAD), text, re.IGNORECASE | re.ASCII):
            text, days = text.replace(relative[0], " "), days + _DAYS_AHEAD[relative[0].lower()]
        for spelling, plain in _SPELLINGS.items():
            text = re.sub(spelling, plain, text, flags=re.IGNORECASE)
        text = text.upper().strip()  # dateutil knows a zone only in capitals
        if _DAY_OR_MONTH_FIRST.search(text):
            refuse(f"can be read in more than one way: {_EXAMPLES}")
        if len(text) > _MAX_LENGTH or not _EXACT.search(text):
            refuse(f"is not a time: {_EXAMPLES}")
        try:
            sample = parser.parse(text, default=_ANY_DAY, tzinfos=offset)
        except KeyError as unknown:
            refuse(f"has the ambiguous zone {unknown.args[0]}: use one such as Europe/Berlin")
        except (ValueError, ArithmeticError):
            refuse(f"is not a time: {_EXAMPLES}")
        weekday = _WEEKDAY.search(text)  # dateutil lets a date win over it in silence
        dated = sample.year != _ANY_DAY.year
        if weekday and not dated and (relative or _MONTH.search(text)):
            refuse("names its day twice: leave out the weekday, or give a date with its year")
        if weekday and dated and DAYS[sample.weekday()] != weekday[1].lower():
            refuse(f"contradicts itself: that date is a {sample:%A}")
        if not 2000 <= sample.year < 3000:
            refuse("is not between the years 2000 and 2999")
        if named and sample.tzinfo and sample.utcoffset() != named.utcoffset(sample):
            refuse("has two time zones")
        return cls(text, days, named or sample.tzinfo, dated)

    def resolve(self, now: datetime) -> datetime:
        """In the zone of `now`. No date is today. A weekday, or a date with no year, is to come."""
        today = now.replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=None, fold=0)
        wall: datetime = parser.parse(self.text, default=today, ignoretz=True)
        if wall < today and not self.has_year:
            wall = wall.replace(year=wall.year + 1)
        wall += timedelta(days=self.days_ahead)
        # By way of UTC, so that a time which daylight saving skips shows what it was taken for.
        return wall.replace(tzinfo=now.tzinfo).astimezone(UTC).astimezone(now.tzinfo)
