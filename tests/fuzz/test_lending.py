"""Any valid schedule has an answer, and any number of replicas can be divided."""

from datetime import UTC, datetime, timedelta
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from gpupoold.api.resources.pool import PoolSpec
from gpupoold.api.resources.schedule import DAYS, format_clock
from gpupoold.api.schema.convert import structure
from gpupoold.hub.apportion import Party, apportion
from gpupoold.policy.lending.schedule import opening
from gpupoold.policy.report.advice import advise
from tests.policy.lending.test_schedule import JUMPS, MINUTE, oracle, schedule

# In minutes: an hour or so, days, and up to a year.
LENGTHS = st.integers(1, 200) | st.integers(1, 20_000) | st.integers(1, 500_000)


@st.composite
def windows(draw):
    start = draw(st.integers(0, 1439))
    end = (start + draw(st.integers(0, 1438))) % 1440 + 1
    days = draw(st.lists(st.sampled_from(DAYS), min_size=1, max_size=7))
    hours = {"start": format_clock(start), "end": format_clock(end)}
    return {"days": days, **(hours if draw(st.integers(0, 4)) else {})}


@st.composite
def schedules(draw):
    """A schedule, with up to 64 windows and 256 blackouts, and a time near a jump of its clock."""
    timezone, day = draw(st.sampled_from(JUMPS))
    at = datetime.fromisoformat(day) + draw(st.integers(-3000, 3000)) * MINUTE
    blackouts = []
    for _ in range(draw(st.integers(0, 2))):
        first = at + (draw(LENGTHS) - 3000) * MINUTE
        period, length = draw(LENGTHS) * MINUTE, draw(LENGTHS) * MINUTE
        starts = (first + n * period for n in range(draw(st.sampled_from([1, 2, 128]))))
        blackouts += [(f"{s:%Y-%m-%dT%H:%M}", f"{s + length:%Y-%m-%dT%H:%M}") for s in starts]
    hours = draw(st.lists(windows(), max_size=4)) * draw(st.sampled_from([1, 16]))
    return schedule(*hours, timezone=timezone, blackouts=blackouts), at.replace(tzinfo=UTC)


@given(schedules(), st.lists(st.floats(0, 1), max_size=5))
def test_a_pool_stays_as_it_is_until_the_change_that_is_named(case, fractions):
    written, at = case
    spec = structure({"schedule": written}, PoolSpec)
    answer = opening(spec.schedule, at)
    minutes = ((answer.until or at + timedelta(days=400)) - at) // MINUTE - 1
    assert minutes >= 0
    for fraction in (0, *fractions, 1):
        assert oracle(written, at + int(fraction * minutes) * MINUTE) == answer.open
    assert not answer.until or oracle(written, answer.until) != answer.open
    assert all(each.field.startswith("spec.") for each in advise(spec))


COUNTS = st.integers(0, 20) | st.integers(0, 10**7) | st.just(10**7)
PARTIES = st.builds(
    Party, COUNTS | COUNTS.map(lambda n: -n), COUNTS.map(lambda n: max(1, n)), COUNTS
)


@given(COUNTS, st.lists(PARTIES, max_size=6), st.sampled_from([1, 1, 50]))
def test_all_are_given_and_none_that_another_party_had_more_claim_to(count, parties, copies):
    parties = parties * copies
    amounts = apportion(count, parties)
    assert sum(amounts) == min(count, sum(party.limit for party in parties))
    last, following = [], []
    for (has, weight, limit), amount in zip(parties, amounts, strict=True):
        assert 0 <= amount <= limit
        last += [Fraction(2 * (has + amount) - 1, weight)] * (amount > 0)
        following += [Fraction(2 * (has + amount) + 1, weight)] * (amount < limit)
    assert not (last and following) or float(max(last)) <= float(min(following))
