"""Pods with `spec.nodeName` that the kubelet has failed."""

import pytest

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Refused
from tests.support import scheduler_objects as o
from tests.support.feed import read
from tests.support.world import World

RECLAIM = DrainReason.TENANT_RECLAIM


def full():
    return World(a=4, b=4).pool().workload("chat", 8).settle()


def refuse(world, name, gpus, node="a"):
    world.tenant(name, gpus, node=node, unadmitted=True)
    world.observe(world.tenants.pop(name), Refused(name))
    return world


@pytest.mark.parametrize(
    ("reason", "refused"),
    [
        ("UnexpectedAdmissionError", True),
        ("OutOfnvidia.com/gpu", True),
        ("OutOfcpu", True),
        ("TopologyAffinityError", True),
        ("NodeAffinity", False),
        ("Evicted", False),
        ("", False),
    ],
)
def test_only_a_failure_for_lack_of_room_is_a_refusal(reason, refused):
    pod = o.pod("a", 1, nodeName="n") | {"status": {"phase": "Failed", "reason": reason}}
    assert read(pod) == (Refused("uid-a", "default/a") if refused else None)


def test_its_room_is_cleared_and_kept_for_the_next_try():
    world = refuse(full(), "first", 2)
    assert world.think() == [RECLAIM] * 2
    world.observe(Refused("first"), None)  # as a DaemonSet deletes it
    assert world.settle().settle(after=15).settle(after=40).lent("a") == 2
    assert "kept for its next try on a" in world.statuses["pool"].tenants[0].message
    world.tenant("second", 2, node="a").think()
    assert (world.reclaim.tenants, world.waits, len(world.drains)) == ({}, [55], 2)


def test_tries_that_come_too_early_cost_nothing_more_and_each_replica_has_room():
    world = refuse(full(), "first", 1)
    for name in "xy":
        world.tenant(name, 1, node="a", unadmitted=True)
    for name in "xy":
        world.observe(world.tenants.pop(name), Refused(name))
    assert world.think() == [RECLAIM] * 2
    for index in range(50):
        assert refuse(world, f"try-{index}", 1).think(after=0.1) == []
    assert (len(world.reclaim.tenants), world.settle().lent("a")) == (2, 2)


def test_room_is_lent_again_if_no_try_comes_and_a_late_one_is_served():
    world = refuse(full(), "first", 2)
    assert world.settle().settle(after=15).settle(after=45).lent() == 8
    assert world.settle(after=60).reclaim.tenants == {}
    assert refuse(world, "late", 2).think() == [RECLAIM] * 2


def test_a_standby_forgets_it_too():
    world = refuse(full(), "first", 2)
    world.core.observed.tidy(world.now + 120)
    assert not world.core.observed.demands.current


def test_nothing_is_drained_if_tenants_hold_the_room():
    world = World(a=4, b=4).tenant("other", 3, node="a").pool().workload("chat", 8).settle()
    assert refuse(world, "first", 2).think() == []
    assert world.settle(after=100).drains == []


@pytest.mark.parametrize("gpus", [2, 5])
def test_nor_while_the_kubelet_has_yet_to_refuse_a_pod_that_could_never_run_there(gpus):
    world = World(a=4).tenant("other", 3, node="a").pool().workload("chat", 8).settle()
    for name in ("first", "second"):
        assert world.tenant(name, gpus, node="a", unadmitted=True).think() == []
        world.observe(world.tenants.pop(name), Refused(name))
        assert world.think() == []
    assert len(world.reclaim.tenants) == 1


def test_a_pod_that_the_kubelet_admits_after_all_counts():
    world = World(a=4).tenant("other", 3, node="a").pool().workload("chat", 8).settle()
    world.tenant("late", 4, node="a", unadmitted=True).remove("other")
    assert world.change("late", unadmitted=False).settle().lent() == 0


@pytest.mark.parametrize(
    ("status", "unadmitted"),
    [
        ({"phase": "Pending"}, True),
        ({"phase": "Pending", "conditions": [o.condition("PodScheduled", "True", "")]}, False),
        ({"phase": "Running"}, False),
    ],
)
def test_a_pod_is_unadmitted_until_a_scheduler_or_a_kubelet_has_written_to_it(status, unadmitted):
    assert read(o.pod("a", 1, nodeName="n") | {"status": status}).unadmitted is unadmitted


def test_a_refusal_that_was_not_seen_to_happen_may_be_old():
    world = full()
    world.observe(None, Refused("old"))
    assert world.think() == []


def test_so_may_one_that_a_list_shows():
    assert refuse(full().watches(pods_fresh=False), "first", 2).think() == []


def test_the_next_try_of_a_pod_that_a_scheduler_bound_goes_to_that_scheduler():
    world = full().tenant("first", 2, node="a")
    world.observe(world.tenants.pop("first"), Refused("first"))
    assert world.think() == []
