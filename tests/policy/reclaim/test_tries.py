"""Tenants that a rule unknown to gpupoold keeps out of the room that they have."""

import attrs
import pytest

from gpupoold.api.names import NVIDIA_GPU, DrainReason
from gpupoold.api.records import Waiting
from gpupoold.policy.reasons import Why
from gpupoold.policy.reclaim.states import State
from tests.support.world import NEVER, World

SIBLING = attrs.evolve(NEVER, owner="job")


def beside_a_free_node(lent="abcdefgh", labels=lambda name: {}):
    world = World()
    for name in lent:
        world.node(name, 1, labels=labels(name))
    world.pool().workload("chat", len(lent)).settle()
    return world.node("free", 1, labels=labels("free"))


def run(world, seconds):
    """Returns the second in which each drain began, and its node."""
    began = []
    for second in range(seconds + 1):
        before = len(world.drains)
        world.settle(after=min(second, 1))
        began += [(second, each.borrower.node) for each in world.drains[before:]]
    return began


def test_three_more_nodes_are_tried_within_a_minute_and_others_after_each_back_off():
    world = beside_a_free_node("abcdefghi").tenant("job", 1)
    began = run(world, 2800)
    assert [second for second, _ in began] == [15, 30, 45, 916, 931, 946, 2718, 2733, 2748]
    assert len({node for _, node in began}) == 9


def test_once_every_node_has_been_tried_they_are_tried_again():
    began = run(beside_a_free_node("ab").tenant("job", 1), 1000)
    assert began == [(15, "b"), (30, "a"), (916, "b"), (931, "a")]


def test_a_tenant_that_binds_on_a_node_that_was_tried_ends_it():
    world = beside_a_free_node().tenant("job", 1)
    [(_, node)] = run(world, 20)
    assert f"so room on {node} is tried too" in world.statuses["pool"].tenants[0].message
    world.bind("job", node)
    assert run(world, 100) == []
    assert (world.waits, world.lent()) == ([20], 8)


def test_room_that_was_tried_is_lent_again_and_room_that_needed_no_drain_is_kept():
    world = beside_a_free_node().tenant("job", 1)
    run(world, 119)
    assert world.lent() == 5
    run(world, 1)
    assert (world.lent(), world.lent("free")) == (8, 0)
    assert "nor other room; more will be tried" in world.statuses["pool"].tenants[0].message


def test_room_that_took_a_drain_counts_too_and_is_given_up_with_the_rest():
    world = beside_a_free_node().remove("free").tenant("job", 1)
    assert [second for second, _ in run(world, 120)] == [0, 15, 30, 45]
    assert (world.lent(), world.reclaim.tenants["job"].state) == (8, State.BACKING_OFF)


def test_room_that_is_slow_to_clear_is_kept_until_it_has_been_free_for_the_bind_timeout():
    world = beside_a_free_node("a").tenant("job", 1)
    for _ in range(20):
        world.think(after=15)
    assert run(world, 59) == []
    assert world.lent() == 0


def test_a_node_unlike_those_that_failed_comes_first():
    def labels(name):
        return {"host": name, "fabric": "fast" if name == "c" else "slow"}

    assert run(beside_a_free_node(labels=labels).tenant("job", 1), 15) == [(15, "c")]


def test_other_free_nodes_are_no_try_and_no_excuse():
    world = beside_a_free_node("a").node("also-free", 1).node("half", 2)
    assert run(world.tenant("job", 1), 100) == [(15, "a")]


def test_lent_room_that_appears_later_is_tried():
    world = World(a=2).tenant("other", 1, node="a").pool().workload("chat", 1).settle()
    world.node("free", 2).tenant("job", 2)
    assert run(world, 100) == []
    assert [node for _, node in run(world.remove("other"), 45)] == ["a"]


def test_a_try_that_another_tenant_takes_does_not_count():
    world = beside_a_free_node().tenant("job", 1)
    [(_, node)] = run(world, 20)
    assert len(run(world.tenant("thief", 1, node=node), 200)) == 3


def test_but_only_three_are_made_again():
    world = beside_a_free_node("abcdefghijklm").tenant("job", 1)
    for _ in range(200):
        for _, node in run(world, 1):
            world.tenant(f"thief-{node}", 1, node=node)
    assert len(world.drains) == 6


def test_a_drain_that_is_stuck_is_no_cause_for_another_try():
    world = beside_a_free_node().tenant("job", 1)
    for _ in range(100):
        world.think(after=5)
        for name in [name for name, drain in world.ledger.drains.items() if not drain.stuck]:
            world.ledger.give_up_on(name)
    assert len(world.drains) == 3


