import pytest

from gpupoold.api.names import LEND_LABEL, Connection, DrainReason
from gpupoold.api.records import Shape, Taint
from gpupoold.api.resources.pool import Pause
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.lending.limits import LONGEST_SLEEP
from gpupoold.policy.specs.allowlist import Allowlist
from tests.support.world import World

UNTIL_ONE = {"mode": "scheduled", "windows": [{"days": ["mon"], "start": "09:00", "end": "13:00"}]}


@pytest.mark.parametrize(
    ("change", "reason", "count"),
    [
        (lambda w: w.remove("pool"), DrainReason.POOL_REMOVED, 4),
        (lambda w: w.change("pool", pause=Pause()), DrainReason.INFERENCE_DISABLED, 4),
        (lambda w: w.pool(workloads={}), DrainReason.INFERENCE_DISABLED, 4),
        (lambda w: w.pool(capacity={"maxGPUs": 3}), DrainReason.OVER_CAPACITY, 1),
        (lambda w: w.pool(capacity={"maxUtilizationPct": 74}), DrainReason.OVER_CAPACITY, 2),
        (lambda w: w.pool(capacity={"reserveGPUs": 3}), DrainReason.OVER_CAPACITY, 3),
        (lambda w: w.pool(nodeSelector={"zone": "far"}), DrainReason.NODE_UNAVAILABLE, 4),
        (lambda w: w.node("a", 4, cordoned=True), DrainReason.NODE_UNAVAILABLE, 4),
        (lambda w: w.node("a", 4, labels={LEND_LABEL: "false"}), DrainReason.NODE_UNAVAILABLE, 4),
        (
            lambda w: w.node("a", 4, taints=(Taint("x", "NoSchedule"),)),
            DrainReason.NODE_UNAVAILABLE,
            4,
        ),
        (lambda w: w.node("a", 4, taints=(Taint("nvidia.com/gpu", "NoSchedule", "y"),)), None, 0),
        (lambda w: w.workload("chat", 1), DrainReason.SCALE_DOWN, 3),
        (lambda w: w.remove("chat"), DrainReason.SCALE_DOWN, 4),
        (lambda w: w.pool(preemption={"gracePeriod": "5s"}), DrainReason.SPEC_CHANGED, 1),
        (lambda w: w.pool(schedule=UNTIL_ONE), DrainReason.SPEC_CHANGED, 1),
    ],
)
def test_a_change_drains_exactly_what_it_must(change, reason, count):
    world = World(a=4).pool().workload("chat", 4).settle()
    change(world)
    assert world.think() == [reason] * count
    assert world.think() == []


@pytest.mark.parametrize("limit", ["cap", "replicas"])
@pytest.mark.parametrize("unseen", range(3))
def test_a_start_that_may_have_failed_is_given_up_before_a_borrower_that_exists(limit, unseen):
    world = World(a=3).pool().workload("chat", 3)
    world.think()
    names = list(world.ledger.live)
    for name in names[:unseen] + names[unseen + 1 :]:
        world.update(name, bound=True)
    world.pool(capacity={"maxGPUs": 2}) if limit == "cap" else world.workload("chat", 2)
    world.think()
    assert list(world.ledger.drains) == [names[unseen]]


def test_the_reserve_is_made_whole_after_a_tenant_takes_it():
    world = World(a=4).pool(capacity={"reserveGPUs": 1}).workload("chat", 4).settle()
    world.tenant("job", 1, node="a")
    assert world.think() == [DrainReason.OVER_CAPACITY]


def test_a_tenant_that_a_relist_has_yet_to_find_gone_costs_no_drain():
    world = World(a=8).pool().workload("chat", 4)
    world.tenant("gone", 4, node="a")
    world.watches(relisted=set(world.settle().ledger.live))
    world.tenant("successor", 4, node="a")
    assert world.think() == []
    assert world.pool(capacity={"maxGPUs": 3}).think() == [DrainReason.OVER_CAPACITY]
    world.remove("gone")
    world.watches(relisted=None)
    assert world.think() == []


@pytest.mark.parametrize("limit", ["cap", "replicas"])
def test_nor_does_a_borrower_that_it_has_yet_to_find_gone(limit):
    world = World(a=4).pool().workload("chat", 4).settle()
    names = list(world.ledger.live)
    world.pool(capacity={"maxGPUs": 2}) if limit == "cap" else world.workload("chat", 2)
    world.watches(relisted=set(names[:2]))
    assert world.think() == []
    world.watches(relisted=set(names[:3]))
    assert len(world.think()) == 1


