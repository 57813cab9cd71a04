import math

from gpupoold.policy.drains import FORCE_AFTER, REST, DrainRequest
from gpupoold.policy.reasons import Why
from tests.support.world import World

OVERDUE = 30 + FORCE_AFTER


def draining(**preemption):
    """A world whose only borrower has been sent its delete."""
    world = World(a=1).pool(preemption=preemption).workload("chat", 1).settle()
    (name,) = world.ledger.live
    world.workload("chat", 0).think()
    assert world.send(name) == [DrainRequest.DELETE]
    return world, name


def test_a_drain_is_announced_once_whether_the_reply_or_the_watch_tells_of_it():
    world, name = draining()
    world.update(name, deleting=True)
    world.end_drains()
    assert world.events == [Why.OVER_REPLICAS]
    assert world.timers[name] == math.inf


def test_a_start_is_deleted_only_once_the_watch_has_shown_its_uid():
    world = World(a=1).pool().workload("chat", 1)
    world.think()
    (name,) = world.ledger.live
    world.workload("chat", 0).think()
    assert world.send(name) == []
    world.update(name)
    assert world.send(name) == [DrainRequest.DELETE]


def test_an_overdue_borrower_is_forced_and_then_given_up_on():
    world, name = draining()
    assert world.send(name, after=OVERDUE - 1) == []
    assert world.send(name, after=1) == [DrainRequest.CHECK, DrainRequest.FORCE_DELETE]
    assert world.send(name, after=FORCE_AFTER) == [DrainRequest.CHECK]
    assert world.events[1:] == [Why.FORCE_DELETED, Why.STUCK_AFTER_FORCE]
    assert world.ledger.drains[name].stuck


def test_the_node_rests_after_a_forced_delete():
    world, name = draining()
    world.send(name, after=OVERDUE)
    assert world.workload("chat", 1).settle(after=REST - 1).lent() == 0
    assert world.settle(after=1).lent() == 1


def test_a_pool_may_forbid_the_forced_delete():
    world, name = draining(forceDelete=False)
    assert world.send(name, after=OVERDUE) == [DrainRequest.CHECK]
    assert world.events[1:] == [Why.STUCK_UNFORCED]


def test_a_gap_in_the_watch_gives_the_kubelet_more_time_once():
    world, name = draining()
    world.watches(pods_since=math.inf)
    assert world.send(name, after=OVERDUE) == [DrainRequest.CHECK]
    assert world.send(name, after=FORCE_AFTER) == [DrainRequest.CHECK, DrainRequest.FORCE_DELETE]


def test_a_forced_delete_that_gets_no_reply_is_checked_again_and_counted_by_the_watch():
    world, name = draining()
    core, now = world.core, OVERDUE
    core.timer_fired(name, now)
    core.checked(name, now, exists=True)
    assert core.next_request(name)[0] is DrainRequest.FORCE_DELETE
    assert core.next_request(name)[0] is DrainRequest.CHECK
    world.end_drains()
    assert world.events[1:] == [Why.FORCE_DELETED]
