"""Faults of nodes that pass drain nothing, those that last do, and none delays a reclaim."""

import attrs
import pytest

from gpupoold.api.names import LEND_LABEL, NVIDIA_GPU, Connection, DrainReason
from gpupoold.api.records import Shape, Taint, Toleration
from gpupoold.api.schema.convert import unstructure
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.report.explain import explain_node
from gpupoold.policy.report.sync_report import sync_report
from gpupoold.policy.specs.allowlist import Allowlist
from tests.support.world import World

PRODUCT = "nvidia.com/gpu.product"
LABELS = {PRODUCT: "NVIDIA-H100-80GB-HBM3", "team": "vision"}
SELECTED = {"nodeSelector": {PRODUCT: "H100", "team": "vision"}}
ROOM = {"cpu": 128_000, "memory": 2 << 40, "pods": 110}
UNREACHABLE = tuple(Taint("node.kubernetes.io/unreachable", e) for e in ("NoSchedule", "NoExecute"))
NO_NETWORK = (Taint("node.kubernetes.io/network-unavailable", "NoSchedule"),)
NO_DEVICE = (
    "UnexpectedAdmissionError: Pod was rejected: Allocate failed due to no healthy devices"
    " present; cannot allocate unhealthy devices nvidia.com/gpu, which is unexpected"
)
FAULTS = {
    "plugin": {"allocatable": ROOM},
    "cards": {"allocatable": ROOM | {NVIDIA_GPU: 1}},
    "not ready": {"ready": False},
    "unreachable": {"ready": False, "taints": UNREACHABLE},
    "network": {"pressure": "NetworkUnavailable", "taints": NO_NETWORK},
    "cni": {"taints": (Taint("node.cilium.io/agent-not-ready", "NoSchedule"),)},
    "labels": {"labels": {"team": "vision"}},
    "pressure": {"pressure": "DiskPressure"},
}
PASSING = [name for name in FAULTS if name != "pressure"]
CAPACITIES = [{}, {"maxUtilizationPct": 50}, {"reserveGPUs": 4}]


def cluster(replicas=4, **pool):
    """Two nodes of four GPUs, of which `a` is lent first."""
    world = mend(World(), "a").pool().workload("chat", replicas).settle().as_released()
    return mend(world, "b").pool(**{**SELECTED, **pool}).settle()


def harm(world, node, fault):
    return world.change(node, **FAULTS[fault])


def mend(world, node):
    return world.node(node, 4, labels=LABELS)


def patience(fault):
    return 150 if fault == "labels" else 30


def note(world, node):
    return next((n for n in world.statuses["pool"].nodes if n.name == node), None)


def restarted(world, *, edit=0):
    """A new process, which has only the cluster's objects."""
    new = World()
    new.now = world.now
    pool = world.pools["pool"]
    status = unstructure(world.statuses["pool"])
    pools = {"pool": attrs.evolve(pool, status=status, generation=pool.generation + edit)}
    new.nodes, new.pools, new.workloads = dict(world.nodes), pools, dict(world.workloads)
    for records in (new.nodes, new.pools, new.workloads, world.tenants, world.ledger.live):
        for record in records.values():
            new.observe(None, record)
    return new


@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("node", "ab")
@pytest.mark.parametrize("fault", PASSING)
def test_a_fault_that_passes_drains_nothing_on_any_node(fault, node, capacity):
    world = cluster(capacity=capacity)
    for _ in range(5):
        harm(world, node, fault).settle()
        mend(world.settle(after=2), node).settle().settle(after=5)
    assert (world.settle(after=3600).drains, len(world.starts)) == ([], 4)


@pytest.mark.parametrize("pool", [{"nodeSelector": {}}, SELECTED])
@pytest.mark.parametrize("fault", ["plugin", "cards", "unreachable", "network", "cni"])
def test_a_fault_that_lasts_drains_after_a_short_wait(fault, pool):
    world = harm(cluster(**pool), "a", fault)
    assert world.think() == world.think(after=29) == []
    assert world.core.next_plan <= 30
    assert len(world.think(after=1)) == (3 if fault == "cards" else 4)
    assert world.settle().lent() == 4


