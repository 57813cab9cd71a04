from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.policy.lending.autoscale import STABILITY, Load, begin, observe
from tests.support.workloads import resolved

CHAT = resolved(replicas=8, autoscaling={"minReplicas": 2, "targetRequests": 10})


def counts(running, *looks):
    """The count after each look, given as (time, load)."""
    scale = begin(running, 0)
    return [(scale := observe(scale, CHAT, load, at)).replicas for at, load in looks]


@pytest.mark.parametrize(
    ("requests", "expected"), [(0, 2), (20, 2), (22, 2), (23, 3), (55, 6), (5000, 8)]
)
def test_replicas_rise_at_once_with_load_beyond_the_tolerance(requests, expected):
    assert counts(2, (5, Load(requests, 2))) == [expected]


def test_replicas_fall_only_to_the_most_needed_in_the_last_five_minutes():
    looks = [(10, 80), (100, 40), (309, 0), (310, 0), (400, 0)]
    assert counts(2, *((at, Load(load, 2)) for at, load in looks)) == [8, 8, 8, 4, 2]


def test_a_new_leader_keeps_what_runs_until_it_has_watched_for_as_long():
    assert counts(6, (1, Load(0, 6)), (299, Load(0, 6)), (300, Load(0, 6))) == [6, 6, 2]


@pytest.mark.parametrize("blind", [Load(0, 0), Load(0, 5, silent=1)])
def test_load_that_was_not_seen_is_not_taken_for_none(blind):
    assert counts(6, (1000, blind), (1001, Load(0, 6))) == [6, 6]


@given(st.lists(st.integers(0, 120), max_size=60))
def test_no_load_makes_it_flap(loads):
    looks = [(30 * step, Load(load, 2)) for step, load in enumerate(loads, 1)]
    rose = 0
    for (at, _), (before, after) in zip(looks, pairwise([2, *counts(2, *looks)]), strict=True):
        assert 2 <= after <= 8
        assert after >= before or at - rose >= STABILITY
        rose = at if after > before else rose
