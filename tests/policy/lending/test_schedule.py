from datetime import UTC, datetime, timedelta
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.api.resources.schedule import DAYS, Schedule, zone
from gpupoold.api.schema.convert import structure
from gpupoold.policy.lending.schedule import Opening, opening

MINUTE = timedelta(minutes=1)
NIGHTS = {"days": ["mon", "tue", "wed", "thu", "fri"], "start": "18:00", "end": "08:00"}
WEEKEND = {"days": ["sat", "sun"]}

# A zone, and a day on which its clock jumps.
JUMPS = [
    ("Europe/Berlin", "2027-03-28"),
    ("Europe/Berlin", "2027-10-31"),
    ("America/New_York", "2027-03-14"),
    ("America/New_York", "2027-11-07"),
    ("Australia/Lord_Howe", "2027-04-04"),  # by half an hour
    ("Australia/Lord_Howe", "2027-10-03"),
    ("America/Santiago", "2024-04-07"),  # at midnight, back into the day before
    ("America/Santiago", "2024-09-08"),
    ("Pacific/Apia", "2011-12-30"),  # over a whole day
]


def schedule(*windows, timezone="UTC", blackouts=()):
    return {
        "mode": "scheduled" if windows else "always",
        "timezone": timezone,
        "windows": list(windows),
        "blackouts": [{"start": start, "end": end} for start, end in blackouts],
    }


def utc(text):
    return text and datetime.fromisoformat(text).replace(tzinfo=UTC)


def sunday(start, end):
    return schedule({"days": ["sun"], "start": start, "end": end}, timezone="Europe/Berlin")


# 2027-03-01 is a Monday. Berlin skips 02:00-03:00 on 03-28, and has it twice on 10-31.
TABLE = {
    "always is open for ever": (schedule(), "2027-03-01T12:00", True, None),
    "so are windows that cover the week": (schedule({}), "2027-03-28T01:00", True, None),
    "the start is inside": (schedule(NIGHTS), "2027-03-01T18:00", True, "2027-03-02T08:00"),
    "the end is outside": (schedule(NIGHTS), "2027-03-02T08:00", False, "2027-03-02T18:00"),
    "the last instant is inside": (
        *(schedule(NIGHTS), "2027-03-02T07:59:59.999999"),
        *(True, "2027-03-02T08:00"),
    ),
    "Monday's small hours belong to Sunday": (
        *(schedule(NIGHTS, WEEKEND), "2027-03-01T03:00"),
        *(False, "2027-03-01T18:00"),
    ),
    "Friday night ends on Saturday": (
        *(schedule(NIGHTS), "2027-03-06T03:00"),
        *(True, "2027-03-06T08:00"),
    ),
    "windows that touch merge": (
        *(schedule(NIGHTS, WEEKEND), "2027-03-05T19:00"),
        *(True, "2027-03-08T00:00"),
    ),
    "a blackout closes a pool that is always open, years ahead": (
        *(schedule(blackouts=[("2999-01-01T00:00", "2999-01-02T00:00")]), "2027-03-01T00:00"),
        *(True, "2999-01-01T00:00"),
    ),
    "a blackout is in the pool's zone, and lasts to the next window": (
        schedule(
            NIGHTS, timezone="Asia/Tokyo", blackouts=[("2027-01-01T00:00", "2027-03-01T12:00")]
        ),
        *("2027-01-05T12:00", False, "2027-03-01T09:00"),
    ),
    "a window within the skipped hour waits a week": (
        *(sunday("02:10", "02:50"), "2027-03-27T12:00"),
        *(False, "2027-04-04T00:10"),
    ),
    "a close within the skipped hour comes with the jump": (
        *(sunday("00:00", "02:30"), "2027-03-28T00:00"),
        *(True, "2027-03-28T01:00"),
    ),
    "a close within the repeated hour comes the first time": (
        *(sunday("00:00", "02:30"), "2027-10-30T23:00"),
        *(True, "2027-10-31T00:30"),
    ),
}


@pytest.mark.parametrize(("written", "at", "is_open", "until"), TABLE.values(), ids=TABLE)
def test_opening(written, at, is_open, until):
    assert opening(structure(written, Schedule), utc(at)) == Opening(is_open, utc(until))


def oracle(written, at):
    """Reads the wall clock and compares text, sharing no code with the real thing."""
    wall = at.astimezone(zone(written["timezone"])).isoformat()[:16]
    clock, weekday = wall[11:], datetime.fromisoformat(wall).weekday()
    if any(each["start"] <= wall < each["end"] for each in written["blackouts"]):
        return False
    for window in written["windows"]:
        start, end = window.get("start", "00:00"), window.get("end", "24:00")
        today, yesterday = DAYS[weekday] in window["days"], DAYS[weekday - 1] in window["days"]
        if start < end and today and start <= clock < end:
            return True
        if start > end and ((today and clock >= start) or (yesterday and clock < end)):
            return True
    return written["mode"] == "always"


CLOCKS = st.builds(
    "{:02}:{:02}".format,
    st.sampled_from([0, 1, 1, 2, 2, 3, 12, 23]),  # mostly where clocks jump
    st.sampled_from([0, 1, 30, 45, 59]),
)
DAY_LISTS = st.lists(st.sampled_from(DAYS + ("sat", "sun") * 3), min_size=1, max_size=5)
WINDOWS = st.fixed_dictionaries({"days": DAY_LISTS}) | st.fixed_dictionaries(
    {"days": DAY_LISTS, "start": CLOCKS, "end": CLOCKS | st.just("24:00")}
).filter(lambda window: window["start"] != window["end"])


@pytest.mark.parametrize(("timezone", "day"), JUMPS)
@settings(max_examples=10)
@given(data=st.data())
def test_every_change_is_where_a_minute_by_minute_oracle_puts_it(timezone, day, data):
    days = st.sampled_from([0, 0, 0, -1, 1, -5]).map(lambda n: utc(day) + timedelta(days=n))
    walls = st.builds("{:%Y-%m-%d}T{}".format, days, CLOCKS)
    blackouts = st.lists(st.sets(walls, min_size=2, max_size=2).map(sorted), max_size=2)
    windows = data.draw(st.lists(WINDOWS, max_size=3))
    written = schedule(*windows, timezone=timezone, blackouts=data.draw(blackouts))
    parsed = structure(written, Schedule)
    minutes = [utc(day) + n * MINUTE for n in range(-2 * 1440, 2 * 1440)]

    for is_open, run in groupby(minutes, lambda at: oracle(written, at)):
        run = list(run)
        answers = {
            opening(parsed, at) for at in (*run[::97], run[-1], run[-1] + timedelta(seconds=59.5))
        }
        assert len(answers) == 1, "the answer changed within one opening"
        answer = answers.pop()
        assert answer.open == is_open
        if run[-1] < minutes[-1]:
            assert answer.until == run[-1] + MINUTE
        else:
            assert answer.until is None or answer.until > run[-1]


def test_a_blackout_over_each_window_for_years_ends_at_the_first_that_is_left():
    mondays = [utc("2027-03-01") + timedelta(weeks=n) for n in range(256)]
    blackouts = [(f"{day:%Y-%m-%d}T00:00", f"{day:%Y-%m-%d}T23:00") for day in mondays]
    window = {"days": ["mon"], "start": "09:00", "end": "10:00"}
    parsed = structure(schedule(*[window] * 64, blackouts=blackouts), Schedule)
    answer = opening(parsed, mondays[0])
    assert answer == Opening(False, mondays[-1] + timedelta(weeks=1, hours=9))
    assert opening(parsed, mondays[0] + timedelta(seconds=59)) is answer, "it searched again"
