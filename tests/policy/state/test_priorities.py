import pytest

from gpupoold.api.priority_classes import BESIDE_TENANT, LOWEST, PRIORITY_CLASSES
from tests.support.world import World


def classes(world):
    return {s.node: s.priority_class.name for s in world.starts if s.name in world.ledger.live}


def condition(world, kind):
    [found] = (each for each in world.statuses["pool"].conditions if each.type == kind)
    return found


def test_a_borrower_beside_a_tenant_ranks_lower_and_leaves_first_though_it_is_older():
    world = World(used=2).tenant("first", 1, node="used").pool().workload("chat", 9).settle()
    world.node("whole", 2).settle(after=60)
    assert classes(world) == {"used": "gpupoold-medium-beside-tenant", "whole": "gpupoold-medium"}
    world.tenant("small", 1).think()
    assert [drain.borrower.node for drain in world.drains] == ["used"]


def test_qos_still_outranks_that():
    world = World(used=2).tenant("first", 1, node="used").pool()
    world.workload("chat", 1, qos="high").settle().node("whole", 1).workload("batch", 1).settle()
    world.tenant("small", 1).think()
    assert [drain.borrower.workload for drain in world.drains] == ["batch"]


def test_the_classes_of_the_first_release_are_enough_to_lend():
    world = World(a=2).tenant("first", 1, node="a")
    for each in (*BESIDE_TENANT.values(), LOWEST):
        world.observe(each, None)
    assert classes(world.pool().workload("chat", 1).settle()) == {"a": "gpupoold-medium"}


@pytest.mark.parametrize(
    ("priority", "expected", "drains"),
    [
        (-1_000_000_000, "gpupoold-medium", 0),
        (-1_000_000_299, "gpupoold-medium", 0),
        (-1_000_000_300, "gpupoold-lowest", 1),
        (-(2**31) + 1, "gpupoold-lowest", 1),
    ],
)
def test_borrowers_go_below_the_lowest_tenant_once(priority, expected, drains):
    world = World(a=1).pool().workload("chat", 1).settle().node("b", 1)
    world.tenant("scavenger", 1, node="b", priority=priority).think()
    assert condition(world, "PreemptionSafe").status == str(not drains)
    world.settle()
    assert condition(world, "PreemptionSafe").status == "True"
    world.remove("scavenger").settle().tenant("next", 1, node="b", priority=priority).settle()
    assert (classes(world), len(world.drains)) == ({"a": expected}, drains)


@pytest.mark.parametrize(
    ("priority", "installed", "advice"),
    [(-(2**31), True, "raise its PriorityClass"), (-2_000_000_000, False, "gpupoold manifests")],
)
def test_nothing_is_lent_while_no_borrower_can_be_below_a_tenant(priority, installed, advice):
    world = World(a=1).pool().workload("chat", 1).settle().node("b", 1)
    if not installed:
        world.observe(LOWEST, None)
    world.tenant("scavenger", 1, node="b", priority=priority).settle()
    assert world.lent() == 0
    for kind in ("Ready", "Lending", "PreemptionSafe"):
        found = condition(world, kind)
        assert (found.status, found.reason) == ("False", "TenantPriority")
        assert advice in found.message
    assert world.remove("scavenger").settle().lent() == 1


@pytest.mark.parametrize(
    "tenant",
    [
        pytest.param({"gpus": 1, "ranks_as_borrower": True}, id="it took one of our classes"),
        pytest.param({"gpus": 0, "requests": {"made.up/device": 1}}, id="it holds no GPU"),
    ],
)
def test_no_pod_can_stop_all_lending_with_what_any_user_may_write(tenant):
    world = World(a=1).pool().workload("chat", 1).settle().node("b", 1)
    world.tenant("odd", node="b", priority=LOWEST.value, **tenant).settle()
    assert (world.lent(), world.drains) == (1, [])
    assert not world.remove("odd").ledger.priorities


def test_a_tenant_that_took_one_of_our_classes_is_not_called_safe():
    world = World(a=1, b=1).pool().workload("chat", 1)
    world.tenant("odd", 1, node="b", priority=LOWEST.value, ranks_as_borrower=True).settle()
    assert condition(world, "PreemptionSafe").reason == "TenantPriority"
    assert condition(world.remove("odd").settle(), "PreemptionSafe").status == "True"


def test_a_tenant_counts_once_a_pool_lends_its_kind_of_gpu():
    world = World(a=1, b=0).pool().workload("chat", 1)
    world.tenant("low", 0, node="b", requests={"amd.com/gpu": 1}, priority=-2_000_000_000).settle()
    assert classes(world) == {"a": "gpupoold-medium"}
    assert classes(world.pool("amd", resourceName="amd.com/gpu").settle()) == {"a": LOWEST.name}


def test_classes_that_were_made_anew_while_the_watch_was_down_are_not_missing():
    world = World(a=1).pool().workload("chat", 1)
    for each in PRIORITY_CLASSES:  # a list shows the new object before the old one is missed
        world.observe(None, each)
        world.observe(each, None)
    assert world.settle().lent() == 1