def test_labels_get_longer_since_they_are_written_once_a_minute():
    world = harm(cluster(), "a", "labels")
    assert world.think() == world.think(after=149) == []
    assert world.think(after=1) == [DrainReason.NODE_UNAVAILABLE] * 4


@pytest.mark.parametrize("capacity", CAPACITIES[1:])
def test_the_limit_falls_once_another_nodes_gpus_are_lost_for_good(capacity):
    world = harm(cluster(capacity=capacity), "b", "plugin")
    assert world.think() == []
    assert set(world.think(after=30)) == {DrainReason.OVER_CAPACITY}


def test_a_node_that_is_mostly_down_is_left_though_no_one_fault_lasts():
    world = cluster()
    mend(harm(world, "a", "not ready").settle().settle(after=20), "a").settle(after=1)
    assert harm(world, "a", "not ready").think(after=10) == []
    assert len(world.think(after=1)) == 4


@pytest.mark.parametrize("fault", PASSING)
@pytest.mark.parametrize(
    "act",
    [
        lambda w: w.change("a", cordoned=True),
        lambda w: w.change("a", labels=w.nodes["a"].labels | {LEND_LABEL: "false"}),
        lambda w: w.change("a", labels={PRODUCT: LABELS[PRODUCT]}),
        lambda w: w.change("a", labels=LABELS | {PRODUCT: "NVIDIA-L4"}),
        lambda w: w.change("a", labels=LABELS | {"nvidia.com/gpu-driver-upgrade-state": "x"}),
        lambda w: w.change("a", taints=(Taint("karpenter.sh/disrupted", "NoSchedule"),)),
        lambda w: w.change("a", taints=(Taint("node.kubernetes.io/out-of-service", "NoExecute"),)),
        lambda w: w.change("a", pressure="MemoryPressure"),
        lambda w: w.pool(nodeSelector={"team": "speech"}),
        lambda w: w.pool(**SELECTED, capacity={"maxUtilizationPct": 1}),
        lambda w: w.remove("a"),
    ],
)
def test_a_deliberate_act_or_pressure_drains_at_once_during_a_fault(fault, act):
    world = harm(cluster(), "a", fault).settle()
    assert len(act(world).think()) == 4


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_started_on_a_node_during_its_fault(fault):
    world = harm(cluster(0), "a", fault).workload("chat", 8).settle()
    assert (world.lent("a"), world.lent("b")) == (0, 4)


@pytest.mark.parametrize(("capacity", "lent"), list(zip(CAPACITIES, (4, 2, 0), strict=True)))
def test_a_start_elsewhere_does_not_count_on_gpus_that_are_in_doubt(capacity, lent):
    world = harm(cluster(0, capacity=capacity), "a", "plugin").workload("chat", 4).settle()
    assert world.lent() == lent
    assert world.settle(after=30).drains == []


def test_nor_is_anyone_displaced_for_a_start_that_only_waits_for_that():
    world = mend(cluster(capacity={"reserveGPUs": 4}), "c")
    harm(world, "b", "plugin").workload("urgent", 1, qos="high").settle()
    mend(world, "b").settle(after=2)
    assert (world.drains, world.lent(workload="urgent")) == ([], 1)


def test_a_shared_node_is_not_lent_while_the_labels_that_say_so_are_gone():
    world = World().node("a", 4, labels={"nvidia.com/gpu.replicas": "4"}).pool()
    assert world.workload("chat", 4).change("a", labels={}).settle().settle(after=70).lent() == 0


def test_another_plugins_restart_is_no_fault():
    world = World(a=4).pool()
    gpus = world.nodes["a"].allocatable
    world.change("a", allocatable=gpus | {"rdma/hca": 1}).change("a", allocatable=gpus)
    assert world.workload("chat", 4).settle().lent() == 4


