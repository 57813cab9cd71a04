import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.api.names import LEND_LABEL, PAUSED
from gpupoold.kube.wire import Meta
from gpupoold.objects.pauses import read_pause
from gpupoold.settings.units import format_time

END = "2027-03-01T08:00:00Z"


def pause(value, **labels):
    return read_pause(Meta(annotations={PAUSED: value}, labels=labels))


@pytest.mark.parametrize("value", ["false", " False", ""])
def test_only_false_or_nothing_leaves_the_brake_off(value):
    assert pause(value) is None


@pytest.mark.parametrize("value", ["true", "True", "yes", "1", "no", "incident 4711"])
def test_any_other_word_pauses_with_no_end(value):
    assert (pause(value).until, pause(value).problem) == (math.inf, "")


@pytest.mark.parametrize(
    "value",
    [f"until {END}", f"until={END}", "Until 2027-03-01 09:00+01:00", "until: 2027-03-01t08:00z"],
)
def test_an_end_is_a_time_with_its_offset(value):
    assert format_time(pause(value).until) == END


@pytest.mark.parametrize(
    "value",
    [
        "until",  # what a failed $(date) leaves
        "until monday",
        "until 2027-03-01",
        "until 2027-03-01T08:00",
        "until 2027-02-30T08:00Z",
        "until 9999-12-31T23:59-10:00",
        "2020-01-01T00:00:00Z",  # perhaps when it began
        "2h",
        f"incident 4711, until {END}",
    ],
)
def test_an_end_that_cannot_be_read_keeps_the_brake_on_and_is_quoted(value):
    assert pause(value).until == math.inf
    assert repr(value) in pause(value).problem


@pytest.mark.parametrize(
    ("meta", "source"),
    [
        (Meta(labels={PAUSED: "true"}), f"label {PAUSED}"),
        (Meta(labels={PAUSED: "true"}, annotations={PAUSED: f"until {END}"}), f"label {PAUSED}"),
        (Meta(labels={LEND_LABEL: "false"}, annotations={PAUSED: "false"}), f"label {LEND_LABEL}"),
        (Meta(annotations={LEND_LABEL: "no"}), f"annotation {LEND_LABEL}"),
    ],
)
def test_a_no_in_the_wrong_place_pauses_too(meta, source):
    assert (read_pause(meta).source, read_pause(meta).until) == (source, math.inf)


@given(st.text() | st.from_regex(r"[0-9]{4}-[01][0-9]-[0-3][0-9]T[0-2][0-9]:00[-+][012][0-9]:00"))
def test_whatever_follows_until_is_an_end_or_a_short_printable_problem(text):
    found = pause(f"until {text}")
    if found.until == math.inf:
        assert found.problem.isprintable() and 0 < len(found.problem) < 300
    else:
        assert format_time(found.until)
