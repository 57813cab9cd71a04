import re
from itertools import pairwise

import pytest

from gpupoold.reports.records import Hour
from gpupoold.reports.timeline import HEIGHT, WIDTH, chart
from tests.support.results import MONDAY, at, report, timeline


def shapes(path):
    """The corners of each closed shape."""
    for x, y, moves in re.findall(r"M(\S+) ([^V]+)([^Z]+)Z", path):
        corners = [(float(x), float(y))]
        for axis, to in re.findall("([HV])([^HV]+)", moves):
            x, y = corners[-1]
            corners.append((float(to), y) if axis == "H" else (x, float(to)))
        yield corners


def area(path):
    return sum((b[0] - a[0]) * -a[1] for corners in shapes(path) for a, b in pairwise(corners))


@pytest.mark.parametrize(
    ("hours", "bucket"),
    [(1, "hour"), (30, "hour"), (720, "2 hours"), (2400, "day"), (3 * 8760, "week")],
)
def test_the_layers_have_the_areas_of_their_gpu_hours_at_any_length(hours, bucket):
    history = timeline(hours)
    drawn = chart(report(end=MONDAY + hours * 3600, timezone="Asia/Kolkata"), history)
    assert (drawn.bucket, drawn.gaps) == (bucket, False)
    assert [tick.label for tick in drawn.gpus] == ["0", "20", "40", "60", "80"]
    means = {layer: area(path) / WIDTH / HEIGHT * 80 for layer, path in drawn.paths.items()}
    _, total, tenant, lent, serving = (sum(each) / hours for each in zip(*history, strict=True))
    assert [*means.values()] == pytest.approx(
        [tenant, serving, lent - serving, total - tenant - lent], abs=0.05
    )
    assert all(len(path) < 12_000 for path in drawn.paths.values())


def test_a_gap_inside_a_bucket_stays_a_gap():
    history = timeline(9000)
    del history[4500:4510]
    drawn = chart(report(end=MONDAY + 9000 * 3600), history)
    assert (drawn.bucket, drawn.gaps) == ("week", True)
    extents = [(min(each)[0], max(each)[0]) for each in shapes(drawn.paths["tenant"])]
    assert extents == [(0, 450), (451, 900)]


def test_parts_that_exceed_their_whole_stay_inside_the_chart():
    drawn = chart(report(end=MONDAY + 3600), [Hour(MONDAY, 8, 7, 2, 3)])
    assert drawn.gpus[-1].label == "10"
    assert [area(path) / WIDTH / HEIGHT for path in drawn.paths.values()] == [0.7, 0.3, 0, 0]


@pytest.mark.parametrize(
    ("zone", "start", "end", "expected"),
    [
        ("UTC", "2027-03-01T09:05Z", "2027-03-01T09:55Z", "09:10|09:20|09:30|09:40|09:50"),
        ("Asia/Kolkata", "2027-03-01T16:00Z", "2027-03-01T20:00Z", "22:00|23:00|Tue 2 Mar|01:00"),
        ("Europe/Berlin", "2027-03-27T23:30Z", "2027-03-28T03:30Z", "01:00|03:00|04:00|05:00"),
        ("UTC", "2027-11-15T00:00Z", "2028-03-15T00:00Z", "Dec 2027|Jan 2028|Feb 2028|Mar 2028"),
        ("UTC", "2027-03-01T00:00Z", "2031-06-01T00:00Z", "Jan 2028|Jan 2029|Jan 2030|Jan 2031"),
    ],
)
def test_ticks_are_at_round_local_times(zone, start, end, expected):
    result = report(timezone=zone, start=at(start), end=at(end))
    assert "|".join(t.label for t in chart(result, timeline(1, at(start))).times) == expected


def test_any_length_gets_a_readable_number_of_ticks():
    for step in range(60):
        result = report(start=MONDAY + 777, end=MONDAY + 777 + 600 * 1.25**step)
        percents = [tick.percent for tick in chart(result, timeline(1)).times]
        assert 3 <= len(percents) <= 8
        assert percents == sorted(percents) and 0 <= percents[0] < percents[-1] <= 100