@pytest.mark.parametrize("fault", PASSING)
def test_a_hub_is_offered_as_much_as_runs(fault):
    world = cluster(0, capacity={"maxUtilizationPct": 50})
    entry = {"name": "chat", "model": "chat", "replicas": 4, "gpuModel": "H100"}
    world.core.observe_sync(
        SyncState(("*",), Allowlist(("*",)).judge([entry]), Connection.CONNECTED)
    )

    def report():
        [pool], workloads = sync_report(world.settle().view(), ())
        return pool.capacity, set(pool.nodes), pool.running, pool.draining, workloads

    before = report()
    assert before[0] == world.lent() == 4
    harm(world, "a", fault)
    assert report() == before


def test_pods_that_were_marked_unready_with_their_node_get_time_to_be_reported_again():
    world = harm(cluster(), "a", "unreachable")
    first, *others = world.ledger.live
    for name in (first, *others):
        world.update(name, ready=False)
    assert world.think(after=25) == mend(world, "a").think() == world.think(after=14) == []
    for name in others:
        world.update(name, ready=True)
    assert world.think(after=1) == [DrainReason.UNHEALTHY]


@pytest.mark.parametrize(
    ("fault", "refusal"),
    [
        ("plugin", {"unschedulable": True, "error": "Insufficient nvidia.com/gpu"}),
        ("not ready", {"unschedulable": True, "error": "untolerated taint"}),
        ("plugin", {"bound": True, "failed": True, "error": "OutOfnvidia.com/gpu"}),
        (None, {"bound": True, "failed": True, "error": NO_DEVICE}),
    ],
)
def test_a_borrower_that_its_node_refuses_is_no_failure_of_its_workload(fault, refusal):
    world = cluster(0).workload("chat", 1)
    world.think()
    if fault:
        harm(world, "a", fault)
    world.update(world.starts[0].name, **refusal)
    assert world.think() == [DrainReason.NODE_UNAVAILABLE]
    assert [start.node for start in world.starts] == ["a", "b"]
    assert not world.core.observed.health.errors


@pytest.mark.parametrize("lasts", [2, 600])
@pytest.mark.parametrize("fault", ["pressure", "plugin", "unreachable", "network"])
def test_a_node_must_have_been_well_for_a_while(fault, lasts):
    world = harm(cluster(0), "a", fault).workload("chat", 8).settle().settle(after=lasts)
    assert mend(world, "a").settle().settle(after=59).lent("a") == 0
    assert note(world, "a").reason == "Recovering"
    assert note(world, "a").message.endswith("once it has been well for 1m")
    lending = next(c for c in world.statuses["pool"].conditions if c.type == "Lending")
    assert lending.reason == "NodesRecovering"
    assert world.settle(after=1).lent("a") == 4


def test_the_wait_doubles_while_a_fault_recurs_until_the_node_has_long_been_well():
    world, waits = cluster(8), []
    for well_for in (0, 0, 0, 0, 0, 0, 0, 3600):
        harm(world.settle(after=well_for), "a", "pressure").settle()
        cleared = mend(world, "a").settle().now
        while not world.lent("a"):
            world.settle(after=60)
        waits.append((world.now - cleared) / 60)
    assert waits == [1, 2, 4, 8, 16, 32, 32, 1]


def test_a_burst_of_flaps_is_one_fault():
    world = cluster(0)
    for _ in range(5):
        mend(harm(world.settle(after=1), "a", "not ready"), "a")
    assert world.workload("chat", 8).settle(after=60).lent() == 8


def test_a_node_that_has_just_joined_need_not_wait():
    world = cluster(12).node("c", 0, ready=False, labels=LABELS).settle()
    assert mend(world, "c").settle().lent("c") == 4


@pytest.mark.parametrize("fault", PASSING)
def test_explain_says_what_only_the_operator_remembers(fault):
    world = harm(cluster(), "a", fault).settle()
    assert (
        "its borrowers stay" in explain_node(restarted(world).view(), world.nodes["a"])["summary"]
    )
    if fault != "labels":
        view = restarted(mend(world, "a").settle()).view()
        assert "well for 1m" in explain_node(view, world.nodes["a"])["summary"]


