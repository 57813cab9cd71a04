"""CPU and memory cool where a tenant needed them from borrowers, and nowhere else."""

import pytest

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Shape, Waiting
from tests.support.world import World

GIB = 1 << 30
LARGE = {"cpu": 60_000}  # it needs two borrowers gone


def lent_node():
    """128 cores and 2 TiB, of which four borrowers leave 8 cores and 48 GiB."""
    world = World(a=4).pool(preemption={"cooldown": "60s"})
    return world.workload("chat", 4, cpu="30", memory="500Gi").settle()


def run(world, requests, gpus=0):
    name = f"job-{world.now}"
    world.tenant(name, gpus, requests=requests).settle().bind(name, "a")
    return world.settle(after=1).remove(name).settle()


@pytest.mark.parametrize("pause", [1, 59])
@pytest.mark.parametrize(
    ("requests", "gpus"), [(LARGE, 0), ({"memory": 1000 * GIB}, 0), (LARGE, 1), ({"cpu": 1}, 2)]
)
def test_a_job_that_is_back_within_the_cooldown_costs_no_more_drains(requests, gpus, pause):
    world = lent_node()
    for _ in range(5):
        run(world.settle(after=pause), requests, gpus)
    assert (len(world.drains), world.settle(after=59).lent()) == (2, 2)
    assert world.core.next_plan <= world.now + 1
    assert world.settle(after=1).lent() == 4


def test_status_says_why_the_gpus_are_not_lent():
    (note,) = run(lent_node(), LARGE).statuses["pool"].nodes
    assert (note.reason, note.message) == (
        "Cooling",
        "a tenant has just left cpu that borrowers gave up",
    )


@pytest.mark.parametrize("leads", [True, False], ids=["preemption", "seen by a standby"])
def test_whoever_made_the_room(leads):
    world = lent_node()
    if not leads:
        world.core.stand_by()
    world.tenant("job", 0, requests=LARGE, waiting=Waiting(nominated="a"))
    for name in list(world.ledger.live)[:2]:
        world.update(name, deleting=True, preempted=leads)
    world.end_drains()
    world.bind("job", "a")
    world.remove("job")
    if not leads:
        world.act(world.core.take_over(world.now))
    assert world.settle(after=59).lent() == 2


def test_room_that_a_tenant_asked_for_and_gave_up_cools_too():
    world = lent_node().tenant("job", 0, requests=LARGE).settle().remove("job")
    assert world.settle().settle(after=59).lent() == 2
    assert world.settle(after=1).lent() == 4


def test_so_does_room_that_a_tenant_grew_into_and_gave_back():
    world, small = lent_node(), {"pods": 1, "cpu": 1000}
    world.tenant("job", 0, node="a", requests=small)
    for _ in range(3):
        world.change("job", shape=Shape(small | LARGE), growing=True).settle()
        world.change("job", growing=False).change("job", shape=Shape(small)).settle(after=10)
    assert len(world.drains) == 2
    assert world.settle(after=60).lent() == 4


@pytest.mark.parametrize("after_a_drain", [False, True])
def test_small_pods_that_come_and_go_keep_nothing_from_being_lent(after_a_drain):
    world = run(lent_node(), LARGE) if after_a_drain else lent_node().workload("chat", 0).settle()
    drains = len(world.workload("chat", 4, cpu="30", memory="500Gi").drains)
    for _ in range(60):
        run(world, {"cpu": 8000})
    assert (world.lent(), len(world.drains)) == (4, drains)


def test_nor_do_large_ones_for_which_no_borrower_left():
    world = lent_node().workload("chat", 0).settle()
    run(world, LARGE).workload("chat", 4, cpu="30")
    assert world.settle().lent() == 4


def test_a_larger_tenant_gets_its_drain_at_once_during_the_cooldown():
    world = run(lent_node(), LARGE).tenant("larger", 0, requests={"cpu": 90_000})
    assert world.think() == [DrainReason.TENANT_RECLAIM]


def test_a_tenant_that_needs_no_gpu_gets_only_its_drains_while_the_device_plugin_is_away():
    world = lent_node()
    world.change("a", allocatable={"cpu": 128_000, "memory": 2048 * GIB, "pods": 110}).settle()
    assert world.tenant("job", 0, requests=LARGE).think() == [DrainReason.TENANT_RECLAIM] * 2