def test_pods_that_come_and_go_on_the_free_nodes_do_not_put_the_tries_off():
    world = beside_a_free_node("a").node("also-free", 1).tenant("job", 1)
    for index in range(4):
        run(world, 10)
        if index:
            world.remove(f"short-{index - 1}")
        [node] = world.reclaim.tenants["job"].placement
        world.tenant(f"short-{index}", 1, node=node)
    assert world.drains[0].cause.why is Why.FOR_RETRY


def test_a_stuck_pod_s_tries_hold_up_no_sibling_s_first_drain():
    world = World(a=1, b=1, c=1, large=2).pool().workload("chat", 5).settle().node("free", 1)
    run(world.tenant("stuck", 1, waiting=SIBLING), 200)
    assert world.tenant("sibling", 2, waiting=SIBLING).think() == [DrainReason.TENANT_RECLAIM] * 2


def test_stuck_siblings_have_their_rounds_in_turn():
    world = beside_a_free_node().node("free", 3)
    for name in "xyz":
        world.tenant(name, 1, waiting=SIBLING)
    run(world, 2800)
    assert [each.rounds for each in world.reclaim.tenants.values()] == [1, 1, 1]


def test_siblings_that_were_drained_for_in_vain_go_on_once_one_binds():
    world = World(good=4).pool().workload("chat", 4).settle().node("bad", 2)
    world.workload("chat", 6).settle(after=1)
    world.tenant("x", 1, waiting=SIBLING).tenant("y", 1, waiting=SIBLING)
    assert [node for _, node in run(world, 20)] == ["bad", "bad", "good"]
    world.bind("x", "good")
    assert run(world, 1) == [(0, "good")]


@pytest.mark.parametrize("lent", [7, 5])
def test_a_gang_gets_more_room_on_a_node_that_has_some_free(lent):
    world = World(good=8).pool().workload("chat", lent).settle().node("bad", 4)
    for name in "wxyz":
        world.tenant(name, 1, group="gang")
    run(world, 20)
    assert world.lent("good") <= 4


def test_a_pool_lists_a_tenant_that_only_has_room_tried_in_it():
    world = World().node("a", 1, labels={"in": "pool"}).node("free", 1)
    world.pool(nodeSelector={"in": "pool"}).workload("chat", 1).settle()
    run(world.tenant("job", 1), 20)
    assert [each.name for each in world.statuses["pool"].tenants] == ["pod /job"]


def test_a_tenant_that_loses_its_first_room_keeps_the_room_being_cleared():
    world = beside_a_free_node().tenant("job", 1)
    world.think()
    world.think(after=15)
    assert world.tenant("thief", 1, node="free").think() == []
    assert list(world.reclaim.tenants["job"].placement) == [world.drains[0].borrower.node]
    run(world, 200)
    assert world.lent() == 8


def test_pods_of_one_controller_share_the_tries_and_all_have_them_once_one_binds_so():
    world = beside_a_free_node().node("free", 4)
    for name in "wxyz":
        world.tenant(name, 1, waiting=SIBLING)
    began = run(world, 50)
    assert len(began) == 3
    (trying,) = (key for key, each in world.reclaim.tenants.items() if each.other_room)
    world.bind(trying, began[-1][1])
    assert len(run(world, 0)) == 3


@pytest.mark.parametrize(
    "waiting", [Waiting("absent"), Waiting(nominated="free")], ids=["unheard", "nominated"]
)
def test_nothing_is_tried_unless_its_scheduler_has_refused_it(waiting):
    assert run(beside_a_free_node().tenant("job", 1, waiting=waiting), 200) == []


def test_a_pod_that_needs_nothing_that_borrowers_hold_costs_no_drain():
    world = beside_a_free_node().tenant("job", 1)
    shape = world.tenants["job"].shape
    world.change("job", shape=attrs.evolve(shape, requests={"pods": 1, "cpu": 1}))
    assert run(world, 200) == []


@pytest.mark.parametrize(("lent", "at_first"), [("abcdef", 4), ("abc", 2), ("a", 1)])
def test_a_gang_gets_all_of_its_room_elsewhere_or_as_much_as_there_is(lent, at_first):
    world = beside_a_free_node(lent).node("free", 4)
    for name in "wxyz":
        world.tenant(name, 1, group="gang", waiting=NEVER)
    assert [
        len(each.pod_sets) for each in world.settle().core.observed.demands.current.values()
    ] == [1]
    world.settle(after=3).settle(after=15)
    assert sum(each.borrower.shape.requests[NVIDIA_GPU] for each in world.drains) == at_first
