"""coscheduling and TensorFusion, which are plugins in a kube-scheduler of their own."""

import pytest

from tests.support import scheduler_objects as o
from tests.support.feed import Feed
from tests.support.scheduled_world import ScheduledWorld

GANG = [o.coscheduling_pod("job", index, 1) for index in range(2)]


def test_a_gang_gets_its_min_resources_although_its_pods_ask_less():
    group = o.coscheduling_group("job", 2, minResources={o.GPU: "5", "cpu": "200m"})
    assert ScheduledWorld(a=4, b=4).put(group, *GANG).drained().total() == 5


@pytest.mark.parametrize(
    "objects",
    [[o.coscheduling_group("job", 2, minResources={o.GPU: "2"}), *GANG], [o.fusion_pod("a", 2)]],
    ids=["coscheduling with minResources", "TensorFusion"],
)
def test_room_is_kept_for_a_scheduler_that_looks_again_only_after_five_minutes(objects):
    world = ScheduledWorld(a=2, b=2).put(*objects)
    cleared = world.drained()
    for _ in range(33):
        world.settle(after=10)
    assert (cleared.total(), world.lent(), len(world.drains)) == (2, 2, 2)
    world.settle(after=20)
    assert len(world.drains) == 4, "then other room is tried"


@pytest.mark.parametrize("node", ["a", "b"])
def test_a_worker_gets_a_node_that_tensorfusion_manages(node):
    world = ScheduledWorld({node: {"tensor-fusion.ai/node-selector-hash": "5d8f"}}, a=2, b=2)
    assert world.put(o.fusion_pod("worker")).drained() == {node: 2}


def test_a_worker_of_amd_cards_asks_for_those():
    [pod_set] = Feed(o.fusion_pod("a", 2, notes={"vendor": "AMD"})).only.pod_sets
    assert pod_set.shape.requests == {"cpu": 100, "pods": 1, "amd.com/gpu": 2}


def test_a_plain_pod_that_tensorfusion_schedules_gets_its_gpus_away_from_workers():
    world = ScheduledWorld({name: {"kubernetes.io/hostname": name} for name in "ab"}, a=4, b=4)
    world.put(o.fusion_pod("worker", nodeName="a")).settle()
    world.drains.clear()
    assert world.put(o.pod("plain", 3, schedulerName="tensor-fusion-scheduler")).drained() == {
        "b": 3
    }
