"""Which nodes a pool selects, and which pool gets a node that several select."""

import pytest

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Node
from gpupoold.api.schema.convert import unstructure
from gpupoold.kube.wire import Meta
from gpupoold.objects.resources import CustomObject, read_pool
from gpupoold.policy.actions import NodesLost
from gpupoold.policy.report.explain import explain_node
from gpupoold.policy.report.overview import pool_facts
from gpupoold.policy.state.selection import PRODUCT
from tests.support.world import World

NO = {"workloads": {"inference": False}}
VISION = {"nodeSelector": {"team": "vision"}}
MIG = "nvidia.com/mig-3g.40gb"
H100 = {PRODUCT: "NVIDIA-H100-80GB-HBM3"}
AMD_PRODUCT = "amd.com/gpu.product-name"
MI300X = {AMD_PRODUCT: "AMD_Instinct_MI300X_OAM"}
GKE_L4 = {"cloud.google.com/gke-accelerator": "nvidia-l4"}


def expression(key, operator, *values):
    return {"nodeExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


def shared_cluster():
    """A catch-all pool that is older than any other, and has lent both nodes."""
    world = World(other=2).node("ours", 4, labels={"team": "vision"})
    return world.pool("all").change("all", created=-1).workload("chat", 8).settle()


def with_slices(world):
    return world.change("ours", allocatable={**world.nodes["other"].allocatable, MIG: 4})


def nodes_owned(world, pool):
    (said,) = (each for each in world.statuses[pool].conditions if each.type == "NodesOwned")
    return "" if said.status == "True" else said.message


def verdicts(world, node):
    facts = explain_node(world.view(), world.nodes[node])
    return {each["name"]: each["verdict"] for each in facts["pools"]}


@pytest.mark.parametrize(
    ("asked", "labels", "verdict"),
    [
        (("team", "In", "nlp", "vision"), {"team": "vision"}, None),
        (
            ("team", "In", "nlp", "ads"),
            {"team": "vision"},
            "team In nlp,ads, and it has team=vision",
        ),
        (("team", "In", ""), {}, "team In, and it has no such label"),
        (("team", "NotIn", "vision"), {"team": "nlp"}, None),
        (("team", "NotIn", "vision"), {}, None),
        (("team", "NotIn", "ads"), {"team": "ads"}, "team NotIn ads, and it has team=ads"),
        (("team", "Exists"), {"team": ""}, None),
        (("team", "Exists"), {}, "team Exists, and it has no such label"),
        (("team", "DoesNotExist"), {}, None),
        (("team", "DoesNotExist"), {"team": ""}, "team DoesNotExist, and it has team="),
        ((PRODUCT, "In", "A100", "H100"), H100, None),
        ((PRODUCT, "NotIn", "H10"), H100, None),
        ((PRODUCT, "NotIn", "H100"), H100, f"NotIn H100, and it has {PRODUCT}={H100[PRODUCT]}"),
        ((PRODUCT, "NotIn", "L4"), GKE_L4, f"NotIn L4, and it has {PRODUCT}=NVIDIA-L4"),
        ((AMD_PRODUCT, "In", "MI300X"), MI300X, None),
        ((AMD_PRODUCT, "NotIn", "MI300X"), MI300X, "=AMD_Instinct_MI300X_OAM"),
        ((AMD_PRODUCT, "In", "H100"), H100, "In H100, and it has no such label"),
        ((PRODUCT, "Exists"), GKE_L4, None),
        ((PRODUCT, "Exists"), {}, "Exists, and it has no such label"),
    ],
)
def test_an_expression_selects_or_explain_says_why_not(asked, labels, verdict):
    world = World().node("a", 2, labels=labels).pool(**expression(*asked)).workload("chat", 2)
    assert world.settle().lent() == (0 if verdict else 2)
    if verdict:
        said = verdicts(world, "a")["pool"]
        assert said.startswith("spec.nodeExpressions asks for ") and said.endswith(verdict)


def test_a_node_must_meet_both_the_selector_and_the_expressions():
    world = shared_cluster().node("spot", 2, labels={"team": "vision", "spot": "true"})
    world.pool("all", **VISION, **expression("spot", "DoesNotExist"))
    assert set(world.view().pools["all"].nodes) == {"ours"}


@pytest.mark.parametrize(("operator", "listed"), [("In", True), ("NotIn", False)])
def test_a_node_with_no_gpu_is_listed_only_if_it_is_named(operator, listed):
    world = World().pool(**expression("zone", operator, "a" if listed else "b"))
    world.observe(None, Node("cpu", {"cpu": 1000}, {"zone": "a"}))
    assert ("cpu" in world.view().pools["pool"].nodes) is listed


def test_a_higher_pool_withholds_its_nodes_from_an_older_one_until_it_is_deleted():
    world = shared_cluster().pool("vision", precedence=1, **VISION, **NO)
    assert world.think() == [DrainReason.NODE_UNAVAILABLE] * 4
    assert (world.settle().lent("ours"), world.lent("other")) == (0, 2)
    lost = "1 of the selected nodes belong to pool vision, of higher precedence"
    assert (nodes_owned(world, "all"), nodes_owned(world, "vision")) == (lost, "")
    assert pool_facts(world.view().pools["all"])["overlap"] == lost
    assert verdicts(world, "ours")["all"] == "it belongs to pool vision, of higher precedence"
    assert world.remove("vision").settle().lent("ours") == 4
    assert nodes_owned(world, "all") == ""


def test_at_the_same_precedence_the_older_pool_wins_and_the_other_says_so():
    world = shared_cluster().pool("a-vision", **VISION, **NO).settle()
    assert world.lent("ours") == 4
    assert nodes_owned(world, "a-vision") == "1 of the selected nodes belong to the older pool all"
    assert world.pool("all", precedence=-1).settle().lent("ours") == 0


@pytest.mark.parametrize("selects", [VISION, expression("team", "NotIn", "nlp"), {}])
def test_a_higher_pool_withholds_a_node_whatever_its_cards_are_offered_as(selects):
    world = shared_cluster().pool("vision", precedence=1, resourceName=MIG, **selects, **NO)
    assert world.settle().lent("ours") == 0


def test_a_higher_catch_all_leaves_the_nodes_that_have_none_of_its_resource():
    world = with_slices(shared_cluster()).pool("slices", precedence=1, resourceName=MIG).settle()
    assert set(world.view().pools["all"].nodes) == {"other"}


def test_equal_pools_of_two_resources_share_a_node_and_one_that_withholds_is_told():
    world = with_slices(shared_cluster()).pool("slices", resourceName=MIG).settle()
    assert all("ours" in pool.nodes for pool in world.view().pools.values())
    assert (nodes_owned(world, "all"), nodes_owned(world, "slices")) == ("", "")
    world.pool("slices", resourceName=MIG, **NO).settle()
    assert nodes_owned(world, "slices").endswith("pool all too, which lends nvidia.com/gpu")


@pytest.mark.parametrize(
    ("fault", "lent"),
    [
        ({"schedule": {"timezone": "Mars/Base"}}, (0, 2)),
        ({"ofALaterRelease": 1}, (0, 2)),
        ({"nodeSelector": {"team": 7}}, (4, 2)),
        (expression("team", "Gt", "1"), (4, 2)),
    ],
)
def test_an_invalid_pool_keeps_its_nodes_if_it_can_be_told_which_they_are(fault, lent):
    world, spec = shared_cluster(), {"precedence": 1, **VISION, **fault}
    world.observe(None, read_pool(CustomObject(Meta("vision", "ours", "vision"), spec)))
    assert (world.settle().lent("ours"), world.lent("other")) == lent
    assert world.statuses["vision"].phase == "Invalid"
    assert nodes_owned(world, "vision").endswith("while this one is invalid") is bool(lent[0])


def test_each_change_in_the_nodes_lost_is_announced_once_by_whichever_process_leads():
    def news():
        step = world.watches().lend()
        return [(a.pool.name, a.message[0]) for a in step.actions if isinstance(a, NodesLost)]

    world = shared_cluster().pool("vision", precedence=1, **VISION, **NO)
    assert (news(), news()) == ([("all", "1")], [])
    world.change("all", status=unstructure(world.statuses["all"])).core.stand_by()
    world.act(world.core.take_over(world.now))
    assert news() == []
    world.node("more", 2, labels={"team": "vision"})
    assert (news(), news()) == ([("all", "2")], [])
