"""No replica is started that cannot be ready before its pool closes."""

import pytest

from gpupoold.api.names import Connection
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.report.gpus import serving
from gpupoold.policy.report.sync_report import sync_report
from gpupoold.policy.specs.allowlist import Allowlist
from tests.support.world import MONDAY_NOON, World

HOUR, WEEK = 3600, 7 * 24 * 3600
UNTIL_TWO = {"mode": "scheduled", "windows": [{"start": "12:00", "end": "14:00"}]}
DRAINS_AT = 2 * HOUR - 37  # the grace period, and a few seconds


def become_ready(world, *seconds):
    """Each borrower that is not ready has taken one of these times."""
    waiting = [each for each in world.ledger.live.values() if not each.ready]
    for each, taken in zip(waiting, seconds, strict=True):
        world.update(each.name, bound=True, ready=True, ready_since=each.created + taken)
    return world


def measured(*seconds, **spec):
    world = World(a=16, b=16).pool(schedule=UNTIL_TWO).workload("chat", len(seconds), **spec)
    world.think()
    return become_ready(world, *seconds)


def starts_one_more(world, at, **spec):
    before = len(world.starts)
    world.workload("chat", world.lent() + 1, **spec).think(after=at - world.now)
    return len(world.starts) > before


@pytest.mark.parametrize(
    ("seconds", "left", "starts"),
    [
        ([280], 290, True),
        ([280], 270, False),
        ([660, 280], 290, True),  # it may find a warm node again
        ([10, *[280] * 8], 270, False),  # only the last eight count
        ([HOUR], 270, True),  # past the timeout: it was unready for a moment, an hour on
        ([-5], 10, True),  # the node's clock is behind
    ],
)
def test_a_replica_starts_only_if_the_quickest_recent_one_would_be_ready(seconds, left, starts):
    assert starts_one_more(measured(*seconds), DRAINS_AT - left) == starts


def test_a_workload_that_is_too_late_says_so_and_is_not_down():
    world = measured(280).workload("chat", 0).settle()
    assert not starts_one_more(world, DRAINS_AT - 60)
    status = world.statuses["chat"]
    assert status.startup_time == "4m40s"
    assert status.unplaced == (
        "pool pool: it closes at 2027-01-04T14:00:00Z, "
        "and a replica takes 4m40s or more to become ready"
    )
    assert not world.progress["chat"].down


def test_a_quicker_workload_gets_the_gpus_and_a_slow_one_displaces_nothing():
    world = measured(280, qos="high").workload("small", 32)
    world.think(after=DRAINS_AT - 200)
    assert world.lent(workload="small") == 31
    assert not starts_one_more(world.settle(), DRAINS_AT - 100, qos="high")
    assert world.drains == []


def test_a_late_change_replaces_no_replica_that_serves():
    world = measured(280, 280).workload("chat", 2, args=["--seed=1"])
    assert world.think(after=DRAINS_AT - 100) == []
    assert len(world.starts) == 2


@pytest.mark.parametrize("edit", [{"args": ["--seed=1"]}, {"model": "other"}])
@pytest.mark.parametrize(("left", "drains"), [(320, ["SpecChanged"]), (290, []), (100, [])])
def test_a_replica_drains_first_only_if_there_is_time_for_the_drain_too(edit, left, drains):
    world = measured(280).pool(schedule=UNTIL_TWO, capacity={"maxGPUs": 1}).settle()
    assert world.workload("chat", 1, **edit).think(after=DRAINS_AT - left) == drains


@pytest.mark.parametrize(("left", "drains"), [(320, ["Displaced"]), (290, [])])
def test_nor_is_one_displaced_without_it(left, drains):
    world = measured(280, qos="high").workload("small", 32).settle()
    assert world.workload("chat", 2, qos="high").think(after=DRAINS_AT - left) == drains


def test_another_pool_that_stays_open_is_used():
    world = measured(280).node("c", 1, labels={"open": "yes"})
    world.pool("always", nodeSelector={"open": "yes"}, precedence=1)
    assert starts_one_more(world, DRAINS_AT - 60)
    assert world.starts[-1].node == "c"


def test_a_hub_is_offered_no_room_that_it_is_too_late_for():
    world = measured(280)
    assignment = Allowlist(("*",)).judge([{"name": "chat", "model": "chat"}])
    world.core.observe_sync(SyncState(("*",), assignment, Connection.CONNECTED))
    rooms = []
    for left in (300, 200):
        world.think(after=DRAINS_AT - left - world.now)
        _, [chat] = sync_report(world.view(), ())
        rooms.append(chat.room)
    assert rooms == [31, 0]


def test_a_replica_that_is_ready_again_is_not_measured_again():
    world = measured(280)
    [name] = world.ledger.live
    for _ in range(8):
        world.update(name, ready=False, ready_since=None)
        world.update(name, ready=True, ready_since=MONDAY_NOON + 900)
    world.think()
    assert world.statuses["chat"].startup_time == "4m40s"


def test_another_model_or_a_week_later_it_is_tried_again():
    world = measured(280).workload("chat", 0).settle()
    assert starts_one_more(world, DRAINS_AT - 60, model="other")
    world = measured(280).workload("chat", 0).settle()
    assert starts_one_more(world, WEEK + DRAINS_AT - 60)


def test_a_new_operator_goes_by_the_stored_status():
    world = World(a=1).pool(schedule=UNTIL_TWO).workload("chat", 1)
    world.change("chat", status={"model": "chat", "startupTime": "4m40s"})
    world.think(after=DRAINS_AT - 60)
    assert world.starts == []


def test_but_a_restart_does_not_make_an_old_estimate_new():
    since = {"type": "Ready", "status": "False", "lastTransitionTime": "2027-01-04T12:00:00Z"}
    world = World(a=1).pool(schedule=UNTIL_TWO).workload("chat", 1)
    world.change("chat", status={"model": "chat", "startupTime": "4m40s", "conditions": [since]})
    world.think(after=WEEK + DRAINS_AT - 60)
    assert len(world.starts) == 1


def test_an_edit_of_a_workload_that_has_no_replica_gets_a_try():
    world = measured(280).workload("chat", 0).settle()
    assert not starts_one_more(world, DRAINS_AT - 200)
    assert starts_one_more(world, DRAINS_AT - 190, args=["--enforce-eager"])


def test_a_node_whose_clock_is_ahead_does_not_make_a_start_look_slow():
    world = World(a=1).pool(schedule=UNTIL_TWO).workload("chat", 1)
    world.think()
    world.update(world.starts[0].name)
    world.think(after=60)
    become_ready(world, 660).think()
    assert world.statuses["chat"].startup_time == "1m"


def test_gpus_serve_from_ready_until_their_drain_begins():
    world = World(a=4).pool().workload("chat", 2, gpus=2)
    world.think()
    assert serving(world.ledger)["pool"] == 0
    assert serving(world.settle().ledger) == {"pool": 4}
    world.workload("chat", 1, gpus=2).think()
    assert serving(world.ledger) == {"pool": 2}
