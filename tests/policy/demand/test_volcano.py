"""What is drained so that Volcano enqueues a job, and so that its pods then fit."""

import pytest

from tests.support import scheduler_objects as o
from tests.support.scheduled_world import ScheduledWorld

FOUR_NODES = dict.fromkeys("abcd", 8)
NOWHERE = {"nodeSelector": {"absent": "true"}}


def pending(name, members, gpus, **more):
    return o.volcano_group(name, members, gpus, phase="Pending", **more)


def stuck(gpus):
    """An Inqueue job that fits on no node."""
    return o.volcano_group("stuck", 1, gpus), o.volcano_pod("stuck", 0, gpus, **NOWHERE)


@pytest.mark.parametrize(
    ("nodes", "members", "gpus", "expected"),
    [
        pytest.param([8] * 3, 4, 24, [8] * 3, id="a launcher and three workers"),
        pytest.param([8] * 4, 4, 24, [8] * 3, id="the same, where 4 x 6 would fit too"),
        pytest.param([6] * 5, 4, 24, [6] * 4, id="four workers, on nodes that have six"),
        pytest.param([8, 4, 2], 2, 14, [2, 4, 8], id="pods of unequal size"),
        pytest.param([8] * 2, 4, 24, [], id="more than the cluster has"),
    ],
)
def test_a_group_without_pods_is_sized_from_its_totals(nodes, members, gpus, expected):
    world = ScheduledWorld(**{f"n{index}": size for index, size in enumerate(nodes)})
    assert sorted(world.put(pending("job", members, gpus)).drained().values()) == expected


def test_a_good_guess_costs_no_second_drain():
    world = ScheduledWorld(**FOUR_NODES).put(pending("job", 4, 24))
    first = world.drained()
    world.end_drains()
    world.put(o.volcano_group("job", 4, 24, refused=False)).think()
    workers = [o.volcano_pod("job", index, 8) for index in range(3)]
    assert world.put(o.volcano_pod("job", 0, 0, task="launcher"), *workers).drained() == first
    assert world.lent() == 8


def test_a_driver_is_enqueued_only_with_room_for_its_executors():
    world = ScheduledWorld(**FOUR_NODES).put(pending("spark", 1, 16), o.volcano_pod("spark", 0, 0))
    assert world.drained().total() == 10  # 16 <= 1.2 x 32 - 22


def test_an_inqueue_job_that_fits_nowhere_is_made_up_for_once():
    world = ScheduledWorld(**FOUR_NODES).put(*stuck(16), pending("a", 1, 4), pending("b", 1, 4))
    assert world.drained().total() == 18  # 16 + 4 + 4 <= 1.2 x 32 - 14


def test_an_inqueue_job_that_has_its_room_costs_no_more():
    world = ScheduledWorld(**FOUR_NODES).put(o.volcano_group("first", 2, 16))
    world.put(*(o.volcano_pod("first", index, 8) for index in range(2)), pending("job", 1, 4))
    assert world.drained().total() == 20


def test_a_job_that_is_enqueued_first_and_fits_nowhere_is_made_up_for():
    world = ScheduledWorld(**FOUR_NODES).put(pending("job", 1, 4))
    assert world.drained().total() == 4
    assert world.put(*stuck(16)).drained().total() == 14


def test_a_job_that_the_inqueue_ones_keep_out_gets_nothing_until_they_go():
    world = ScheduledWorld(**FOUR_NODES).put(*stuck(36), pending("job", 1, 4))
    assert world.drained() == {}
    assert world.delete(*stuck(36)).drained().total() == 4


def test_jobs_that_fit_their_queue_only_one_at_a_time_cost_one_drain():
    world = ScheduledWorld(**FOUR_NODES).put(o.volcano_queue("default", 12))
    assert world.put(pending("a", 1, 8), pending("b", 1, 8)).drained().total() == 8


def test_what_a_running_job_lacks_of_its_minimum_is_made_up_for():
    world = ScheduledWorld(**FOUR_NODES).put(o.volcano_group("spark", 1, 16, phase="Running"))
    world.put(o.volcano_pod("spark", 0, 0, nodeName=next(iter(FOUR_NODES))), pending("job", 1, 4))
    assert world.drained().total() == 14  # 16 + 4 <= 1.2 x 32 - 18


def test_a_group_that_volcano_has_not_touched_gets_no_other_room_tried():
    untouched = pending("job", 1, 4) | {"status": {}}
    world = ScheduledWorld(**FOUR_NODES).put(untouched)
    for _ in range(10):
        world.settle(after=5)
    assert len(world.drains) == 4


def test_a_job_that_has_started_counts_until_its_queue_says_so():
    world = ScheduledWorld(**FOUR_NODES).put(o.volcano_queue("default", 8), pending("b", 1, 8))
    world.put(o.volcano_group("a", 1, 8), o.volcano_pod("a", 0, 8))
    [node] = world.drained()
    world.end_drains()
    assert world.put(o.volcano_pod("a", 0, 8, nodeName=node)).think() == []
    assert world.put(o.volcano_queue("default", 8, 8)).drained() == {node: 8}


def test_a_job_with_a_verdict_does_not_wait_for_the_quota_behind_those_without():
    world = ScheduledWorld(**FOUR_NODES).put(o.volcano_queue("default", 8), pending("b", 1, 8))
    assert world.drained().total() == 8
    world.put(o.volcano_group("a", 1, 8), o.volcano_pod("a", 0, 8)).think()
    assert world.reclaim.tenants["Volcano/default/a"].placement


def test_pods_beyond_the_minimum_get_what_their_queue_has_left():
    world = ScheduledWorld(**FOUR_NODES).put(o.volcano_queue("default", 3))
    replicas = (o.volcano_pod("web", index, 1) for index in range(10))
    assert world.put(o.volcano_group("web", 1, 1), *replicas).drained().total() == 3
    assert world.put(o.volcano_queue("default", 5)).drained().total() == 5


@pytest.mark.parametrize("one_group", [False, True], ids=["jobs", "the pods of one"])
def test_a_change_to_a_queue_is_worked_off_a_few_at_a_step(one_group):
    replicas = [o.volcano_pod("web", index, 1) for index in range(100)]
    jobs = [pending(f"job-{index}", 1, 1) for index in range(100)]
    world = ScheduledWorld(a=1).put(o.volcano_queue("default", 1, 1))
    world.put(*([o.volcano_group("web", 1, 1), *replicas] if one_group else jobs)).think()
    demands = world.core.observed.demands.current

    world.put(o.volcano_queue("default", 1, 0))
    world.act(world.core.reclaim(world.now).actions)
    assert 0 < len(demands) <= 20
    assert (world.drained().total(), len(demands)) == (1, 100)
