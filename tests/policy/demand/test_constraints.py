"""Where each scheduler's objects say that a job may go."""

import pytest

from gpupoold.api.records import Node, Taint
from tests.support import kueue_objects as k
from tests.support import scheduler_objects as o
from tests.support.feed import Feed
from tests.support.ledgers import admits
from tests.support.scheduled_world import ScheduledWorld


@pytest.mark.parametrize(
    "objects",
    [
        [k.kueue_workload("job", 2, o.pod_spec(8), required="rack")],
        [o.native_group("job", 2, "rack"), o.native_pod("job", 0, 8), o.native_pod("job", 1, 8)],
        [
            o.kai_group("job", 2, **o.kai_level("rack")),
            o.kai_pod("job", 0, 8),
            o.kai_pod("job", 1, 8),
        ],
    ],
    ids=["Kueue", "Kubernetes", "KAI"],
)
def test_a_required_topology_keeps_a_gang_together(objects):
    assert [pod_set.topology.key for pod_set in Feed(*objects).only.pod_sets] == ["rack"]


@pytest.mark.parametrize(("pods", "expected"), [(2, {"b": 2}), (3, {"b": 1})])
def test_pods_beyond_the_minimum_stay_in_its_domain(pods, expected):
    racks = {"a": {"rack": "1"}, "b": {"rack": "2"}, "c": {"rack": "3"}, "own": {"rack": "2"}}
    world = ScheduledWorld(racks, a=4, b=2, c=4, own=0).put(o.native_group("job", 1, "rack"))
    further = (o.native_pod("job", index + 1, 1) for index in range(pods))
    assert world.put(o.native_pod("job", 0, 0, nodeName="own"), *further).drained() == expected


def test_a_member_that_is_bound_has_chosen_the_domain():
    bound = o.native_pod("job", 0, 8, nodeName="n")
    [pod_set] = Feed(
        o.native_group("job", 2, "rack"), bound, o.native_pod("job", 1, 8)
    ).only.pod_sets
    assert pod_set.topology.node == "n"


def test_kueue_pod_sets_share_a_domain_only_if_they_are_grouped():
    workload = k.kueue_workload("job", 1, o.pod_spec(8), required="rack")
    [main] = workload["spec"]["podSets"]
    grouped = {"topologyRequest": {"required": "rack", "podSetGroupName": "pair"}}
    workload["spec"]["podSets"] += [
        main | {"name": "leader"} | grouped,
        main | {"name": "worker"} | grouped,
        main | {"name": "launcher", "topologyRequest": {}},
    ]
    alone, leader, worker, launcher = (each.topology for each in Feed(workload).only.pod_sets)
    assert (leader == worker, leader == alone, launcher) == (True, False, None)


def lets_on(feed, labels, *taints):
    [pod_set] = feed.only.pod_sets
    node = Node("n", {}, labels, taints=tuple(Taint(key, "NoSchedule") for key in taints))
    return admits(node, pod_set.shape)


def test_a_queued_kueue_job_goes_where_a_flavor_with_quota_would_send_it():
    reserved = [{"key": "reserved", "operator": "Exists"}]
    feed = Feed(
        k.kueue_workload(
            "job", 2, o.pod_spec(8, tolerations=[]), message=f"{k.NO_QUOTA}, {k.NO_ROOM}"
        ),
        k.kueue_flavor("h100", {"card": "h100"}),
        k.kueue_flavor("a100", {"card": "a100"}, tolerations=reserved),
        k.kueue_flavor("l4", {"card": "l4"}, topology="zones"),
    )
    assert lets_on(feed, {"card": "a100"}, "reserved", o.GPU)
    assert not lets_on(feed, {"card": "a100"}, "broken")
    assert not lets_on(feed, {"card": "h100"})
    assert not lets_on(feed, {"card": "l4"})


def test_a_tensorfusion_pod_needs_a_whole_node_of_its_model_and_memory():
    feed = Feed(o.fusion_pod("a", notes={"gpu-model": "NVIDIA L4", "vram-request": "20Gi"}))
    [pod_set] = feed.only.pod_sets
    assert pod_set.whole_node
    assert pod_set.shape.requests == {"cpu": 100, "pods": 1, o.GPU: 1}
    card = {"nvidia.com/gpu.product": "NVIDIA-L4", "nvidia.com/gpu.memory": "20480"}
    assert lets_on(feed, card)
    assert lets_on(feed, {})
    assert not lets_on(feed, card | {"nvidia.com/gpu.memory": "20479"})
    assert not lets_on(feed, card | {"nvidia.com/gpu.product": "NVIDIA-L40S"})
