"""What Kueue's objects amount to, in the words of `test_schedulers`."""

import pytest

from tests.support import kueue_objects as k
from tests.support import scheduler_objects as o
from tests.support.feed import Feed, assert_order_is_of_no_account

NEVER = {"preemptionPolicy": "Never"}


def pods(make, count, *args, first=0, **more):
    return [make("job", index, *args, **more) for index in range(first, first + count)]


CASES = {
    "Kueue: no room in the topology": ([k.kueue_workload("job", 2, o.pod_spec(8))], ["2x8 now"]),
    "Kueue: no room, by its newer reasons": (
        [k.kueue_workload("job", 2, o.pod_spec(8), "TopologyPlacementFailed", "no room")],
        ["2x8 now"],
    ),
    "Kueue: no quota": (
        [k.kueue_workload("job", 2, o.pod_spec(8), "WaitingForQuota", k.NO_QUOTA)],
        [],
    ),
    "Kueue: no quota, by its default reason": (
        [k.kueue_workload("job", 2, o.pod_spec(8), "Pending", k.NO_QUOTA)],
        [],
    ),
    "Kueue: deactivated": ([k.kueue_workload("job", 2, o.pod_spec(8), active=False)], []),
    "Kueue: admitted without our help": (
        [k.kueue_workload("job", 2, o.pod_spec(8), "QuotaReserved")],
        [],
    ),
    "Kueue: admitted by quota alone, so kube-scheduler takes over": (
        [
            k.kueue_workload("job", 2, o.pod_spec(8), "QuotaReserved"),
            *pods(k.kueue_pod, 2, 8, topology=False),
        ],
        ["1x8 soon", "1x8 soon"],
    ),
    "Kueue: a gated pod group is its Workload": (
        [k.kueue_workload("job", 2, o.pod_spec(8)), *pods(k.kueue_group_pod, 2, 8, 2, gated=True)],
        ["2x8 now"],
    ),
    "Kueue: a pod group that is let out": (pods(k.kueue_group_pod, 2, 8, 2, **NEVER), ["2x8 now"]),
    "Kueue: a pod group that kube-scheduler may preempt for": (
        pods(k.kueue_group_pod, 2, 8, 2),
        ["2x8 soon"],
    ),
    "Kueue: a pod group that is half let out": (
        [k.kueue_group_pod("job", 0, 8, 2, **NEVER), k.kueue_group_pod("job", 1, 8, 2, gated=True)],
        [],
    ),
    "Kueue on top of coscheduling": (
        [
            o.coscheduling_group("job", 2),
            *pods(o.coscheduling_pod, 2, 4, notes={"kueue.x-k8s.io/workload": "job-1a2b3"}),
        ],
        ["2x4 now"],
    ),
}


@pytest.mark.parametrize(("objects", "expected"), CASES.values(), ids=CASES)
def test_what_a_scheduler_writes_amounts_to(objects, expected):
    assert Feed(*objects).summary == expected


@pytest.mark.parametrize("objects", [objects for objects, _ in CASES.values()], ids=CASES)
def test_the_order_of_events_is_of_no_account_and_nothing_is_left_behind(objects):
    assert_order_is_of_no_account(objects)
