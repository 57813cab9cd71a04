"""When YuniKorn's silence about a pod does not mean that it is over quota."""

import attrs
import pytest

from tests.support import scheduler_objects as o
from tests.support.feed import Feed
from tests.support.scheduled_world import ScheduledWorld


def test_a_marked_pod_that_fits_nowhere_does_not_strand_the_next():
    world = ScheduledWorld(a=4)
    world.put(o.yunikorn_pod("app", 0, 8), o.yunikorn_pod("app", 1, 1, verdict=""))
    assert world.drained() == {"a": 1}


def test_nor_a_larger_one():
    stuck = o.yunikorn_pod("app", 0, 1, nodeSelector={"no": "such"})
    world = ScheduledWorld(a=4).put(stuck, o.yunikorn_pod("app", 1, 4, verdict=""))
    assert world.drained() == {"a": 4}


def test_but_an_unmarked_pod_waits_behind_a_marked_one_that_has_room():
    world = ScheduledWorld(a=4)
    world.put(o.yunikorn_pod("app", 0, 1), o.yunikorn_pod("app", 1, 2, verdict=""))
    assert world.drained() == {"a": 1}


def test_unmarked_pods_share_what_the_marked_ones_ask():
    marked = [o.yunikorn_pod("app", index, 2) for index in (0, 1)]
    feed = Feed(*marked, o.yunikorn_pod("app", 2, 2, verdict=""))

    def quotas():
        return [(q.asked, q.left) for each in feed.demands.current.values() for q in each.quotas]

    assert quotas() == [(2, 4)] * 3
    feed.delete(marked[0])
    assert quotas() == [(2, 2)] * 2


@pytest.mark.parametrize("size", [0, 1], ids=["a pod", "a gang"])
def test_borrowers_that_its_webhook_took_over_may_be_what_fills_the_queue(size):
    world = ScheduledWorld(a=1).put(o.yunikorn_pod("app", 0, 1, size, verdict=""))
    assert world.drained() == {}
    [borrower] = world.ledger.live.values()
    added = {"yunikorn.apache.org/app-id": "yunikorn-ours-autogen"}
    shape = attrs.evolve(borrower.shape, labels=borrower.shape.labels | added)
    world.update(borrower.name, shape=shape)
    assert world.drained() == {"a": 1}
    world.end_drains()
    world.think()
    assert not world.core.observed.demands.current
