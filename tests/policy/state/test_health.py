import math

import pytest

from gpupoold.api.names import DrainReason
from tests.support.workloads import resolved
from tests.support.world import World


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


def test_health_forgets_the_nodes_models_and_revisions_that_are_gone():
    world = World(a=2).pool().workload("chat", 2).settle()
    health, chat = world.core.observed.health, world.view().desired.wanted["chat"].workload
    world.update(next(iter(world.ledger.live)), ready=False, failed=True)
    world.think()
    health.keep_only({"chat"}, [chat])
    assert health.failures(chat, "a")
    assert health.warm == {"chat": {"a"}}

    health.forget_node("a")
    assert not health.failures(chat, "a")
    assert health.failures(chat)

    health.keep_only({"chat"}, [resolved(model="next")])
    assert not health.failures(chat)
    assert health.warm == {}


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
