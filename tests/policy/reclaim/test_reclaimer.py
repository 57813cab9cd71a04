import math

import attrs
import pytest

from gpupoold.api.names import MANAGED_BY, DrainReason
from gpupoold.api.records import Namespace, PodTerm, Requirement, Shape, Tenant, Waiting
from gpupoold.policy.reclaim.states import State
from gpupoold.policy.state.ledger import LEAVING_SECONDS
from tests.support.world import NEVER, World

RECLAIM = DrainReason.TENANT_RECLAIM
ORDINARY = Waiting(verdict="Unschedulable")
SIBLING = attrs.evolve(NEVER, owner="job")


def full(**nodes):
    return World(**nodes).pool().workload("chat", 100).settle()


@pytest.mark.parametrize(
    ("waiting", "gpus", "at_once", "later"),
    [
        pytest.param(NEVER, 2, 2, 0, id="refused by a scheduler that will not preempt"),
        pytest.param(ORDINARY, 2, 0, 2, id="a stale verdict"),
        pytest.param(Waiting(), 2, 0, 2, id="no verdict"),
        pytest.param(Waiting(gated=True), 2, 0, 0, id="gated"),
        pytest.param(NEVER, 5, 0, 0, id="too big for any node"),
        pytest.param(Waiting(nominated="a"), 2, 0, 2, id="nominated with no victims"),
    ],
)
def test_when_a_waiting_tenant_is_drained_for(waiting, gpus, at_once, later):
    world = full(a=4, b=4)
    world.tenant("job", gpus, waiting=waiting)
    assert world.think() == [RECLAIM] * at_once
    assert world.think(after=3) == [RECLAIM] * later
    assert world.think(after=3) == []


def test_the_schedulers_victims_are_enough_whichever_is_seen_first():
    for victims_first in (True, False):
        world = full(a=2)
        victim = next(iter(world.ledger.live))
        if victims_first:
            world.update(victim, preempted=True, deleting=True)
            world.think()
        world.tenant("job", 1, waiting=Waiting(nominated="a"))
        world.think()
        world.update(victim, preempted=True, deleting=True)
        assert world.think(after=10) == []
        world.end_drains()
        world.think(after=100)
        assert world.lent() == 1
        world.bind("job", "a")
        world.think()
        assert world.waits == [110]


def test_room_that_is_being_released_is_counted_once():
    world = full(a=4)
    world.workload("chat", 3).think()
    world.tenant("first", 1)
    assert world.think() == []
    world.tenant("second", 1)
    assert world.think() == [RECLAIM]


def test_tenants_that_swap_their_rooms_cost_nothing_more():
    world = full(a=1, b=1)
    world.tenant("x", 1)
    world.tenant("y", 1)
    assert world.think() == [RECLAIM] * 2
    (node_of_x,) = world.reclaim.tenants["x"].placement
    world.end_drains()
    world.bind("y", node_of_x)
    assert world.think() == []
    assert world.lent() == 0


def test_a_tenant_whose_room_is_taken_gets_other_room():
    world = full(a=1, b=1)
    world.tenant("job", 1)
    world.think()
    world.end_drains()
    world.tenant("thief", 1, node=world.drains[0].borrower.node)
    assert world.think() == [RECLAIM]


def test_nobody_waits_long_for_a_tenant_that_is_slow_to_leave():
    world = World(a=1, b=1)
    world.tenant("slow", 1, node="a", terminating=True)
    world.pool().workload("chat", 2).settle()
    world.tenant("job", 1)
    assert world.think() == []
    assert world.think(after=LEAVING_SECONDS) == [RECLAIM]


def test_a_drain_that_goes_unused_backs_its_owner_off_for_ever_longer():
    world = full(a=4)
    world.tenant("job", 1, waiting=SIBLING)
    assert world.think() == [RECLAIM]
    world.settle()
    world.think(after=5)
    world.tenant("sibling", 1, waiting=SIBLING)
    assert world.think() == []
    world.settle(after=10)
    world.remove("sibling")
    assert world.settle(after=44).lent() == 3
    assert world.settle(after=1).lent() == 4
    assert world.settle(after=854).lent() == 4
    assert world.settle(after=1).lent() == 3
    world.settle(after=15).settle(after=45)
    assert world.settle(after=1754).lent() == 4
    assert world.settle(after=1).lent() == 3


