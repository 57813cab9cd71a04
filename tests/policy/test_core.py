import pytest

from gpupoold.api.names import QoS
from gpupoold.api.priority_classes import BY_QOS
from gpupoold.api.resources.pool import Pause
from gpupoold.policy.drains import FORCE_AFTER, REST
from gpupoold.policy.report.overview import pool_facts
from tests.support.world import MONDAY_NOON, World


def planned(**spec):
    world = World(a=1).pool(**spec).workload("chat", 1)
    world.think()
    return world, *world.starts


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.change("pool", pause=Pause()),
        lambda world: world.remove("pool"),
        lambda world: world.tenant("job", 1, node="a"),
        lambda world: world.watches(stale="/api/v1/pods"),
        lambda world: world.workload("chat", 0).think(),
        lambda world: (world.observe(BY_QOS[QoS.LOW], None), world.think()),
    ],
    ids=["paused", "pool deleted", "room taken", "stale", "drained", "class deleted"],
)
def test_a_planned_start_is_not_created_once_it_has_stopped_being_right(change):
    world, start = planned()
    assert world.core.may_create(start, MONDAY_NOON)
    change(world)
    assert not world.core.may_create(start, MONDAY_NOON)


def test_a_start_counts_as_lent_until_it_is_known_not_to_have_been_created():
    world, start = planned()
    world.think(after=60)
    assert len(world.starts) == 1
    world.core.not_created(start.name)
    world.think()
    assert len(world.starts) == 2


def test_a_refused_create_backs_off_and_is_named_in_the_status():
    world, start = planned()
    world.core.create_refused(start, "exceeded quota", world.now, MONDAY_NOON)
    world.think(after=4)
    assert world.lent() == 0
    assert world.statuses["chat"].last_error == "the API server refused the pod: exceeded quota"
    assert world.settle(after=1).lent() == 1


def test_a_tenant_on_a_full_node_that_changes_no_gpu_costs_no_plan():
    world = World(a=1).pool().workload("chat", 1).settle()
    world.tenant("web", 0, node="a")
    assert not world.core.is_plan_due(world.now)
    world.tenant("job", 1, node="a")
    assert world.core.is_plan_due(world.now)


def test_the_next_plan_is_when_a_cooldown_ends():
    world = World(a=1).pool(preemption={"cooldown": "7s"}).workload("chat", 1)
    world.tenant("job", 1, node="a").settle().remove("job")
    assert world.core.lend(world.now, MONDAY_NOON, iter(())).wake == 7


def test_a_standby_forgets_reservations_and_a_new_leader_resumes_only_the_drains_that_were_sent():
    world = World(a=2).pool().workload("chat", 2).settle().tenant("job", 2)
    world.think()
    sent, unsent = world.ledger.drains
    world.core.stand_by()
    assert not world.ledger.nodes["a"].reservations
    world.update(sent, deleting=True)
    assert not world.events
    world.act(world.core.take_over(100))
    assert list(world.ledger.live) == [unsent]
    assert world.timers == {sent: 100 + 30 + FORCE_AFTER}


@pytest.mark.parametrize(
    ("stored", "wait"),
    [
        ({"idle": 1}, 0),
        ({"idle": 1, "cooling": 1}, 60),
        ({"idle": 0}, 60),
        ({"nodes": [{"name": "a", "reason": "Resting"}]}, REST),
    ],
)
def test_a_new_leader_resumes_cooldowns_and_rests_from_the_status(stored, wait):
    world = World(a=1).pool(preemption={}).change("pool", status=stored).workload("chat", 1)
    assert world.settle().lent() == (not wait)
    assert world.settle(after=max(wait - 1, 0)).lent() == (not wait)
    assert world.settle(after=1).lent() == 1


def test_a_process_that_leads_again_resumes_from_the_latest_status():
    world = World(a=1).pool(preemption={}).settle()
    world.core.stand_by()
    world.change("pool", status={"idle": 1, "cooling": 1})
    world.act(world.core.take_over(world.now))
    assert world.settle().statuses["pool"].cooling == 1


def test_the_view_follows_a_change_of_status_alone():
    world = World(a=1).pool().settle().change("pool", status={"phase": "Inactive"})
    assert pool_facts(world.view().pools["pool"])["phase"] == "Inactive"


def test_a_plan_that_fails_still_gives_the_actions_that_it_has_entered(monkeypatch):
    world = World(a=2).pool().workload("old", 1).settle().remove("old").workload("new", 1)
    monkeypatch.setattr("gpupoold.policy.report.statuses.pool_statuses", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        world.think()
    assert [drain.borrower.workload for drain in world.drains] == ["old"]
    assert [start.workload.name for start in world.starts] == ["old", "new"]
    assert world.core.is_plan_due(world.now)
