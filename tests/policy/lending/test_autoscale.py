from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.policy.lending.autoscale import STABILITY
from tests.support.world import World


def running(replicas, **autoscaling):
    """A leader that has just found so many replicas of a workload that may have eight."""
    world = World(a=8).pool().workload("chat", replicas).settle()
    scaling = {"minReplicas": 2, "targetRequests": 10, **autoscaling}
    return world.workload("chat", 8, autoscaling=scaling).settle()


def look(world, at, load):
    world.now = at
    world.act(world.core.observe_load({"chat": load}, at))
    return world.settle().lent()


def counts(replicas, *looks):
    """The replicas that run after each look, given as (time, load)."""
    world = running(replicas)
    return [look(world, *each) for each in looks]


@pytest.mark.parametrize(
    ("requests", "expected"), [(0, 2), (20, 2), (22, 2), (23, 3), (55, 6), (5000, 8)]
)
def test_replicas_rise_at_once_with_load_beyond_the_tolerance(requests, expected):
    assert counts(2, (5, [requests])) == [expected]


def test_replicas_fall_only_to_the_most_needed_in_the_last_five_minutes():
    looks = [(10, 80), (100, 40), (309, 0), (310, 0), (400, 0)]
    assert counts(2, *((at, [load]) for at, load in looks)) == [8, 8, 8, 4, 2]


def test_a_new_leader_keeps_what_runs_until_it_has_watched_for_as_long():
    assert counts(6, (1, [0]), (299, [0]), (300, [0])) == [6, 6, 2]


@pytest.mark.parametrize("blind", [[], [0, 0, None]])
def test_load_that_was_not_seen_is_not_taken_for_none(blind):
    assert counts(6, (1000, blind), (1001, [0])) == [6, 6]


@given(st.lists(st.integers(0, 120), max_size=60))
def test_no_load_makes_it_flap(loads):
    looks = [(30 * step, [load]) for step, load in enumerate(loads, 1)]
    rose = 0
    for (at, _), (before, after) in zip(looks, pairwise([2, *counts(2, *looks)]), strict=True):
        assert 2 <= after <= 8
        assert after >= before or at - rose >= STABILITY
        rose = at if after > before else rose


def test_nothing_is_recommended_before_an_engine_has_answered():
    world = running(4)
    look(world, 1, [None])
    assert world.statuses["chat"].recommended_replicas is None
    look(world, 2, [0])
    assert world.statuses["chat"].recommended_replicas == 4


def test_recommend_mode_changes_no_count():
    world = running(4, mode="recommend")
    assert look(world, 1, [30, 0, 0, 0]) == 8
    assert world.statuses["chat"].recommended_replicas == 3


def test_only_the_ready_engines_of_autoscaled_workloads_are_measured():
    world = running(3).workload("fixed", 1).settle()
    for name in list(world.ledger.live):
        world.update(name, address="127.0.0.1:1")
    serving, starting, leaving, _ = world.ledger.live
    world.update(starting, ready=False)
    world.update(leaving, deleting=True)
    assert [each.name for each in world.core.engines_to_measure()] == [serving]