def test_a_sibling_is_served_once_a_late_tenant_binds():
    world = full(a=4)
    world.tenant("job", 1, waiting=SIBLING)
    world.settle().think(after=5)
    world.tenant("sibling", 1, waiting=SIBLING)
    assert world.think() == []
    world.bind("job", "a")
    assert world.think() == [RECLAIM]


def test_free_room_stays_unlent_for_a_stuck_tenant_but_does_not_strand_another():
    world = World(a=4)
    world.tenant("stuck", 1)
    world.pool().workload("chat", 100).settle()
    assert world.lent() == 0
    assert world.settle(after=15).settle(after=10_000).lent() == 3
    assert world.reclaim.tenants["stuck"].state is State.UNUSED
    world.tenant("big", 4)
    assert world.think() == [RECLAIM] * 3


def test_nothing_is_lent_that_an_undecided_tenant_could_use():
    world = World(small=1, large=4).pool().workload("chat", 100)
    world.tenant("job", 2, waiting=Waiting())
    assert (world.settle().lent("small"), world.lent("large")) == (1, 0)


def test_every_unschedulable_tenant_of_a_kind_gets_its_turn():
    world = World(a=2, b=2)
    world.tenant("on-a", 1, node="a")
    world.tenant("on-b", 1, node="b")
    world.pool().workload("chat", 100).settle()
    for name in "xyz":
        world.tenant(name, 2)
    assert world.think() == []
    world.remove("on-a")
    world.remove("on-b")
    assert world.think() == [RECLAIM] * 2
    assert len(world.starts) == 2


def test_gpus_cool_down_after_a_tenant_leaves_them_or_stops_asking():
    world = World(a=4).pool(preemption={"cooldown": "60s"}).workload("chat", 100)
    world.tenant("ran", 1, node="a")
    world.settle()
    world.tenant("asked", 2)
    world.settle()
    world.remove("ran")
    world.settle().settle(after=10).remove("asked")
    assert world.settle().lent() == 1
    assert world.settle(after=49).lent() == 1
    assert world.settle(after=1).lent() == 2
    assert world.settle(after=10).lent() == 4


def test_an_outage_is_not_held_against_a_tenant():
    world = full(a=1)
    world.tenant("job", 1)
    world.settle()
    world.watches(pods_since=math.inf)
    assert world.settle(after=600).settle(after=600).lent() == 0
    world.watches(pods_since=world.now)
    assert world.settle(after=15).settle(after=44).lent() == 0
    assert world.settle(after=1).lent() == 1


def test_room_reserved_for_a_small_tenant_is_moved_to_spare_a_drain():
    world = World(a=2, b=2, c=1)
    world.tenant("on-c", 1, node="c")
    world.pool().workload("chat", 1).workload("code", 1).settle()
    world.tenant("small", 1)
    world.think()
    world.remove("on-c")
    world.tenant("large", 2)
    assert world.think() == []
    assert [list(world.reclaim.tenants[name].placement) for name in ("small", "large")] == [
        ["c"],
        ["b"],
    ]


def test_among_many_tenants_too_when_a_small_one_binds_in_a_large_ones_room():
    world = full(**dict.fromkeys("abcd", 8))
    world.tenant("large", 4, priority=1)
    for index in range(20):
        world.tenant(f"small-{index}", 1)
    world.think()
    rooms = {key: next(iter(each.placement)) for key, each in world.reclaim.tenants.items()}
    thief = next(key for key, node in rooms.items() if node != rooms["large"])
    world.end_drains(next(iter(world.ledger.nodes[rooms["large"]].draining)))
    world.bind(thief, rooms["large"])
    assert (world.think(), len(world.drains)) == ([], 24)


@pytest.mark.parametrize(("low", "nodes"), [(False, 9), (True, 30)])
def test_a_burst_is_kept_to_few_nodes_but_not_at_the_cost_of_a_higher_qos(low, nodes):
    world = full(**{f"n{index}": 3 for index in range(30)})
    for info in world.ledger.nodes.values():
        newest = next(iter(info.live.values()))
        world.update(newest.name, created=2e9, priority=newest.priority - low)
    for index in range(30 if low else 27):
        world.tenant(f"job-{index}", 1)
    world.think()
    assert len({drain.borrower.node for drain in world.drains}) == nodes


