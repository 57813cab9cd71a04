"""KAI's topologies and queues."""

import pytest

from tests.support import scheduler_objects as o
from tests.support.feed import Feed, read
from tests.support.scheduled_world import ScheduledWorld

RACK = "example.com/rack"
RACKS = {"a": {RACK: "1"}, "b": {RACK: "2"}, "c": {RACK: "1"}, "d": {RACK: "3"}}
PAIR = [o.kai_pod("job", index, 2) for index in range(2)]


@pytest.mark.parametrize("level", ["rack", RACK], ids=["an alias", "a node label"])
def test_a_gang_gets_one_domain_of_its_level(level):
    world = ScheduledWorld(RACKS, a=2, b=2, c=2, d=2)
    world.put(o.kai_group("job", 2, **o.kai_level(level)), *PAIR)
    assert world.put(o.kai_topology("cluster", rack=RACK)).drained() == {"a": 2, "c": 2}


def test_a_level_of_no_topology_binds_nothing():
    world = ScheduledWorld(a=2, b=2).put(o.kai_group("job", 2, **o.kai_level("rack", "")), *PAIR)
    assert world.drained() == {"a": 2, "b": 2}


def test_a_subgroup_keeps_its_own_children_together():
    subgroups = [
        {"name": "decode", **o.kai_level("rack")},
        *({"name": name, "parent": "decode", "minMember": 1} for name in ("leader", "worker")),
    ]
    members = [
        o.kai_pod("job", name, 2, labels={"kai.scheduler/subgroup-name": name})
        for name in ("leader", "worker")
    ]
    world = ScheduledWorld(RACKS, a=2, b=2, c=2, d=2).put(o.kai_topology("cluster", rack=RACK))
    world.put(o.kai_group("job", None, subGroups=subgroups), *members)
    assert world.drained() == {"a": 2, "c": 2}


@pytest.mark.parametrize("labelled", ["a", "b", "no node"])
def test_a_job_gets_room_in_its_node_pool_or_else_anywhere(labelled):
    pool = {"kai.scheduler/node-pool": "blue"}
    group = o.kai_group("job", 1)
    group["metadata"]["labels"] = pool
    [node] = ScheduledWorld({labelled: pool}, a=2, b=2).put(group, PAIR[0]).drained()
    assert labelled in (node, "no node")


def test_a_job_draws_on_its_queue_and_on_each_parent():
    queues = o.kai_queue(limit=8, allocated=2), o.kai_queue("department", -1, 16, 11, parent="")
    quotas = Feed(o.kai_group("job", 2), *PAIR, *queues).only.quotas
    assert [(each.name, each.asked, each.left) for each in quotas] == [
        ("nvidia.com/gpu in KAI Queue team", 4, 6),
        ("nvidia.com/gpu in KAI Queue department", 4, 5),
    ]


def test_subgroups_that_nest_without_end_are_refused():
    chain = [{"name": str(n + 1), "parent": str(n) if n else None} for n in range(1000)]
    with pytest.raises(ValueError, match="over 8 deep"):
        read(o.kai_group("job", None, subGroups=chain))
