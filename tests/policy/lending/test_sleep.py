import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.api.gateway_report import LONGEST_IDLE, GatewayReport
from gpupoold.policy.lending.sleep import SLEEP_AFTER, UNSEEN
from tests.support.world import World

SLEEPS = {"autoscaling": {"minReplicas": 0}}
NEVER = LONGEST_IDLE


def read(world, at, *idle):
    """Each gateway gives how long the model has been idle, or None. Returns the replicas."""
    world.now = at
    reports = [GatewayReport({} if each is None else {"chat": each}) for each in idle]
    world.core.observe_gateways(reports, at)
    world.think()
    world.end_drains()
    return world.lent()


def awake(**spec):
    return World(a=8).pool().workload("chat", 4, **{**SLEEPS, **spec}).settle()


def asleep():
    world = awake()
    assert (world.lent(), read(world, 1000, NEVER)) == (1, 0)
    return world.settle()


def conditions(world):
    return {each.type: each.reason for each in world.statuses["chat"].conditions}


def test_it_sleeps_once_no_gateway_has_had_a_request_for_long_enough():
    world = awake()
    assert [read(world, at, NEVER, at - 200) for at in (400, 499, 500)] == [1, 1, 0]
    assert conditions(world.settle())["Ready"] == "Asleep"


def test_a_gateway_that_restarts_does_not_shorten_the_wait():
    world = awake()
    assert [read(world, 400, 0), read(world, 699, NEVER), read(world, 700, NEVER)] == [1, 1, 0]


def test_one_request_wakes_one_replica_however_many_there_were():
    world = awake()
    world.act(world.core.observe_load({"chat": [1000]}, 0))
    assert (world.settle().lent(), read(world, 1000, NEVER)) == (4, 0)
    world.act(world.core.observe_load({}, 1000))
    assert read(world, 1001, NEVER, 0.5) == 1


def test_it_stays_through_a_long_start_and_the_wait_begins_when_that_ends():
    world = asleep()
    assert [read(world, at, at - 1001) for at in (1001, 1002, 2000)] == [1, 1, 1]
    world.start_all()
    assert [read(world, at, NEVER) for at in (2001, 2300, 2301)] == [1, 1, 0]


@pytest.mark.parametrize(("idle", "replicas"), [(0, 1), (NEVER, 0)], ids=["asked for", "not"])
def test_a_request_that_finds_no_gpu_still_gets_its_replica_when_there_is_one(idle, replicas):
    world = asleep().tenant("job", 8, node="a")
    assert [read(world, 1001, idle), read(world, 5000, NEVER)] == [0, 0]
    assert read(world.remove("job"), 5001, NEVER) == replicas


def test_one_that_lost_its_gpu_and_is_not_asked_for_falls_asleep():
    world = awake()
    read(world, 10, 5)
    world.pool(workloads={"inference": False})
    assert [read(world, at, at - 5) for at in (20, 30, 400)] == [0, 0, 0]
    assert read(world.pool(), 401, NEVER) == 0


def test_one_that_cannot_start_does_not_pass_for_asleep():
    world = World(a=8).pool().workload("chat", 1, gpus=16, **SLEEPS).settle()
    read(world, 1000, NEVER)
    assert conditions(world)["Ready"] != "Asleep"


def test_requests_that_bypass_the_gateways_keep_it_awake():
    world = awake()
    world.act(world.core.observe_load({"chat": [1]}, 400))
    assert [read(world, at, NEVER) for at in (699, 700)] == [1, 0]


@pytest.mark.parametrize("idle", [(), (None,), (NEVER, None)])
def test_it_stays_awake_and_says_so_unless_every_gateway_answers(idle):
    world = awake()
    assert read(world, 1000, *idle) == 1
    assert conditions(world)["CanSleep"] == "GatewayUnread"


def test_it_wakes_when_no_gateway_can_be_read_but_not_for_one_of_several():
    world = asleep()
    assert read(world, 2000, NEVER, None) == 0
    assert [read(world, 2000 + after, None, None) for after in (UNSEEN - 1, UNSEEN)] == [0, 1]


@pytest.mark.parametrize(("idle", "replicas"), [(NEVER, 0), (20, 1)])
def test_a_new_leader_lets_it_sleep_unless_it_was_asked_for_meanwhile(idle, replicas):
    world = asleep().store_statuses()
    world.core.stand_by()
    world.act(world.core.take_over(world.now))
    assert (world.settle().lent(), read(world, 1001, idle)) == (0, replicas)


def test_a_new_leader_keeps_a_start_that_the_status_does_not_show_yet():
    world = asleep().store_statuses()
    assert read(world, 1001, 0) == 1
    world.update(*world.ledger.live, bound=True)
    world.core.stand_by()
    world.act(world.core.take_over(world.now))
    assert (world.think(), world.lent()) == ([], 1)


def test_a_changed_spec_runs_once_and_a_change_of_scale_does_not():
    world = asleep().store_statuses()
    assert world.workload("chat", 6, **SLEEPS).settle().lent() == 0
    assert world.workload("chat", 6, **SLEEPS, args=["--seed=1"]).settle().lent() == 1


def test_a_request_wakes_nothing_that_its_owner_has_stopped():
    assert read(asleep().workload("chat", 0, **SLEEPS), 1001, 0) == 0


def test_a_workload_that_only_gets_advice_never_sleeps():
    assert read(awake(autoscaling={"minReplicas": 0, "mode": "recommend"}), 1000, NEVER) == 4


@given(st.lists(st.tuples(st.integers(1, 200), st.booleans(), st.floats(0, 2)), max_size=30))
def test_only_a_request_wakes_it_and_none_is_missed(readings):
    """However late each reading is taken in."""
    world, at, last = asleep(), 1000, -NEVER
    for after, asked, late in readings:
        at, before = at + after + 2, world.lent()
        last = at - 1 if asked else last
        replicas = read(world, at + late, at - last)
        assert replicas if at + late - last < SLEEP_AFTER else replicas <= before
        world.start_all()
