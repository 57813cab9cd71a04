import pytest

from tests.support.world import World


def nodes_used(world):
    return [start.node for start in world.starts]


def card(mib):
    return {"labels": {"nvidia.com/gpu.memory": str(mib)}}


def test_tenant_free_nodes_are_filled_one_after_another_and_shared_nodes_last():
    world = World(a=3, b=2, c=2).pool()
    world.tenant("job", 1, node="a")
    for replicas in (1, 3, 6):
        world.workload("chat", replicas).settle()
    assert nodes_used(world) == ["b", "c", "b", "c", "a", "a"]


def test_the_fewest_cards_come_first_and_then_the_smallest():
    world = World().pool()
    for name, gpus, mib in [("a", 2, 23034), ("b", 1, 183359), ("c", 1, 46068)]:
        world.node(name, gpus, **card(mib))
    allocations = [{"gpus": 1, "minVRAM": "43400Mi"}, {"gpus": 2, "minVRAM": "22000Mi"}]
    assert nodes_used(world.workload("chat", 3, allocations=allocations).settle()) == [
        "c",
        "b",
        "a",
    ]


@pytest.mark.parametrize(
    ("cache", "tenants", "expected"),
    [
        ({"enabled": True}, 0, "warm"),
        ({"enabled": True}, 1, "cold"),
        ({"enabled": True, "claimName": "models"}, 0, "warm"),  # it has the image
        ({}, 0, "cold"),
    ],
)
def test_a_warm_node_wins_only_among_equals(cache, tenants, expected):
    world = (
        World(warm=2).pool(cache=cache).workload("chat", 1).settle().workload("chat", 0).settle()
    )
    world.node("cold", 2)
    world.tenant("job", tenants, node="warm")
    assert nodes_used(world.workload("chat", 1).settle())[-1] == expected


def test_a_node_on_which_the_workload_fails_does_not_keep_it_from_the_others():
    world = World(bad=1, worse=1, yet_fine=1).pool().workload("chat", 1)
    for _ in range(10):
        world.think(after=60)
        world.end_drains()
        for each in list(world.ledger.live.values()):
            world.update(each.name, **{"ready" if each.node == "yet_fine" else "failed": True})
    assert nodes_used(world) == ["bad", "worse", "yet_fine"]


@pytest.mark.parametrize(
    ("pool", "spec", "why"),
    [
        ({}, {"pool": "night"}, "there is no pool night"),
        ({"workloads": {"inference": False}}, {}, "pool pool: spec.workloads.inference"),
        ({"capacity": {"maxGPUs": 1}}, {"gpus": 2}, "pool pool may lend only 1 GPUs"),
        ({}, {"gpus": 4}, "needs 4 GPUs on one node; no suitable node has more than 3 free"),
        ({}, {"memory": "3Ti"}, "lack the CPU, memory or disk"),
        (
            {},
            {"resources": {"vram": {"request": "43400Mi"}}},
            "needs 43400Mi a card; the largest idle card has 23034Mi",
        ),
    ],
)
def test_an_unplaced_workload_is_told_why(pool, spec, why):
    world = World().pool(**pool)
    for name, mib, taken in [("small", 15360, 1), ("medium", 23034, 1), ("large", 81559, 4)]:
        world.node(name, 4, **card(mib))
        world.tenant(name, taken, node=name)
    assert why in world.workload("chat", 1, **spec).settle().statuses["chat"].unplaced
