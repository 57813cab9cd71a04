import math

import pytest

from gpupoold.api.names import DrainReason
from tests.support.workloads import resolved
from tests.support.world import MONDAY_NOON, World


def test_failures_back_off_ever_longer_and_success_clears_them():
    world = World(a=4).pool().workload("chat", 2)
    world.think()
    for wait in (5, 10, 20):
        for name in list(world.ledger.live):
            world.update(name, failed=True, error="out of memory")
        assert set(world.think()) == {DrainReason.UNHEALTHY}
        world.end_drains()
        world.think(after=wait - 0.5)
        assert world.lent() == 0
        assert "out of memory" in world.statuses["chat"].unplaced
        world.think(after=0.5)
        assert world.lent() == 1
    assert world.settle().lent() == 2


@pytest.mark.parametrize(("was_ready", "patience"), [(False, 120), (True, 30)])
def test_a_borrower_that_is_not_ready_is_given_its_time(was_ready, patience):
    world = World(a=1).pool().workload("chat", 1, startupTimeout="2m")
    world.think()
    (name,) = world.ledger.live
    world.update(name, bound=True, ready=was_ready)
    world.update(name, ready=False)
    assert world.think(after=patience - 1) == []
    assert world.think(after=1) == [DrainReason.UNHEALTHY]


def test_a_borrower_is_not_called_late_on_the_word_of_a_broken_watch():
    world = World(a=2).pool().workload("chat", 2, startupTimeout="2m")
    world.think()
    quick, slow = world.ledger.live
    for name in (quick, slow):
        world.update(name, bound=True)
    world.watches(pods_since=math.inf)
    assert world.think(after=600) == []
    world.watches(pods_since=world.now)
    assert world.think(after=14) == []
    world.update(quick, ready=True)
    assert world.think(after=1) == [DrainReason.UNHEALTHY]
    assert list(world.ledger.drains) == [slow]


def test_health_forgets_the_nodes_and_revisions_that_are_gone():
    world = World(a=2).pool().workload("chat", 2).settle()
    health, chat = world.core.observed.health, world.view().desired.wanted["chat"].workload
    world.update(next(iter(world.ledger.live)), ready=False, failed=True)
    world.think()
    health.keep_only({"chat"}, [chat])
    assert health.failures(chat, "a")

    health.forget_node("a")
    assert not health.failures(chat, "a")
    assert health.failures(chat)

    health.keep_only({"chat"}, [resolved(model="next")])
    assert not health.failures(chat)


def test_a_borrower_that_the_scheduler_refuses_backs_off_even_beside_a_stuck_tenant():
    world = World(a=4).pool().workload("chat", 1)
    world.tenant("stuck", 1)
    world.think()
    world.think(after=15)
    world.update(*world.ledger.live, unschedulable=True, error="no such claim")
    assert world.think() == [DrainReason.UNHEALTHY]
    world.end_drains()
    world.think()
    assert len(world.starts) == 1


def crash(world, times):
    for _ in range(times):
        world.think(after=600)
        for name in list(world.ledger.live):
            world.update(name, bound=True, failed=True, error="401 from the hub")
        world.think()
        world.end_drains()
    return world


def refuse(world, error="failed calling webhook", workload=None, model=None):
    for start in world.starts:
        chosen = workload in (None, start.workload.name) and model in (None, start.workload.model)
        if chosen and world.ledger.is_unseen(start.name):
            message = f'pods "{start.name}" is forbidden: {error}'
            world.core.create_refused(start, message, world.now, MONDAY_NOON)


@pytest.mark.parametrize(
    ("edit", "retried"),
    [
        (lambda world: world.pool(cache={"enabled": True}), 2),
        (lambda world: world.workload("chat", 2, startupTimeout="1h"), 2),
        (lambda world: world.workload("chat", 3), 0),
        (lambda world: world.change("pool", status={"lent": 0}), 0),
        (lambda world: world.pool("other"), 0),
    ],
)
def test_an_edit_that_may_mend_the_cause_ends_the_back_off(edit, retried):
    world = crash(World(a=4).pool().workload("chat", 2), 8)
    edit(world).think()
    assert world.lent() == retried


def test_the_last_error_keeps_its_time_until_a_replica_is_ready():
    world = crash(World(a=1).pool().workload("chat", 2), 1)
    world.think(after=60)
    status = world.statuses["chat"]
    assert status.last_error == "401 from the hub"
    assert status.last_error_time == "2027-01-04T12:10:00Z"
    status = world.settle().statuses["chat"]
    assert (status.last_error, status.last_error_time) == (None, None)


def test_one_replica_that_is_ready_does_not_clear_the_error_of_another():
    world = World(a=2).pool().workload("chat", 2)
    world.think()
    stuck, sound = world.ledger.live
    world.update(stuck, bound=True, error="ErrImagePull")
    world.update(sound, bound=True, ready=True)
    world.think()
    assert world.statuses["chat"].last_error == "ErrImagePull"


def test_the_error_of_an_abandoned_spec_clears():
    world = crash(World(a=1).pool().workload("chat", 1), 1).workload("chat", 1, model="other")
    world.think()
    assert world.statuses["chat"].last_error is None


def test_refused_pods_are_tried_singly_every_15_s_and_all_start_once_one_is_admitted():
    world = World(a=4).pool().workload("chat", 2).workload("code", 2)
    for _ in range(40):
        world.think(after=15)
        refuse(world)
    assert len(world.starts) == 4 + 39 * 2
    world.think(after=15)
    refuse(world, workload="code")
    world.update(*world.ledger.live)
    world.think()
    assert world.lent() == 4
    assert world.statuses["code"].last_error is None


def test_a_raised_quota_is_used_while_other_replicas_still_load():
    world = World(a=2).pool().workload("chat", 2)
    world.think()
    world.update(world.starts[0].name, bound=True)
    refuse(world, "exceeded quota")
    world.think(after=5)
    assert world.lent() == 2


@pytest.mark.parametrize(("model", "then"), [(None, {"v2"}), ("v2", {"v1"})])
def test_a_rollout_is_given_up_only_if_the_refusal_was_of_its_own_spec(model, then):
    world = World(a=2).pool().workload("chat", 2, model="v1").settle()
    world.workload("chat", 2, model="v2")
    for _ in range(10):
        world.think(after=15)
        refuse(world, model=model)
        world.end_drains()
        world.start_all()
    assert len(world.drains) == 1
    assert {each.model for each in world.settle(after=15).ledger.live.values()} == then
