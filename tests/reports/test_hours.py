import pytest

from gpupoold.reports.hours import reclaims_a_day, week
from gpupoold.reports.records import Hour
from tests.support.results import MONDAY, at, report, timeline


def idle_by_hour(zone, first, *idle):
    start = at(first)
    hours = [Hour(start + n * 3600, 100, 100 - gpus, 0, 0) for n, gpus in enumerate(idle)]
    days = week(report(timezone=zone, start=start, end=start + len(idle) * 3600), hours)
    return {
        (day, hour): round(cell.idle, 6)
        for day, cells in enumerate(days)
        for hour, cell in enumerate(cells)
        if cell
    }


@pytest.mark.parametrize(
    ("zone", "first", "expected"),
    [
        ("UTC", "2027-03-01T00:00Z", {(0, 0): 8, (0, 1): 16, (0, 2): 32}),
        ("America/New_York", "2027-03-01T03:00Z", {(6, 22): 8, (6, 23): 16, (0, 0): 32}),
        ("Asia/Kolkata", "2027-03-01T00:00Z", {(0, 5): 8, (0, 6): 12, (0, 7): 24, (0, 8): 32}),
        ("Asia/Kathmandu", "2027-03-01T00:00Z", {(0, 5): 8, (0, 6): 10, (0, 7): 20, (0, 8): 32}),
        # 02:00 does not happen in spring, and happens twice in autumn.
        ("Europe/Berlin", "2027-03-28T00:00Z", {(6, 1): 8, (6, 3): 16, (6, 4): 32}),
        ("Europe/Berlin", "2027-10-31T00:00Z", {(6, 2): 12, (6, 3): 32}),
        # The clock changes in the middle of an hour of UTC.
        ("America/St_Johns", "2027-03-14T04:00Z", {(6, 0): 8, (6, 1): 12, (6, 3): 24, (6, 4): 32}),
    ],
)
def test_hours_fall_where_the_local_clock_puts_them(zone, first, expected):
    assert idle_by_hour(zone, first, 8, 16, 32) == expected


@pytest.mark.parametrize("first", [MONDAY, MONDAY + 2700])
def test_a_partial_hour_counts_for_its_length(first):
    hours = [Hour(first, 10, 0, 10, 0), Hour(MONDAY + 168 * 3600, 10, 0, 0, 0)]
    result = report(start=MONDAY + 2700, end=MONDAY + 169 * 3600)
    assert week(result, hours)[0][0].lent == 2


def test_a_gap_does_not_thin_out_the_reclaims():
    assert reclaims_a_day(report(), 84, timeline(168)) == 12
    assert reclaims_a_day(report(), 84, timeline(48)) == 42
    assert reclaims_a_day(report(end=MONDAY), 0, []) == 0
