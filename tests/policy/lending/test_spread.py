import pytest

from gpupoold.api.names import DrainReason
from gpupoold.policy.reasons import Why
from tests.support.serving_world import ServingWorld


def crowded(replicas=4, gpus=4):
    """All on node `a`, which was the only one."""
    return ServingWorld(a=gpus).pool().workload("chat", replicas).settle().watch()


def test_one_job_does_not_take_a_workload_to_zero():
    world = ServingWorld(a=8, b=8, c=8).pool().workload("chat", 6)
    world.think()
    assert world.spread() == {"a": 5, "b": 1}


def test_many_workloads_share_the_same_two_nodes_whether_they_come_together_or_not():
    world = ServingWorld(a=8, b=8, c=8, d=8).pool()
    world.workload("w0", 2).workload("w1", 2).workload("w2", 2).settle()
    world.workload("w3", 2).settle().workload("w4", 3).settle()
    assert [set(world.spread(name)) for name in world.workloads] == [{"a", "b"}] * 5
    assert not world.drains


def test_the_second_node_is_chosen_like_the_first():
    world = ServingWorld(a=8, busy=8, z=8).pool().tenant("job", 4, node="busy")
    assert world.workload("chat", 2).settle().spread() == {"a": 1, "z": 1}


def test_a_workload_that_displaces_spans_two_nodes_and_leaves_the_other_on_two():
    world = ServingWorld(a=3, b=3).pool().workload("low", 6, qos="low").settle()
    world.workload("chat", 4).settle()
    assert (world.spread(), world.spread("low")) == ({"a": 2, "b": 2}, {"a": 1, "b": 1})


@pytest.mark.parametrize("restart", [False, True])
def test_one_replica_moves_once_there_is_room_and_the_new_one_starts_first(restart):
    world = crowded().node("b", 4).node("c", 4).run(30)
    assert (world.spread(), world.drains) == ({"a": 4, "b": 1}, [])
    (world.restart() if restart else world).run(3600, step=30)
    assert world.spread() == {"a": 3, "b": 1}
    assert (len(world.starts), world.fewest["chat"]) == (1, 4)
    assert [drain.cause.why for drain in world.drains] == [Why.SPREAD]


@pytest.mark.parametrize(
    "obstacle",
    [
        lambda world: world.as_released(),
        lambda world: world.pool(capacity={"maxGPUs": 4}),
        lambda world: world.pool(capacity={"reserveGPUs": 1}),
        lambda world: world.workload("other", 1, qos="low"),
    ],
    ids=["an upgrade", "the cap", "the reserve", "a workload that is short"],
)
def test_nothing_is_drained_or_taken_from_others_for_a_second_node(obstacle):
    world = obstacle(crowded().node("b", 1)).run(1800, step=30)
    assert (world.spread(), world.drains) == ({"a": 4}, [])


def test_a_quota_that_refuses_the_move_is_asked_once_and_nothing_is_wrong():
    world = crowded()
    world.quota = 4
    world.node("b", 1).run(3600, step=15)
    assert (len(world.starts), world.drains, world.said("ReplicaFailure")) == (1, [], None)
    world.quota = 5
    assert world.run(120).spread() == {"a": 3, "b": 1}


def test_a_node_that_tenants_keep_taking_is_moved_to_only_now_and_then():
    world = crowded().node("b", 1)
    for number in range(20):
        world.run(30).tenant(f"job-{number}", 1, node="b").run(30).remove(f"job-{number}")
    assert (len(world.starts), world.fewest["chat"]) == (2, 4)


def test_a_second_node_on_which_replicas_fail_costs_few_tries_and_no_replica():
    world = ServingWorld(a=4, bad=4).pool().workload("chat", 3)
    world.broken = lambda pod: pod.node == "bad"
    assert world.run(300).spread() == {"a": 3}
    world.watch().run(6 * 3600, step=60)
    assert (len(world.starts), world.fewest["chat"]) == (5, 3)


@pytest.mark.parametrize("left", [2, 3])
@pytest.mark.parametrize("limit", ["replicas", "cap"])
def test_a_lower_limit_leaves_two_nodes_though_the_newest_replica_is_on_the_second(limit, left):
    world = crowded(5, gpus=5).node("b", 1).settle(after=10).watch()
    world.workload("chat", left) if limit == "replicas" else world.pool(capacity={"maxGPUs": left})
    assert world.settle().spread() == {"a": left - 1, "b": 1}
    assert not world.starts


def test_a_rollout_stays_on_two_nodes_throughout():
    world = ServingWorld(a=4, b=4).pool().workload("chat", 2).settle()
    world.workload("chat", 2, model="v2")
    for _ in range(60):
        assert {each.node for each in world.run(5).replicas() if each.ready} == {"a", "b"}
    assert [drain.reason for drain in world.drains] == [DrainReason.SPEC_CHANGED] * 2
