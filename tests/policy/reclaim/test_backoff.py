"""Tenants whose scheduler says nothing."""

import attrs
import pytest

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Waiting
from tests.support.world import World

RECLAIM = DrainReason.TENANT_RECLAIM
SILENT = Waiting("absent", owner="job")
REFUSED = attrs.evolve(SILENT, verdict="Unschedulable")
DAY = 86400


def ignored(count=1, waiting=SILENT):
    """Tenants of two GPUs each, on a node that was free, once `bindTimeout` has passed."""
    world = World(a=4)
    for index in range(count):
        world.tenant(f"job-{index}", 2, waiting=waiting)
    world.pool().workload("chat", 4).settle().settle(after=3)
    assert world.settle(after=15).settle(after=44).lent() < 4
    return world.settle(after=1)


@pytest.mark.parametrize("count", [1, 50])
def test_after_the_bind_timeout_it_costs_nothing_until_its_scheduler_speaks(count):
    world = ignored(count)
    assert world.lent() == 4
    world.change("job-0", priority=7).tenant("late", 2, waiting=SILENT)
    assert world.settle(after=DAY).settle(after=DAY).drains == []
    assert "its scheduler says nothing" in world.statuses["pool"].tenants[0].message

    world.change("job-0", waiting=REFUSED)
    assert world.think() == [RECLAIM] * 2
    assert world.reclaim.longest_wait(world.now) == 0


def test_tenants_of_many_owners_cannot_pass_the_room_around_for_ever():
    world = World(a=4)
    for index in range(10):
        world.tenant(f"job-{index}", 2, waiting=Waiting("absent"))
    world.pool().workload("chat", 4)
    for _ in range(60):
        world.settle(after=5)
    assert (world.lent(), world.drains) == (4, [])


def test_it_then_has_the_whole_bind_timeout():
    world = ignored().change("job-0", waiting=REFUSED).settle()
    assert world.settle(after=15).settle(after=44).lent() == 2


def test_a_scheduler_that_comes_back_has_its_time_to_preempt():
    world = ignored(waiting=Waiting()).settle(after=DAY)
    world.change("job-0", waiting=Waiting(verdict="Unschedulable"))
    assert world.think() == []
    assert world.think(after=3) == [RECLAIM] * 2


def test_a_sibling_that_binds_shows_that_the_scheduler_is_back():
    world = ignored(2)
    world.node("b", 2).bind("job-0", "b")
    assert world.think() == [RECLAIM] * 2


@pytest.mark.parametrize(("first", "drains"), [(SILENT, 2), (REFUSED, 0)])
def test_a_verdict_ends_a_back_off_only_if_the_scheduler_was_silent(first, drains):
    world = World(a=4).pool().workload("chat", 4).settle().tenant("job", 2, waiting=first)
    world.settle().settle(after=3).settle(after=15).settle(after=45)
    assert (len(world.drains), world.lent()) == (2, 4)
    world.remove("job").tenant("again", 2, waiting=SILENT).think()
    world.change("again", waiting=REFUSED)
    assert world.think() == [RECLAIM] * drains
