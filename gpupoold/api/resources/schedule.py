"""When a pool lends, as its owner writes it."""

from datetime import datetime
from functools import cache
from importlib import resources
from typing import Annotated, ClassVar, Literal, get_args
from zoneinfo import ZoneInfo

import attrs

from gpupoold.api.schema.fields import Field, Rule, Unit, needs

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
DAYS: tuple[Day, ...] = get_args(Day)  # in the order of date.weekday()

_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"


@cache
def zone_names() -> frozenset[str]:
    return frozenset(resources.files("tzdata").joinpath("zones").read_text("ascii").split())


@cache
def zone(name: str) -> ZoneInfo:
    """From the tzdata package alone, so that `validate` on a laptop agrees with the operator."""
    with resources.files("tzdata.zoneinfo").joinpath(name).open("rb") as file:
        return ZoneInfo.from_file(file, name)


def _minutes(text: str) -> int:
    return int(text[:2]) * 60 + int(text[3:])


def format_clock(minutes: int) -> str:
    return f"{minutes // 60:02}:{minutes % 60:02}"


TimeOfDay = Annotated[  # minutes after midnight
    int,
    Field(
        unit=Unit(_minutes, format_clock),
        pattern=_CLOCK,
        expects='a time of day such as "08:00" or "18:30"',
        max_size=16,
    ),
]
WallTime = Annotated[
    datetime,
    Field(
        unit=Unit(datetime.fromisoformat, lambda at: at.isoformat(timespec="minutes")),
        pattern=f"2[0-9]{{3}}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])T{_CLOCK}",
        expects="a local date and time such as 2027-03-01T08:00, with no seconds or offset",
        max_size=32,
    ),
]


@attrs.frozen
class Window:
    days: Annotated[
        tuple[Day, ...],
        "The days on which the window starts. Default: every day.",
        Field(min_size=1, max_size=7),
    ] = DAYS
    start: Annotated[
        TimeOfDay | None, "When it opens, as HH:MM. Omit start and end for the whole day."
    ] = None
    end: Annotated[
        TimeOfDay | None,
        "When it closes, as HH:MM up to 24:00. A time before start is on the next day.",
        Field(pattern=f"{_CLOCK}|24:00"),
    ] = None

    RULES: ClassVar = (
        needs("start", "end"),
        needs("end", "start"),
        Rule(
            "must differ from start (omit both for the whole day)",
            lambda self: "start" not in self or self["start"] != self.get("end"),
            "!has(self.start) || !has(self.end) || self.start != self.end",
            "end",
        ),
    )


@attrs.frozen
class Blackout:
    start: Annotated[WallTime, "When it begins, as YYYY-MM-DDTHH:MM in the pool's zone."]
    end: Annotated[WallTime, "When it is over, in the same form."]

    RULES: ClassVar = (
        Rule(
            "must be later than start",
            lambda self: self["start"] < self["end"],
            "timestamp(self.start + ':00Z') < timestamp(self.end + ':00Z')",
            "end",
        ),
    )


@attrs.frozen
class Schedule:
    mode: Annotated[
        Literal["always", "scheduled"],
        "Whether the pool is always open, or only in its windows. Default: always.",
    ] = "always"
    timezone: Annotated[
        str,
        "The IANA time zone of windows and blackouts. Default: UTC.",
        Field(
            max_size=64,
            rules=(
                Rule(
                    "unknown time zone: use an IANA name such as Europe/Berlin",
                    lambda name: name in zone_names(),
                ),
            ),
        ),
    ] = "UTC"
    windows: Annotated[
        tuple[Window, ...],
        "Weekly open hours, in local wall time. Windows that touch merge.",
        Field(max_size=64),
    ] = ()
    blackouts: Annotated[
        tuple[Blackout, ...],
        "Dated spans in which the pool is closed, whatever the mode.",
        Field(max_size=256),
    ] = ()

    RULES: ClassVar = (
        Rule(
            "needs at least one window when mode is scheduled",
            lambda self: self.get("mode") != "scheduled" or bool(self.get("windows")),
            "!has(self.mode) || self.mode != 'scheduled' || "
            "(has(self.windows) && size(self.windows) > 0)",
            "windows",
        ),
        # The default would lend around the clock, which is not what someone who wrote hours meant.
        Rule(
            "is required when there are windows: set it to scheduled to apply them",
            lambda self: "mode" in self or not self.get("windows"),
            "has(self.mode) || !has(self.windows) || size(self.windows) == 0",
            "mode",
        ),
    )