@pytest.mark.parametrize("fault", PASSING)
def test_a_tenant_that_comes_during_a_fault_gets_its_drain_at_once(fault):
    world = harm(cluster(8), "a", fault).settle()
    assert world.tenant("job", 4).think() == [DrainReason.TENANT_RECLAIM] * 4


@pytest.mark.parametrize("fault", PASSING)
def test_and_on_that_node_as_soon_as_it_could_run_there(fault):
    world = harm(cluster().remove("b"), "a", fault).settle().tenant("job", 4)
    during = world.think()
    assert during + mend(world, "a").think() == [DrainReason.TENANT_RECLAIM] * 4
    assert bool(during) == (fault == "labels")


@pytest.mark.parametrize("fault", ["cards", "unreachable", "network", "cni"])
def test_which_is_at_once_if_the_fault_is_nothing_to_it(fault):
    world = harm(cluster().remove("b"), "a", fault).settle().tenant("job", 1)
    world.change("job", shape=Shape({NVIDIA_GPU: 1}, tolerations=(Toleration(operator="Exists"),)))
    assert DrainReason.TENANT_RECLAIM in world.think()


@pytest.mark.parametrize("fault", PASSING)
def test_a_tenant_that_is_bound_over_a_borrowers_room_does_not_wait(fault):
    world = harm(cluster(), "a", fault).settle()
    assert len(world.tenant("job", 1, node="a").think()) == (4 if fault == "cards" else 1)


def test_nor_over_the_last_good_card():
    world = harm(cluster(1), "a", "cards").settle()
    assert world.tenant("job", 1, node="a").think() == [DrainReason.OVER_CAPACITY]


@pytest.mark.parametrize("fault", PASSING)
def test_a_standby_that_takes_over_goes_on_with_the_same_wait(fault):
    world = cluster().settle(after=1000)
    world.core.stand_by()
    harm(world, "a", fault).now += patience(fault) - 1
    world.act(world.core.take_over(world.now))
    assert world.think() == []
    assert world.think(after=1)


@pytest.mark.parametrize("noticed", [False, True], ids=["while down", "before"])
@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("node", "ab")
@pytest.mark.parametrize("fault", ["plugin", "labels"])
def test_an_operator_that_starts_during_a_fault_drains_nothing(fault, node, capacity, noticed):
    world = harm(cluster(capacity=capacity), node, fault)
    world = restarted(world.settle() if noticed else world).settle()
    assert mend(world.settle(after=2), node).settle().settle(after=600).drains == []


@pytest.mark.parametrize("asked", [{"operator": "Exists"}, {"operator": "In", "values": ["H100"]}])
def test_nor_if_its_pool_selects_by_an_expression(asked):
    world = cluster(nodeSelector={}, nodeExpressions=[{"key": PRODUCT, **asked}])
    assert restarted(harm(world, "a", "labels")).think() == []


@pytest.mark.parametrize("fault", ["plugin", "unreachable", "labels"])
def test_unless_the_fault_lasts(fault):
    world = restarted(harm(cluster(), "a", fault))
    assert world.think() == world.think(after=patience(fault) - 1) == []
    assert len(world.think(after=1)) == 4


def test_or_the_gpus_that_an_earlier_leader_counted_stay_away():
    world = restarted(cluster(capacity={"maxUtilizationPct": 50}).remove("b"))
    assert world.think() == world.think(after=149) == []
    assert world.think(after=1) == [DrainReason.OVER_CAPACITY] * 2


def test_or_the_pool_was_edited_meanwhile():
    world = cluster().pool(nodeSelector={"nvidia.com/gpu.family": "ampere"})
    assert len(restarted(world, edit=1).think()) == 4


@pytest.mark.parametrize("noticed", [False, True], ids=["while down", "before"])
def test_a_restart_does_not_cut_short_the_wait_after_a_fault(noticed):
    world = mend(harm(cluster(8), "a", "pressure").settle(), "a")
    world = restarted(world.settle() if noticed else world)
    assert world.settle(after=59).lent("a") == 0
    assert world.settle(after=1).lent("a") == 4
