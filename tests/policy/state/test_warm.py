import json

import attrs
import pytest

from gpupoold.api.records import Borrower, Shape
from gpupoold.api.schema.convert import unstructure
from gpupoold.policy.state.warm import Warm
from tests.support.workloads import pool_record
from tests.support.world import MONDAY_NOON, World

DAY = 86_400
IMAGE, CHAT, CODE, SHARED = (
    f"{kind}-{digit * 12}"
    for kind, digit in zip(["image", "cache", "cache", "claim"], "0123", strict=True)
)


def ran(warm, node, *keys, day=0):
    pod = Borrower(
        "p", "p", "pool", "", "", "", "", 0, node, "", Shape({}), MONDAY_NOON + day * DAY, 0
    )
    warm.add(attrs.evolve(pod, warms=keys))
    return warm


def has(warm, node, day=0):
    keys = IMAGE, CHAT, CODE, SHARED
    return [key for key in keys if warm.has(node, key, MONDAY_NOON + day * DAY)]


def resumed(rows, nodes):
    warm = Warm()
    warm.resume([attrs.evolve(pool_record(), status={"warm": rows})], nodes, MONDAY_NOON)
    return warm


def test_what_may_have_been_pruned_is_in_doubt():
    warm = ran(Warm(), "a", IMAGE, CHAT)
    assert (has(warm, "a", day=8), has(warm, "a", day=9), has(warm, "b")) == ([IMAGE, CHAT], [], [])
    assert has(ran(warm, "a", CODE, day=1), "a", day=1) == [IMAGE, CODE]
    assert has(ran(warm, "a", CHAT, day=1), "a", day=1) == [IMAGE, CHAT, CODE]


def test_a_shared_claim_is_warm_from_every_node_and_outlives_each():
    warm = ran(Warm(), "a", IMAGE, SHARED)
    warm.forget_node("a")
    assert has(warm, "a") == has(warm, "b") == [SHARED]


def test_disk_pressure_costs_a_node_its_images():
    world = World(a=1)
    warm = ran(world.core.observed.health.warm, "a", IMAGE, CHAT)
    world.change("a", pressure="DiskPressure")
    assert has(warm, "a") == [CHAT]


def test_a_node_is_remembered_for_only_so_many_models():
    warm = ran(Warm(), "a", CHAT)
    for number in range(100):
        ran(warm, "a", f"cache-f{number:011}", day=1)
    assert len(warm.for_status("pool", ["a"], 0)) == 64


def test_the_status_of_5000_nodes_is_small_and_loses_the_oldest_first():
    warm, nodes = Warm(), [f"{'x' * 240}-{number}" for number in range(5000)]
    for node in nodes:
        ran(ran(warm, node, CODE, day=-1), node, IMAGE, CHAT)
    rows = unstructure(warm.for_status("pool", nodes, 0))
    assert len(json.dumps(rows)) < 100_000
    again = resumed(rows, nodes)
    assert all(has(again, node) == [IMAGE, CHAT] for node in nodes)


def test_the_status_changes_at_most_every_ten_seconds():
    warm = ran(Warm(), "a", CHAT)
    first = warm.for_status("pool", ["a", "b"], 0)
    assert ran(warm, "b", CHAT).for_status("pool", ["a", "b"], 9) is first
    assert warm.for_status("pool", ["a", "b"], 10) != first


@pytest.mark.parametrize("spoiled", [{"key": "x" * 999}, {"date": "never"}, {"nodes": "b"}])
def test_a_row_that_others_have_spoiled_is_left_out(spoiled):
    rows = unstructure(ran(Warm(), "a", IMAGE, CHAT).for_status("pool", ["a"], 0))
    assert has(resumed([rows[0] | spoiled, rows[1]], ["a", "b"]), "a") == [IMAGE]


@pytest.mark.parametrize(
    ("pool", "workload", "expected"),
    [
        ({}, {"image": "newer"}, "warm"),
        ({}, {"args": ["--max-model-len", "512"]}, "warm"),
        ({}, {"args": ["--revision", "v2"]}, "cold"),
        ({"hostPath": "/mnt"}, {}, "cold"),
    ],
)
def test_a_node_is_warm_for_the_files_that_it_has(pool, workload, expected):
    world = World(warm=1).pool(cache={"enabled": True}).workload("chat", 1).settle()
    world.workload("chat", 0).settle().node("cold", 1)
    world.pool(cache={"enabled": True, **pool}, prefetch={"enabled": False})  # or images count
    assert world.workload("chat", 1, **workload).settle().lent(node=expected) == 1


def test_a_borrower_of_an_earlier_release_warms_its_node_for_its_model():
    world = World(warm=1).pool(cache={"enabled": True}).workload("chat", 1)
    world.think()
    world.update(*world.ledger.live, warms=(), bound=True, ready=True)
    world.workload("chat", 0).settle().node("cold", 1)
    assert world.workload("chat", 1).settle().lent(node="warm") == 1
