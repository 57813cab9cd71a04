"""Many tenants that cannot fit. The work is counted in searches, so no test is timed."""

import attrs
import pytest

from gpupoold.api.names import HOSTNAME, NVIDIA_GPU, DrainReason
from gpupoold.api.records import PodTerm, Requirement, Shape, Tenant
from gpupoold.policy.reclaim import reclaimer
from tests.support.world import NEVER, World

APART = (PodTerm((Requirement("job", "In", ("backlog",)),), HOSTNAME, None),)
NOWHERE = (Requirement("zone", "In", ("far",)),)


@pytest.fixture
def searches(monkeypatch):
    made, find_room = [], reclaimer.find_room

    def counted(ledger, demand, **options):
        made.append(demand.key)
        return find_room(ledger, demand, **options)

    monkeypatch.setattr(reclaimer, "find_room", counted)
    return made


def full():
    world = World()
    for name in "ab":
        world.node(name, 2, labels={HOSTNAME: name})
    return world.pool().workload("chat", 4).settle()


def member(world, index, *, node="", owner="backlog", namespace="team", **fields):
    labels = {"job": "backlog", "index": str(index)}
    shape = Shape({"pods": 1, NVIDIA_GPU: 1}, namespace, labels, anti_affinity=APART, **fields)
    waiting = None if node else attrs.evolve(NEVER, owner=owner)
    name = f"backlog-{index}"
    world.tenants[name] = Tenant(name, name, shape, node, waiting=waiting)
    world.observe(None, world.tenants[name])


def run_for(world, seconds):
    """Reclaims on the core's own clock, and returns when it next wants to."""
    end = world.now + seconds
    while True:
        step = world.core.reclaim(world.now)
        world.act(step.actions)
        if step.wake > end:
            return step.wake
        world.now = max(world.now, step.wake)


def test_the_pods_of_an_indexed_job_that_fit_nowhere_cost_one_search_whatever_changes(searches):
    world = full()
    for index in range(500):
        member(world, index, node_selector=NOWHERE)
    world.think()
    world.tenant("web", 0, node="a")
    assert world.think(after=60) == []
    assert len(searches) == 1
    world.node("far", 1, labels={HOSTNAME: "far", "zone": "far"}).think()
    assert list(world.reclaim.tenants["backlog-0"].placement) == ["far"]
    assert world.lent("far") == 0


def test_those_that_only_an_affinity_keeps_out_are_searched_for_only_after_a_change(searches):
    world = full()
    member(world, "a", node="a")
    member(world, "b", node="b")
    for index in range(500):
        member(world, index)
    world.settle().settle(after=10)
    searches.clear()
    assert (run_for(world, 1), searches) == (float("inf"), [])
    world.tenant("web", 0, node="a")
    world.settle(after=10).settle(after=10)
    assert len(searches) == 1
    world.remove("backlog-b").settle(after=10)
    assert [t.placement.keys() for t in world.reclaim.tenants.values() if t.placement] == [{"b"}]


def test_a_label_that_comes_to_matter_tells_equal_pods_apart():
    world = World().pool()
    for index in range(3):
        member(world, index)
    world.think()
    shun = PodTerm((Requirement("index", "In", ("0", "1")),), HOSTNAME, None)
    world.observe(None, Tenant("shy", "shy", Shape({"pods": 1}, anti_affinity=(shun,)), "a"))
    world.node("a", 2, labels={HOSTNAME: "a"}).settle().settle(after=1).settle(after=1)
    assert [key for key, t in world.reclaim.tenants.items() if t.placement] == ["backlog-2"]


@pytest.mark.parametrize(
    "whose", [{"namespace": ""}, {"owner": ""}], ids=["one owner's", "one namespace's"]
)
def test_a_tenant_does_not_queue_behind_a_backlog_of_pods_that_all_differ(searches, whose):
    world = full()
    for index in range(900):
        member(world, index, node_selector=(Requirement("zone", "In", (str(index),)),), **whose)
    world.now += 1
    world.tenant("job", 1)
    assert world.think() == [DrainReason.TENANT_RECLAIM]
    assert searches.index("job") <= 16


def test_a_tenant_that_waits_among_a_backlog_is_served_when_room_comes(searches):
    world = World(a=2).pool().workload("chat", 2).tenant("first", 1, node="a").settle()
    for index in range(1500):
        zone = (Requirement("zone", "In", (str(index),)),)
        member(world, index, namespace="", node_selector=zone)
    run_for(world, 1)
    world.tenant("job", 2)
    assert run_for(world, 10) == float("inf")
    searches.clear()
    world.remove("first")
    run_for(world, 0.1)
    assert [drain.reason for drain in world.drains] == [DrainReason.TENANT_RECLAIM]
    assert searches == ["job"]


def test_pods_that_differ_and_that_an_affinity_keeps_out_are_polled_at_a_bounded_rate(searches):
    world = full()
    member(world, "a", node="a")
    member(world, "b", node="b")
    for index in range(700):
        member(world, index, node_selector=(Requirement("zone", "NotIn", (str(index),)),))
    run_for(world, 100)
    searches.clear()
    world.node("cpu", 0)  # which gives no hint
    run_for(world, 3)
    assert 19 <= len(searches) <= 61
    last = searches[-1]
    for index in range(700):
        if f"backlog-{index}" != last:
            world.remove(f"backlog-{index}")
    world.remove("backlog-b")
    run_for(world, 3)
    assert list(world.reclaim.tenants[last].placement) == ["b"]
