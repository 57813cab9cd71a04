import math
import re
from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.api.schema.fields import Duration, format_bytes, unwrap
from gpupoold.settings.units import (
    MAX_QUANTITY,
    format_duration,
    format_time,
    parse_duration,
    parse_quantity,
)

NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
NEAR_MISSES = st.text("0123456789.+-eEnumshµkKMGi \n٣", max_size=8)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0", 0), ("30s", 30), ("1m30s", 90), ("1.5h", 5400), (".5s", 0.5), ("250ms", 0.25)],
)
def test_durations_read_as_in_go(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "s", "-1s", "1d", "1 s", "1s\n", "٣s", "1s" * 99])
def test_anything_else_is_not_a_duration(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text)


@given(st.integers(0, 10**5), st.sampled_from(["ns", "us", "ms", "s"]))
def test_whole_seconds_are_exact_in_any_unit(seconds, unit):
    """A grace period is rounded up, so an error in the last bit would add a second."""
    assert parse_duration(f"{seconds * 10**9 // NANOSECONDS[unit]}{unit}") == seconds


@given(
    st.lists(
        st.tuples(st.integers(0, 999), st.sampled_from(list(NANOSECONDS))), min_size=1, max_size=6
    )
)
def test_the_parts_of_a_duration_add_up(parts):
    total = sum(count * NANOSECONDS[unit] for count, unit in parts)
    text = "".join(f"{count}{unit}" for count, unit in parts)
    assert parse_duration(text) == pytest.approx(total / 10**9, rel=1e-12)


@given(st.integers(0, 10**10))
def test_a_duration_survives_being_written_to_the_millisecond(milliseconds):
    seconds = milliseconds / 1000
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, abs=1e-6)


@settings(max_examples=200)
@given(
    NEAR_MISSES | st.from_regex(unwrap(Duration)[1].pattern, fullmatch=True).map(lambda t: t[:32])
)
def test_the_crd_and_the_parser_take_the_same_durations(text):
    try:
        parsed = parse_duration(text) >= 0
    except ValueError:
        parsed = False
    assert parsed == bool(re.fullmatch(unwrap(Duration)[1].pattern, text))


@pytest.mark.parametrize(
    ("text", "scale", "amount"),
    [
        ("500m", 1000, 500),
        ("0.1", 1000, 100),
        ("100u", 1000, 1),
        ("1.5Gi", 1, 3 << 29),
        ("1e3", 1, 1000),
        ("1E", 1, 10**18),
        ("129M", 1, 129_000_000),
        ("9007199254740993", 1, 9007199254740993),
    ],
)
def test_quantities_are_exact_and_round_up(text, scale, amount):
    assert parse_quantity(text, scale) == amount


@pytest.mark.parametrize(
    "text",
    ["", "Gi", "1GB", "1K", "-1", "1 Gi", "1Gi\n", "٣", "1_0", "nan", "1e3k", "9" * 10**6 + "x"],
    ids=lambda text: text[:8],
)
def test_anything_else_is_not_a_quantity(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_quantity(text)


@given(st.integers(0, 1 << 20), st.integers(0, 40))
def test_a_size_survives_being_written(count, shift):
    assert parse_quantity(format_bytes(count << shift)) == count << shift


@settings(max_examples=200)
@given(NEAR_MISSES | st.text())
def test_any_text_is_a_whole_quantity_or_a_value_error(text):
    with suppress(ValueError):
        amount = parse_quantity(text)
        assert isinstance(amount, int) and 0 <= amount <= MAX_QUANTITY and text.isascii()


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("1e70", MAX_QUANTITY),
        ("8Ei", MAX_QUANTITY),
        ("1e999999999", MAX_QUANTITY),
        ("1e" + "9" * 5000, MAX_QUANTITY),
        ("9" * 10**6, MAX_QUANTITY),
        ("0e999999999", 0),
        ("1e-999999999", 1),
        ("1e-" + "9" * 5000, 1),
        ("0" * 5000 + "2", 2),
        ("2e" + "0" * 5000 + "3", 2000),
        ("1." + "0" * 5000 + "1", 2),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_quantity_of_any_size_or_length_is_read_and_capped(text, amount):
    assert parse_quantity(text) == amount


@given(
    st.integers(0, 10**25),
    st.integers(0, 70),
    st.sampled_from([("n", Fraction(1, 10**9)), ("", 1), ("Ei", 2**60)]),
)
def test_a_quantity_agrees_with_exact_arithmetic(digits, places, unit):
    padded = f"{digits:0{places + 1}}"
    text = f"{padded[: len(padded) - places]}.{padded[len(padded) - places :]}{unit[0]}"
    exact = math.ceil(Fraction(digits, 10**places) * unit[1] * 1000)
    assert parse_quantity(text, 1000) == min(exact, MAX_QUANTITY)


def test_the_longest_duration_can_be_added_to_a_date():
    assert format_time(parse_duration("9" * 63 + "h")) == "2262-04-11T23:47:16Z"
