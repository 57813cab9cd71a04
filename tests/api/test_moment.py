from datetime import datetime

import pytest

from gpupoold.api.moment import Moment
from gpupoold.api.resources.schedule import zone

WEDNESDAY = datetime(2027, 3, 3, 15, 4, 5, tzinfo=zone("Europe/Berlin"))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2027-03-06T22:00:00Z", "2027-03-06T22:00+00:00"),
        ("2027-03-06t22:00z", "2027-03-06T22:00+00:00"),
        ("2027-03-06T22:00:00-05:00", "2027-03-06T22:00-05:00"),
        ("2027-03-06 22:00 +0530", "2027-03-06T22:00+05:30"),
        ("2027-03-06 22:00 UTC+2", "2027-03-06T22:00+02:00"),
        ("2027-07-06 22:00 america/new_york", "2027-07-06T22:00-04:00"),
        ("2027-07-06T22:00+09:00[Asia/Tokyo]", "2027-07-06T22:00+09:00"),
        ("Sat Mar  6 22:00:00 UTC 2027", "2027-03-06T22:00+00:00"),
        ("2027-07-06T22:00", "2027-07-06T22:00+02:00"),
        ("2027/03/06 9:30", "2027-03-06T09:30+01:00"),
        ("2027-03-06", "2027-03-06T00:00+01:00"),
        ("6 March 10pm", "2027-03-06T22:00+01:00"),
        ("2 Jan 10pm", "2028-01-02T22:00+01:00"),
        ("2 Jan 2027 10pm", "2027-01-02T22:00+01:00"),
        (" 08:00 ", "2027-03-03T08:00+01:00"),
        ("22:00 utc", "2027-03-03T22:00+00:00"),
        ("sat 2am", "2027-03-06T02:00+01:00"),
        ("fri 24:00", "2027-03-06T00:00+01:00"),
        ("Monday noon", "2027-03-08T12:00+01:00"),
        ("wed 09:00", "2027-03-03T09:00+01:00"),
        ("Tomorrow at 7:30 p.m.", "2027-03-04T19:30+01:00"),
        ("2027-03-28 02:30", "2027-03-28T03:30+02:00"),  # daylight saving skips it
    ],
)
def test_a_time_is_read_as_it_was_meant(typed, meant):
    moment = Moment.parse(typed)
    now = WEDNESDAY.astimezone(moment.zone or WEDNESDAY.tzinfo)
    assert moment.resolve(now) == datetime.fromisoformat(meant)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("01/02/2027 10:00", "more than one way"),
        ("22.00", "more than one way"),
        ("22:00 CST", "ambiguous zone CST"),
        ("22:00 Europe/Berln", "unknown time zone"),
        ("22:00+05:00 Europe/Berlin", "two time zones"),
        ("0001-01-01T00:00", "between the years"),
        *((each, "is not a time") for each in ("", "22", "sat", "sat 2", "25:00", "soon 1:00")),
        *((each, "is not a time") for each in ("2027-02-30", "22:00+99:00", "Feb 29 10:00")),
        ("Mon 2027-03-06 10:00", "is a Saturday"),
        ("Mon 6 March 10:00", "names its day twice"),
        ("tomorrow sat 2am", "names its day twice"),
    ],
)
def test_a_time_in_doubt_is_refused_with_the_cause(typed, cause):
    with pytest.raises(ValueError, match=cause):
        Moment.parse(typed)
