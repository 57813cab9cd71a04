import math
import random

import pytest

from gpupoold.api.priority_classes import PriorityClass
from gpupoold.api.records import Taint
from gpupoold.policy.state.sampling import miss_chance
from tests.policy.state.test_flaps import restarted
from tests.support.world import World

URGENT = PriorityClass("urgent", 1000, preempts=True)
PRODUCT = "nvidia.com/gpu.product"


def cluster(full, idle, *, gpus=1, priority=0, classes=(URGENT,), **pool):
    """Only the idle nodes are in the pool."""
    world = World()
    for each in classes:
        world.observe(None, each)
    for n in range(full):
        world.node(f"full-{n}", gpus).tenant(f"job-{n}", gpus, node=f"full-{n}", priority=priority)
    for n in range(idle):
        world.node(f"idle-{n}", gpus, labels={"lend": "yes"})
    return world.pool(nodeSelector={"lend": "yes"}, **pool).workload("chat", 999)


def setting(percentage):
    return {"preemption": {"cooldown": "0s", "minCandidateNodesPercentage": percentage}}


def safe(world):
    [found] = (each for each in world.statuses["pool"].conditions if each.type == "PreemptionSafe")
    return found.status == "True"


def test_the_chance_is_never_below_the_exact_one():
    pick = random.Random(0)
    for _ in range(200):
        evictable, idle = pick.randint(0, 3000), pick.randint(1, 40)
        sample = min(evictable + idle, max(100, (evictable + idle) // 10))
        exact = math.comb(evictable, sample) / math.comb(evictable + idle, sample)
        assert exact - 1e-12 <= miss_chance(evictable, idle, 10) <= (1 if exact else 0)


@pytest.mark.parametrize(
    ("options", "lent", "is_safe"),
    [
        pytest.param({"full": 199, "idle": 1}, 0, False, id="the last node of 200"),
        pytest.param({"full": 187, "idle": 13}, 0, False, id="the last 13"),
        pytest.param({"full": 186, "idle": 14}, 14, False, id="enough for any sample"),
        pytest.param({"full": 99, "idle": 1}, 1, True, id="the sample is every node"),
        pytest.param({"classes": ()}, 1, True, id="nobody could preempt"),
        pytest.param({"priority": 1000}, 1, True, id="every tenant has the highest class"),
        pytest.param({"classes": (), "priority": -5}, 0, False, id="below a pod with no class"),
        pytest.param({"classes": [PriorityClass("x", 9)]}, 1, True, id="it never preempts"),
        pytest.param(
            {"classes": [PriorityClass("system-node-critical", 2_000_001_000, True)]},
            1,
            True,
            id="only Kubernetes' own class",
        ),
        pytest.param(setting(100), 1, True, id="the scheduler takes no sample"),
    ],
)
def test_the_last_idle_nodes_are_not_lent_if_a_sample_could_miss_them(options, lent, is_safe):
    world = cluster(**{"full": 199, "idle": 1, **options}).settle()
    assert (world.lent(), safe(world)) == (lent, is_safe)


def test_borrowers_leave_as_idle_nodes_get_few_and_do_not_return_at_every_turn():
    world = cluster(186, 14).settle()
    world.node("idle-0", 1, labels={"lend": "yes"}, cordoned=True).settle()
    assert (world.lent(), len(world.drains)) == (0, 14)
    assert "minCandidateNodesPercentage" in world.statuses["pool"].nodes[1].message
    assert world.node("idle-0", 1, labels={"lend": "yes"}).settle().lent() == 0
    for n in range(5):
        world.remove(f"job-{n}")
    assert world.settle().lent() == 14


def test_a_node_that_is_not_ready_counts_as_idle_until_its_own_borrowers_must_leave():
    world = cluster(186, 14).settle().change("idle-0", ready=False)
    assert world.settle(after=1).lent() == 14
    assert world.settle(after=30).lent() == 0


def test_a_new_class_or_setting_takes_effect_with_no_other_change():
    world = cluster(199, 1, classes=()).settle()
    world.observe(None, URGENT)
    assert world.settle().lent() == 0
    world.pool("withholding", nodeSelector={"team": "x"}, workloads={"inference": False})
    assert world.pool(nodeSelector={"lend": "yes"}, **setting(100)).settle().lent() == 1


@pytest.mark.parametrize(
    ("spare", "lent"),
    [
        pytest.param({}, 1, id="tenants can go there"),
        pytest.param({"cordoned": True}, 0, id="cordoned"),
        pytest.param({"taints": (Taint("repair", "NoSchedule"),)}, 0, id="tainted"),
        pytest.param({"labels": {PRODUCT: "Tesla-T4"}}, 0, id="another card"),
    ],
)
def test_idle_nodes_outside_the_pool_count_if_the_same_tenants_could_use_them(spare, lent):
    world = cluster(180, 1)
    for n in range(20):
        world.node(f"spare-{n}", 1, **spare)
    assert world.settle().lent() == lent


def test_small_tenants_are_left_the_tightest_room_so_that_they_break_no_whole_node():
    world = cluster(150, 1, gpus=8)
    for n in range(30):
        for idle in (1, 4):
            name = f"{idle}-idle-{n}"
            world.node(name, 8, labels={"lend": "yes"})
            world.tenant(f"on-{name}", 8 - idle, node=name)
    world.settle()
    unlent = [note.name for note in world.statuses["pool"].nodes]
    assert unlent == ["1-idle-0", "4-idle-0", "idle-0"]
    assert world.lent() == 29 * 5


def with_idle_gpus(world, idle, nodes):
    for n in range(nodes):
        name = f"{idle}-idle-{n}"
        world.node(name, 8, labels={"lend": "yes"})
        for gpu in range(8 - idle):
            world.tenant(f"on-{name}-{gpu}", 1, node=name)
    return world


def test_each_size_of_pod_has_its_own_nodes_to_spare():
    """Whole nodes are short throughout, while those with one idle GPU waver about a threshold."""
    world = with_idle_gpus(cluster(169, 1, gpus=8), 1, 30).settle()
    for n in range(30):
        drains = []
        for _ in range(3):
            world.tenant("small", 1, node=f"1-idle-{n}").settle().remove("small").settle()
            drains.append(len(world.drains))
        assert drains[2] - drains[1] <= 2
        world.tenant(f"stays-{n}", 1, node=f"1-idle-{n}").settle()


def test_a_tenant_of_an_odd_size_that_comes_and_goes_costs_its_drains_once():
    world = with_idle_gpus(with_idle_gpus(cluster(170, 0, gpus=8), 3, 8), 2, 30)
    world.remove("job-0").tenant("job-0", 4, node="full-0").settle()
    drains = []
    for _ in range(3):
        world.tenant("odd", 3, node="full-0").settle().remove("odd").settle()
        drains.append(len(world.drains))
    assert drains[0] == drains[2] > 0


def test_an_operator_that_starts_during_a_nodes_fault_still_counts_that_node():
    world = cluster(186, 14).settle().change("idle-0", ready=False).settle()
    world = restarted(world)
    world.observe(None, URGENT)
    assert world.think() == []
    assert world.settle(after=30).lent() == 0


def test_nothing_is_kept_of_a_card_that_is_gone():
    world = cluster(1, 1).settle()
    kinds = set(world.core.observed.sampling._kinds)
    world.node("new", 1, labels={PRODUCT: "Tesla-T4"}).settle().remove("new").settle()
    assert set(world.core.observed.sampling._kinds) == kinds


def test_a_whole_node_that_passes_to_a_waiting_job_costs_no_drain():
    world = with_idle_gpus(cluster(150, 0, gpus=8), 1, 30).settle()
    world.tenant("next", 8).settle().remove("job-0").settle().bind("next", "full-0")
    assert world.settle().drains == []
    world.tenant("gives-up", 8).settle().remove("job-1").settle().remove("gives-up")
    assert len(world.settle().drains) == 1
