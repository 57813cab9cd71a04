from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.api.names import DrainReason
from tests.support.world import World


def shares(world):
    return {name: world.lent(workload=name) for name in world.workloads}


def displaced(world):
    return Counter(d.borrower.workload for d in world.drains if d.reason is DrainReason.DISPLACED)


def test_idle_gpus_go_to_the_highest_qos_and_then_evenly_by_gpus_not_replicas():
    world = World(a=8, b=8).pool().workload("low", 9, qos="low").workload("high", 2, qos="high")
    world.workload("wide", 9, gpus=2).workload("narrow", 9).workload("modest", 2).settle()
    assert shares(world) == {"low": 0, "high": 2, "wide": 6, "narrow": 6, "modest": 2}
    assert not world.drains
    assert world.statuses["low"].unplaced == "no GPU is free to lend"


@pytest.mark.parametrize(
    ("gpus", "late", "expected"),
    [
        (8, {}, 4),
        (7, {}, 3),  # a fourth would only swap the roles
        (1, {}, 0),
        (8, {"gpus": 4}, 4),
        (7, {"gpus": 4}, 0),
        (8, {"qos": "high"}, 8),
        (8, {"qos": "low"}, 0),
        (8, {"qos": "critical", "gpuModel": "B200"}, 0),
        (8, {"qos": "critical", "pool": "other"}, 0),
    ],
)
def test_a_latecomer_displaces_exactly_what_it_is_owed_and_can_use(gpus, late, expected):
    world = World(a=gpus).pool().workload("early", 8).settle()
    world.workload("late", 8, **late).settle()
    assert shares(world) == {"early": gpus - expected, "late": expected}
    assert displaced(world) == Counter(early=expected)


def test_the_lowest_qos_is_displaced_first_and_only_when_no_gpu_is_idle():
    world = World(a=5).pool().workload("low", 2, qos="low").settle().workload("medium", 2).settle()
    world.workload("high", 2, qos="high").settle()
    assert displaced(world) == {"low": 1}


def test_room_that_is_freed_one_gpu_at_a_time_is_kept_for_the_workload_that_displaced():
    world = World(a=4).pool().workload("low", 4, qos="low").settle()
    assert world.workload("high", 1, qos="high", gpus=4).think() == [DrainReason.DISPLACED] * 4
    for name in list(world.ledger.drains):
        assert shares(world) == {"low": 0, "high": 0}
        world.end_drains(name)
        world.think()
    assert shares(world) == {"low": 0, "high": 4}


def test_a_workload_that_does_not_start_costs_the_others_one_replica_and_then_none_for_long():
    world = World(a=4).pool().workload("low", 4, qos="low").settle().workload("high", 4, qos="high")
    for _ in range(50):
        world.think(after=10)
        world.end_drains()
        for each in list(world.ledger.live.values()):
            world.update(
                each.name, bound=True, **{"failed" if each.model == "high" else "ready": True}
            )
    assert displaced(world) == {"low": 1}
    assert world.lent(workload="low") == 4


SPECS = st.fixed_dictionaries(
    {
        "replicas": st.integers(1, 8),
        "gpus": st.sampled_from([1, 1, 2, 4]),
        "qos": st.sampled_from(["low", "medium"]),
    }
)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([2, 4, 8]), min_size=1, max_size=3),
    st.integers(4, 24),
    st.lists(SPECS, min_size=2, max_size=4),
    st.randoms(use_true_random=False),
)
def test_displacement_comes_to_rest_whatever_the_order_of_events(nodes, cap, specs, random):
    world = World(**{f"n{i}": gpus for i, gpus in enumerate(nodes)}).pool(capacity={"maxGPUs": cap})
    for index, spec in enumerate(specs):
        world.workload(f"w{index}", **spec)
        for _ in range(300):
            world.think()
            assert world.lent() + sum(d.borrower.gpus for d in world.ledger.drains.values()) <= cap
            starting = [each.name for each in world.ledger.live.values() if not each.ready]
            if not (events := [*starting, *world.ledger.drains]):
                break
            if (name := random.choice(events)) in starting:
                world.update(name, bound=True, ready=True)
            else:
                world.end_drains(name)
        else:
            pytest.fail("it flaps")
    for drain in world.drains:
        taker = world.workloads[drain.cause.facts[0]].spec
        assert drain.borrower.priority <= taker.qos.priority
