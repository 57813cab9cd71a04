"""A pool lends nothing from the drain for a close until it opens, or until its pause ends."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpupoold.api.names import DrainReason
from gpupoold.api.resources.pool import Pause
from gpupoold.api.resources.schedule import format_clock
from gpupoold.api.schema.convert import unstructure
from tests.support.world import MONDAY_NOON, World

DAY = 86400


def open_for(minutes, grace):
    """The spec of a pool that closes every day so long after the world's start, which is noon."""
    window = {"start": "12:00", "end": format_clock(12 * 60 + minutes)}
    schedule = {"mode": "scheduled", "windows": [window]}
    return {"schedule": schedule, "preemption": {"gracePeriod": f"{grace}s", "cooldown": "0s"}}


def lending(borrowers, minutes, grace):
    world = World(a=100, b=100).pool(**open_for(minutes, grace))
    return world.workload("chat", borrowers, cpu="1").settle()


def restart(world, *, status_written=True):
    world.change("pool", status=unstructure(world.statuses["pool"]) if status_written else {})
    world.core.stand_by()
    world.act(world.core.take_over(world.now))


def brake(world):
    world.change("pool", pause=None if world.pools["pool"].pause else Pause())


@settings(max_examples=40)
@example(borrowers=100, minutes=120, grace=3600, lowered=False, history=[World.settle] * 2)
@example(borrowers=100, minutes=120, grace=30, lowered=False, history=[World.settle, restart])
@example(borrowers=1, minutes=120, grace=600, lowered=True, history=[brake, restart, brake])
@given(
    borrowers=st.integers(1, 200),
    minutes=st.integers(62, 700),
    grace=st.integers(1, 3600) | st.sampled_from([3590, 3600]),
    lowered=st.booleans(),
    history=st.lists(st.sampled_from([World.settle, restart, brake]), max_size=6),
)
def test_once_draining_has_begun_nothing_is_lent_until_the_pool_opens(
    borrowers, minutes, grace, lowered, history
):
    world = lending(borrowers, minutes, grace)
    lead = grace + 6 + borrowers / 20
    assert world.think(after=minutes * 60 - lead - 0.01) == []
    if lowered:  # the borrowers keep the longer one, and it leaves with them
        world.pool(**open_for(minutes, 1))
    assert world.think(after=0.02) == [DrainReason.SCHEDULE_INACTIVE] * borrowers
    for event in history:
        event(world)
        world.settle(after=0.001)
    world.change("pool", pause=None)
    for _ in range(4):
        world.settle().settle(after=lead / 4)
    assert len(world.starts) == borrowers
    assert world.settle(after=DAY - world.now).lent() == borrowers


def test_a_leader_that_died_before_it_wrote_status_has_left_its_drains_to_say_so():
    world = lending(100, 120, 30)
    assert len(world.think(after=7200 - 40)) == 100
    for name in list(world.ledger.drains):
        world.update(name, deleting=True)
    restart(world, status_written=False)
    assert len(world.settle().starts) == 100


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize(
    "change",
    [lambda world: world.pool(**open_for(660, 30)), lambda world: setattr(world, "now", 0)],
    ids=["the close is moved", "the clock is set back"],
)
def test_it_lends_again_when_that_close_is_no_longer_near(change, restarted):
    world = lending(4, 600, 30).settle(after=600 * 60 - 30)
    assert world.lent() == 0
    change(world)
    if restarted:
        restart(world)
    assert world.watches().settle().lent() == 4


def said(world, kind):
    (found,) = (each for each in world.statuses["pool"].conditions if each.type == kind)
    return found.status, found.message


def test_a_pause_says_when_it_ends_and_a_plan_is_due_then():
    world = World(a=2).pool().workload("chat", 2).settle()
    world.change("pool", pause=Pause(until=MONDAY_NOON + 3600))
    assert world.think() == [DrainReason.INFERENCE_DISABLED] * 2
    assert world.settle(after=3599).lent() == 0
    until = "the annotation gpupoold.dev/paused is set until 2027-01-04T13:00:00Z"
    assert (said(world, "Paused"), said(world, "Lending")) == (("True", until), ("False", until))
    assert (said(world, "Ready")[0], world.core.next_plan) == ("True", 3600)
    assert world.settle(after=1).lent() == 2
    assert said(world, "Paused") == ("False", "the pause ended at 2027-01-04T13:00:00Z")


def test_the_end_of_a_pause_does_not_open_a_closed_pool():
    world = lending(2, 60, 30).change("pool", pause=Pause(until=MONDAY_NOON + 7200)).settle()
    assert world.settle(after=7200).lent() == 0