def test_nobody_waits_for_a_drain_that_was_given_up_on():
    world = full(a=2)
    world.workload("chat", 1).think()
    world.tenant("job", 1)
    assert world.think() == []
    world.ledger.give_up_on(*world.ledger.drains)
    assert world.think() == [RECLAIM]
    world.end_drains()
    assert world.ledger.nodes["a"].spare["nvidia.com/gpu"] == 1


def test_a_run_of_nominations_does_not_hold_up_another_tenant():
    world = full(a=2, b=8)
    world.tenant("nominee", 1, waiting=Waiting(nominated="a"))
    world.tenant("job", 1)
    assert world.think() == []
    world.now = 0.4
    world.tenant("next", 1, waiting=Waiting(nominated="a"))
    assert world.think() == []
    assert world.think(after=0.1) == [RECLAIM]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda world: world.workload("urgent", 1, qos="high"), DrainReason.DISPLACED),
        (lambda world: world.workload("chat", 100, args=["--new"]), DrainReason.SPEC_CHANGED),
    ],
)
def test_a_replica_waits_for_room_that_a_tenant_could_use_and_drains_no_more(change, reason):
    world = full(a=2, b=2, c=2, d=2)
    world.tenant("job", 1)
    world.think()
    world.end_drains()
    change(world)
    assert [each for _ in range(5) for each in world.think()] == [reason]


@pytest.mark.parametrize(("shunned", "lent"), [("app", 4), (MANAGED_BY, 0)])
def test_a_stuck_tenants_anti_affinity_closes_its_node_only_if_it_picks_borrowers(shunned, lent):
    world = World()
    world.node("a", 4, labels={"host": "a"})
    world.tenant("stuck", 1)
    term = PodTerm((Requirement(shunned, "Exists"),), "host", None)
    world.change("stuck", shape=Shape({"pods": 1}, anti_affinity=(term,)))
    assert world.pool().workload("chat", 4).settle().settle(after=60).lent() == lent


def test_a_namespace_s_new_label_lets_a_tenant_in_and_a_namesake_s_removal_changes_nothing():
    world = World().node("a", 1, labels={"host": "a"}).pool().workload("chat", 1).settle()
    world.observe(None, Tenant("db", "db", Shape({"pods": 1}, "data", {"app": "db"}), "a"))
    world.observe(None, old := Namespace("data", {}))
    near = PodTerm((Requirement("app", "Exists"),), "host", (), (Requirement("tier", "Exists"),))
    shape = world.tenant("job", 1).tenants["job"].shape
    assert world.change("job", shape=attrs.evolve(shape, affinity=(near,))).think(after=5) == []
    world.observe(None, Namespace("data", {"tier": "gold"}))
    world.observe(old, None)
    assert world.think(after=2) == [RECLAIM]
    assert world.ledger.namespaces == {"data": {"tier": "gold"}}


def test_no_room_is_reserved_beside_a_waiting_tenant_that_shuns_the_newcomer():
    world = World()
    for name in "ab":
        world.node(name, 2, labels={"host": name})
    world.pool().workload("chat", 1).workload("code", 1).settle()
    world.tenant("shy", 1).tenant("other", 1)
    shun = PodTerm((Requirement("app", "Exists"),), "host", None)
    shape = world.tenants["shy"].shape
    world.change("shy", priority=1, shape=attrs.evolve(shape, anti_affinity=(shun,)))
    world.change("other", shape=attrs.evolve(shape, labels={"app": "x"}))
    assert world.think() == [RECLAIM]
    assert [list(world.reclaim.tenants[n].placement) for n in ("shy", "other")] == [["b"], ["a"]]


def test_a_nominated_tenant_that_comes_to_fit_nowhere_does_not_starve_another():
    world = full(b=1).node("a", 2).tenant("nominee", 2, waiting=Waiting(nominated="a"))
    world.think()
    world.tenant("thief", 2, node="a").think(after=1)
    assert world.tenant("job", 1).think(after=20) == [RECLAIM]


def test_a_tenant_whose_room_never_holds_does_not_starve_another(monkeypatch):
    world = full(a=2, b=2)
    holds = "gpupoold.policy.reclaim.reclaimer.still_fits"
    monkeypatch.setattr(holds, lambda _, demand, __, **___: demand.key != "odd")
    world.tenant("odd", 1, priority=1).tenant("job", 2)
    assert world.think() == [RECLAIM] * 3
