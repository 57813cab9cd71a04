"""Replicas for batch work."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.api.gateway_report import LONGEST_IDLE, GatewayReport
from gpupoold.policy.lending.sleep import SLEEP_AFTER
from tests.support.world import World

MUCH = 50_000
FULL = 300  # requests on an engine that batch work fills


def read(world, backlog, interactive=0, after=5, gateways=1):
    """One round of the operator's readings. Each engine is full while there is a backlog."""
    world.now += after
    idle = {"night": 0 if interactive else LONGEST_IDLE}
    report = GatewayReport(idle, {}, {"night": backlog} if backlog else {}, {"night": interactive})
    loads = [FULL if backlog else interactive for _ in range(int(world.lent(workload="night")))]
    world.core.observe_gateways([report] * gateways, world.now)
    world.core.observe_backlogs([report] * gateways, world.now)
    world.act(world.core.observe_load({"night": loads}, world.now))
    return world.settle().lent(workload="night")


def asleep(gpus=8, **spec):
    world = World(a=gpus).pool().workload("night", 6, autoscaling={"minReplicas": 0}, **spec)
    assert read(world.settle(), 0, after=1000) == 0
    return world


@pytest.mark.parametrize(("backlog", "replicas"), [(1, 1), (256, 1), (257, 2), (MUCH, 6)])
def test_a_backlog_starts_replicas_from_zero_and_they_end_some_time_after_it(backlog, replicas):
    world = asleep()
    assert [read(world, backlog, gateways=2) for _ in range(3)] == [replicas] * 3
    assert [read(world, 0, after=SLEEP_AFTER - 1), read(world, 0)] == [replicas, 0]


def test_it_displaces_nobody_and_is_not_short():
    world = asleep(qos="critical").workload("other", 8, qos="low").settle()
    drains = len(world.drains)
    assert (read(world, MUCH), read(world, MUCH), len(world.drains)) == (0, 0, drains)
    assert (world.progress["night"].desired, world.progress["night"].down) == (0, False)
    world.workload("other", 5, qos="low")
    assert (read(world, MUCH), world.progress["night"].desired) == (3, 3)


def test_anybody_displaces_it_but_not_what_its_interactive_requests_need():
    world = asleep(qos="critical")
    assert [read(world, MUCH), read(world, MUCH, interactive=20)] == [6, 6]
    world.workload("other", 8, qos="low").settle()
    assert (read(world, MUCH, interactive=20), world.lent(workload="other")) == (2, 6)


@pytest.mark.parametrize("others", [0, 1])
def test_a_full_engine_is_no_reason_to_displace_while_its_gateway_is_silent(others):
    world = World(a=4).pool().workload("night", 4, autoscaling={}, qos="critical")
    world.workload("other", 2, qos="low").settle()
    assert read(world, MUCH) == 2
    world.core.observe_backlogs([GatewayReport()] * others + [None], world.now)
    world.act(world.core.observe_load({"night": [FULL] * 2}, world.now))
    assert world.settle().lent(workload="night") == 2


def test_a_tenant_takes_its_gpu_and_not_anothers():
    world = asleep(gpus=4, qos="high").workload("other", 1, qos="low").settle()
    read(world, MUCH)
    drains = len(world.drains)
    world.tenant("train", 1).think()
    world.think(5)
    assert [each.borrower.workload for each in world.drains[drains:]] == ["night"]


def test_what_takes_its_place_leaves_whole_nodes_whole():
    world = World(a=4, b=2).pool().workload("night", 6, autoscaling={"minReplicas": 0}).settle()
    assert [read(world, 0, after=1000), read(world, MUCH)] == [0, 6]
    world.workload("small", 1).settle().workload("large", 1, gpus=4).settle()
    assert [world.lent(workload=name) for name in ("small", "large", "night")] == [1, 4, 1]


@pytest.mark.parametrize("gpus", [2, 3, 8])
def test_its_own_rollout_keeps_the_replica_that_it_needs(gpus):
    world = asleep(gpus=gpus)
    read(world, MUCH, interactive=1)
    world.workload("night", 6, autoscaling={"minReplicas": 0}, args=["--max-num-seqs=8"])
    for _ in range(20):
        world.think()
        assert any(each.ready for each in world.ledger.live.values())
        world.end_drains()
        world.start_all()
    assert world.settle().progress["night"].complete and world.lent() == min(6, gpus)


def test_a_backlog_that_gets_no_gpu_does_not_cost_its_rollout_the_surge():
    world = World(a=2).pool().workload("night", 2, autoscaling={})
    world.workload("bulk", 2, autoscaling={"minReplicas": 0}).settle()
    report = GatewayReport({"bulk": LONGEST_IDLE}, {}, {"night": MUCH, "bulk": MUCH})
    world.now = 1000
    world.core.observe_backlogs([report], world.now)
    world.core.observe_gateways([report], world.now)
    world.settle().workload("night", 2, autoscaling={}, args=["--max-num-seqs=8"])
    for _ in range(6):
        world.think()
        assert any(b.ready for b in world.ledger.live.values() if b.workload == "night")
        world.end_drains()
        world.start_all()
    assert world.settle().progress["night"].complete


def test_a_workload_with_a_fixed_count_or_only_advice_is_left_alone():
    for scaling in ({}, {"autoscaling": {"mode": "recommend"}}):
        assert read(World(a=8).pool().workload("night", 2, **scaling).settle(), MUCH) == 2


def test_a_rollout_gets_its_spare_gpu_back_and_so_never_goes_down():
    world = asleep(gpus=4).workload("other", 1).settle()
    assert read(world, MUCH) == 3
    world.workload("other", 1, args=["--max-num-seqs=8"])
    for _ in range(6):
        world.think()
        assert any(b.ready for b in world.ledger.live.values() if b.workload == "other")
        world.end_drains()
        world.start_all()
    assert world.settle().progress["other"].complete and read(world, MUCH) == 3


def test_it_is_the_first_to_leave_a_pool_that_shrinks():
    world = asleep(qos="critical").workload("other", 2, qos="low").settle()
    read(world, MUCH)
    drains = len(world.drains)
    world.pool(capacity={"maxGPUs": 4}).settle()
    assert [each.borrower.workload for each in world.drains[drains:]] == ["night"] * 4


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from("xyz"), st.integers(0, 5), st.integers(0, 3)), max_size=8)
)
def test_others_get_just_what_they_would_have_had_without_it(changes):
    worlds = asleep(qos="high"), asleep(qos="high")
    for name, replicas, tenants in changes:
        for world, backlog in zip(worlds, (0, MUCH), strict=True):
            qos = dict(zip("xyz", ("low", "medium", "critical"), strict=True))[name]
            world.workload(name, replicas, qos=qos).tenant("train", tenants, node="a").settle()
            read(world, backlog)
        without, beside = ([each.lent(workload=name) for name in "xyz"] for each in worlds)
        assert without == beside