@pytest.mark.parametrize(
    ("cores", "memory", "drains"),
    [(88, 0, 0), (89, 0, 1), (108, 0, 2), (128, 0, 4), (129, 0, 0), (108, 3 << 40, 0)],
)
def test_a_tenant_that_grows_in_place_gets_the_room_if_borrowers_have_it(cores, memory, drains):
    world = World(a=4).pool().workload("chat", 4, cpu="10")
    world.tenant("job", 0, node="a")
    world.settle().change("job", shape=Shape({"pods": 1, "cpu": cores * 1000, "memory": memory}))
    assert world.think() == [], "the kubelet may yet refuse it for good"
    world.change("job", growing=True)
    assert world.think() == [DrainReason.TENANT_RECLAIM] * drains
    assert world.settle().lent() == 4 - drains


def test_draining_starts_early_enough_for_the_close_and_the_pool_stays_shut():
    world = World(a=4).pool(schedule=UNTIL_ONE).workload("chat", 4).settle()
    assert world.think(after=3600 - 37) == []
    assert world.think(after=0.95) == [DrainReason.SCHEDULE_INACTIVE] * 4
    assert world.settle().lent() == 0
    assert world.settle(after=7 * 86400 - 3600).lent() == 4


def test_a_borrower_leaves_before_a_deadline_that_no_longer_applies():
    world = World(a=4).pool(schedule=UNTIL_ONE).workload("chat", 4).settle()
    world.pool().watches(stale="/api/v1/nodes")  # so that none is replaced in the usual way
    assert world.think(after=3520) == []
    assert world.think(after=LONGEST_SLEEP) == [DrainReason.SPEC_CHANGED] * 4


def test_borrowers_on_a_node_that_left_the_pool_count_against_its_cap_until_they_are_gone():
    world = World(a=2).pool(capacity={"maxGPUs": 2}).workload("chat", 2).settle()
    world.node("b", 4).remove("a")
    assert world.think() == [DrainReason.NODE_UNAVAILABLE] * 2
    assert world.lent() == 0
    assert world.settle().lent("b") == 2


def assign(world, allowed="acme/*", **entry):
    """What a control plane's reply does. With no entry, none has come yet."""
    entries = [{"name": "chat", "model": "acme/chat", **entry}]
    assignment = Allowlist((allowed,)).judge(entries) if entry else None
    world.core.observe_sync(SyncState((allowed,), assignment, Connection.CONNECTED))
    return world


@pytest.mark.parametrize(
    ("change", "leaving"),
    [
        ({"image": "x", "replicas": 3}, []),
        ({"model": "other/x", "replicas": 5}, []),
        ({"replicas": "many"}, []),
        ({"image": "x", "replicas": 2}, ["unready"]),
        ({"image": "x", "replicas": 1}, ["new", "unready"]),
        ({"profile": "missing", "replicas": 2}, ["unready"]),
    ],
)
def test_a_refused_or_broken_change_leaves_what_runs_unless_it_asks_for_fewer(change, leaving):
    world = World(a=3).pool()
    for replicas in (1, 2, 3):
        assign(world, replicas=replicas).settle(after=10)
    roles = dict(zip(world.ledger.live, ("unready", "old", "new"), strict=True))
    world.update(next(iter(roles)), ready=False)
    assert assign(world, **change).think() == [DrainReason.SCALE_DOWN] * len(leaving)
    assert [roles[name] for name in world.ledger.drains] == leaving


@pytest.mark.parametrize("entry", [{}, {"replicas": 2}], ids=["before a reply", "after one"])
def test_a_model_taken_off_the_list_drains_whatever_the_control_plane_says(entry):
    world = assign(World(a=2).pool(), replicas=2).settle()
    assert assign(world, **entry).think() == []
    assert assign(world, "other/*", **entry).think() == [DrainReason.SCALE_DOWN] * 2


@pytest.mark.parametrize(("elsewhere", "left"), [(0, 8), (1, 8), (4, 10)])
def test_the_reserve_drains_nothing_on_a_resting_node_which_would_only_lower_the_limit(
    elsewhere, left
):
    world = World(a=8, b=elsewhere).pool().workload("chat", 12).settle()
    world.ledger.rest("a", 300)
    assert world.pool(capacity={"reserveGPUs": 2}).settle().lent() == left
    assert world.lent("a") == 8
    assert world.settle(after=300).lent() == 8 + elsewhere - 2


def test_a_cap_drains_on_a_resting_node_too():
    world = World(a=8).pool().workload("chat", 8).settle()
    world.ledger.rest("a", 300)
    assert world.pool(capacity={"maxGPUs": 6, "reserveGPUs": 1}).settle().lent() == 6
