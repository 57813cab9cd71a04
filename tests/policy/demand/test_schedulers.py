"""What each scheduler's objects amount to. "2x8 now" is two pods of eight GPUs, drained for at
once; "soon" gives their scheduler a few seconds first."""

import pytest

from gpupoold.api.records.schedulers import Scheduler
from gpupoold.policy.demand.schedulers import SCHEDULERS
from tests.support import scheduler_objects as o
from tests.support.feed import Feed, assert_order_is_of_no_account

NEVER = {"preemptionPolicy": "Never"}
GATED = {"schedulingGates": [{"name": "example.com/later"}]}
HERE = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
PINNED = {
    "nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [HERE]}
    }
}
GATE = "scheduling.volcano.sh/queue-allocation-gate"
QUEUE_GATED = {"schedulingGates": [{"name": GATE}], "notes": {GATE: "true"}}
FUSION_QUOTA = (
    "0/2 nodes are available: quota exceeded in namespace default for total.max.tflops.limit:"
    " requested 110, limit 100."
)
HALF = {"gpu-fraction": "0.5"}


def pods(make, count, *args, first=0, **more):
    return [make("job", index, *args, **more) for index in range(first, first + count)]


def ref(replica):
    return {"name": "job", "podGroup": "workers", "podGroupReplicaKey": replica}


def subgroup(name):
    return {"kai.scheduler/subgroup-name": name}


SUBGROUPS = [{"name": "prefill", "minMember": 1}, {"name": "decode", "minMember": 2}]
REPLICAS = [{"name": name, "minMember": 2} for name in "ab"]
NESTED = [{"name": "decode", "minSubGroup": 1}, *(each | {"parent": "decode"} for each in REPLICAS)]

CASES = {
    "kube-scheduler: a bound pod": ([o.pod("a", 1, nodeName="n")], []),
    "kube-scheduler: a gated pod": ([o.pod("a", 1, **GATED)], []),
    "kube-scheduler: no verdict yet": ([o.pod("a", 1, verdict="")], ["1x1 soon"]),
    "kube-scheduler: refused, and may yet preempt": ([o.pod("a", 1)], ["1x1 soon"]),
    "kube-scheduler: nominated": ([o.pod("a", 1, nominated="n")], ["1x1 on n"]),
    "kube-scheduler: refused, and never preempts": ([o.pod("a", 1, **NEVER)], ["1x1 now"]),
    "kube-scheduler: never preempts, but is not refused": (
        [o.pod("a", 1, verdict="", **NEVER)],
        ["1x1 soon"],
    ),
    "kube-scheduler: an error is no refusal": (
        [o.pod("a", 1, verdict="SchedulerError", **NEVER)],
        ["1x1 soon"],
    ),
    "kube-scheduler: a pod without GPUs": ([o.pod("a", **NEVER)], ["1x0 now"]),
    "an unknown scheduler": ([o.pod("a", 2, schedulerName="mine")], ["1x2 now"]),
    "Volcano: a refused gang": (
        [o.volcano_group("job", 2, 16), *pods(o.volcano_pod, 2, 8)],
        ["2x8 now"],
    ),
    "Volcano: members that fit while their gang does not": (
        [o.volcano_group("job", 2, 16), *pods(o.volcano_pod, 2, 8, verdict="Schedulable")],
        ["2x8 now"],
    ),
    "Volcano: a gang that lacks a pod": (
        [o.volcano_group("job", 3, 24), *pods(o.volcano_pod, 2, 8)],
        [],
    ),
    "Volcano: members that are bound count": (
        [
            o.volcano_group("job", 3, 24, phase="Running"),
            *pods(o.volcano_pod, 2, 8, nodeName="n"),
            o.volcano_pod("job", 2, 8),
        ],
        ["1x8 now"],
    ),
    "Volcano: only the minimum, while that is not met": (
        [o.volcano_group("job", 2, 16), *pods(o.volcano_pod, 5, 8)],
        ["2x8 now"],
    ),
    "Volcano: a Deployment's replicas ask all at once": (
        [o.volcano_group("job", 1, 1), *pods(o.volcano_pod, 3, 1)],
        ["1x1 now"] * 3,
    ),
    "Volcano: pods beyond a minimum that is met, one by one": (
        [
            o.volcano_group("job", 1, 8, phase="Running"),
            o.volcano_pod("job", 0, 8, nodeName="n"),
            *pods(o.volcano_pod, 2, 8, first=1),
        ],
        ["1x8 now", "1x8 now"],
    ),
    "Volcano: each task's own minimum": (
        [
            o.volcano_group("job", 3, 16, minTaskMember={"ps": 1, "worker": 2}),
            *pods(o.volcano_pod, 3, 0, task="ps"),
            *pods(o.volcano_pod, 3, 8),
        ],
        ["1x0+2x8 now"],
    ),
    "Volcano: pods whose group cannot be seen": (pods(o.volcano_pod, 3, 8), ["3x8 soon"]),
    "Volcano: not enqueued": ([o.volcano_group("job", 2, 16, phase="Pending")], ["2x8 soon"]),
    "Volcano before 1.12: not enqueued, and refused": (
        [o.volcano_group("job", 4, 32, phase="Pending", refused=True)],
        ["4x8 now"],
    ),
    "Volcano: not enqueued, with a launcher": (
        [o.volcano_group("job", 3, 16, phase="Pending")],
        ["2x8 soon"],
    ),
    "Volcano: not enqueued, by its Job's templates": (
        [
            o.volcano_group("job-uid-job", 4, 24, phase="Pending"),
            o.volcano_job("job", 4, launcher=(1, o.pod_spec()), worker=(5, o.pod_spec(8))),
        ],
        ["1x0+3x8 soon"],
    ),
    "Volcano: to be enqueued again, after it lost a pod": (
        [
            o.volcano_group("job-uid-job", 2, 12, phase="Pending"),
            o.volcano_job("job", 2, "Running", ps=(1, o.pod_spec(4)), worker=(1, o.pod_spec(8))),
            o.volcano_pod("job-uid-job", 0, 4, task="ps", nodeName="n"),
        ],
        ["1x8 soon"],
    ),
    "Volcano: a group that a ReplicaSet left behind": (
        [o.volcano_replica_set_group("rs", 1, phase="Pending")],
        [],
    ),
    "Volcano: the group of a ReplicaSet that has a pod": (
        [o.volcano_replica_set_group("rs", 1, phase="Pending"), o.volcano_pod("podgroup-rs", 0, 1)],
        ["1x1 now"],
    ),
    "Volcano: a pod behind Volcano's own gate": (
        [o.volcano_group("job", 1, 8, phase="Pending"), o.volcano_pod("job", 0, 8, **QUEUE_GATED)],
        ["1x8 soon"],
    ),
    "Volcano: a pod behind another's gate": (
        [o.volcano_group("job", 1, 8, phase="Pending"), o.volcano_pod("job", 0, 8, **GATED)],
        [],
    ),
    "Volcano: not enqueued, and of unknown size": (
        [o.volcano_group("job", 2, 0, phase="Pending", minResources=None)],
        [],
    ),
    "Volcano: enqueued without our help": ([o.volcano_group("job", 2, 16)], []),
    "Volcano: within its queue's cap": (
        [o.volcano_group("job", 2, 16, phase="Pending"), o.volcano_queue("default", 24, 8)],
        ["2x8 soon"],
    ),
    "Volcano: in a queue that may have no GPU": (
        [o.volcano_group("job", 1, 1, phase="Pending"), o.volcano_queue("default", 0)],
        [],
    ),
    "Volcano: in a queue with caps that Volcano ignores": (
        [
            o.volcano_group("job", 2, 16),
            o.volcano_queue("default", pods="1", cpu="0"),
            *pods(o.volcano_pod, 2, 8),
        ],
        ["2x8 now"],
    ),
    "Volcano: a driver whose executors are over the cap": (
        [
            o.volcano_group("job", 1, 16, phase="Pending"),
            o.volcano_queue("default", 8),
            o.volcano_pod("job", 0, 0),
        ],
        [],
    ),
    "Volcano: enqueued, with pods that ask less than its totals": (
        [o.volcano_group("job", 1, 16), o.volcano_queue("default", 8), o.volcano_pod("job", 0, 8)],
        ["1x8 now"],
    ),
    "Volcano: a small further pod behind one that is over the cap": (
        [
            o.volcano_group("job", 1, 8, phase="Running"),
            o.volcano_queue("default", 12, 8),
            o.volcano_pod("job", 0, 8, nodeName="n"),
            o.volcano_pod("job", 1, 8),
            o.volcano_pod("job", 2, 4),
        ],
        ["1x4 now"],
    ),
    "Volcano: over its queue's cap": (
        [o.volcano_group("job", 2, 16, phase="Pending"), o.volcano_queue("default", 24, 9)],
        [],
    ),
    "Volcano: over a parent queue's cap": (
        [
            o.volcano_group("job", 2, 16, phase="Pending"),
            o.volcano_queue("default"),
            o.volcano_queue("root", 8),
        ],
        [],
    ),
    "Volcano: in a closed queue": (
        [o.volcano_group("job", 1, 8, phase="Pending"), o.volcano_queue("default", state="Closed")],
        [],
    ),
    "Volcano: a further pod that the cap has no room for": (
        [
            o.volcano_group("job", 1, 8, phase="Running"),
            o.volcano_queue("default", 12, 8),
            o.volcano_pod("job", 0, 8, nodeName="n"),
            o.volcano_pod("job", 1, 8),
        ],
        [],
    ),
    "coscheduling: a refused gang": (
        [o.coscheduling_group("job", 3), *pods(o.coscheduling_pod, 3, 4)],
        ["3x4 now"],
    ),
    "coscheduling: a gang that lacks a pod": (
        [o.coscheduling_group("job", 3), *pods(o.coscheduling_pod, 2, 4)],
        [],
    ),
    "coscheduling: a gated member holds its gang": (
        [
            o.coscheduling_group("job", 2),
            o.coscheduling_pod("job", 0, 4),
            o.coscheduling_pod("job", 1, 4, **GATED),
        ],
        [],
    ),
    "coscheduling: a nominated member is counted once": (
        [
            o.coscheduling_group("job", 3),
            *pods(o.coscheduling_pod, 2, 4),
            o.coscheduling_pod("job", 2, 4, nominated="n"),
        ],
        ["1x4 on n", "2x4 now"],
    ),
    "KAI: a refused gang, whose pods are not marked": (
        [o.kai_group("job", 2), *pods(o.kai_pod, 2, 8, verdict="")],
        ["2x8 now"],
    ),
    "KAI: not yet looked at": (
        [o.kai_group("job", 2, why=""), *pods(o.kai_pod, 2, 8, verdict="")],
        ["2x8 soon"],
    ),
    **{
        f"KAI: {why}": ([o.kai_group("job", 2, why), *pods(o.kai_pod, 2, 8)], [])
        for why in ("OverLimit", "NonPreemptibleOverQuota", "QueueDoesNotExist")
    },
    "KAI: the rest of a job that was once over its limit": (
        [
            o.kai_group("job", 1, "OverLimit"),
            o.kai_pod("job", 0, 1, nodeName="n"),
            o.kai_pod("job", 1, 1),
        ],
        ["1x1 now"],
    ),
    "KAI: the rest of a job that has reached its limit, of which it says nothing": (
        [
            o.kai_group("job", 1, why=""),
            o.kai_queue(limit=2, allocated="1500m"),
            o.kai_pod("job", 0, 1, nodeName="n"),
            *pods(o.kai_pod, 2, 1, first=1),
        ],
        [],
    ),
    "KAI: a fraction that fits in what is left of its limit": (
        [
            o.kai_group("job", 1),
            o.kai_queue(limit=2, allocated="1500m"),
            o.kai_pod("job", 0, notes=HALF),
        ],
        ["1x1 now"],
    ),
    **{
        f"KAI: over its limit, {who}": (
            [
                o.kai_group("job", 1, "OverLimit", **spec),
                o.kai_queue(quota=quota, limit=8, allocated=4),
                o.kai_pod("job", 0, 8, priority=priority),
            ],
            expected,
        )
        for who, spec, priority, quota, expected in [
            ("and may evict by its class", {"priorityClassName": "inference"}, 0, 8, ["1x8 now"]),
            ("and may evict by its priority", {"priorityClassName": "own"}, 100, 8, ["1x8 now"]),
            (
                "and is marked so as to evict",
                {"preemptibility": "non-preemptible"},
                0,
                8,
                ["1x8 now"],
            ),
            ("and over its quota too", {"priorityClassName": "inference"}, 0, 4, []),
            ("and preemptible", {"priorityClassName": "own"}, 99, 8, []),
        ]
    },
    "KAI: pods that need no gang ask all at once": (
        [o.kai_group("job", 1), *pods(o.kai_pod, 3, 2)],
        ["1x2 now"] * 3,
    ),
    "KAI: a subgroup that lacks a pod": (
        [
            o.kai_group("job", None, subGroups=SUBGROUPS),
            *pods(o.kai_pod, 2, 2, labels=subgroup("prefill")),
            o.kai_pod("job", 2, 4, labels=subgroup("decode")),
        ],
        [],
    ),
    "KAI: one subgroup whole, and not a pod of each": (
        [
            o.kai_group("job", None, subGroups=REPLICAS, minSubGroup=1),
            o.kai_pod("job", 0, 2, labels=subgroup("a")),
            *pods(o.kai_pod, 2, 4, labels=subgroup("b"), first=1),
        ],
        ["2x4 now"],
    ),
    "KAI: a minimum of subgroups within a subgroup": (
        [
            o.kai_group("job", None, subGroups=[SUBGROUPS[0], *NESTED]),
            o.kai_pod("job", 0, 2, labels=subgroup("prefill")),
            *pods(o.kai_pod, 2, 4, labels=subgroup("a"), first=1),
            *pods(o.kai_pod, 2, 4, labels=subgroup("b"), first=3),
        ],
        ["1x2+2x4 now"],
    ),
    "KAI: each subgroup's minimum": (
        [
            o.kai_group("job", None, subGroups=SUBGROUPS),
            *pods(o.kai_pod, 2, 2, labels=subgroup("prefill")),
            *pods(o.kai_pod, 3, 4, labels=subgroup("decode"), first=2),
        ],
        ["1x2+2x4 now"],
    ),
    "KAI: any one subgroup": (
        [
            o.kai_group("job", None, subGroups=SUBGROUPS, minSubGroup=1),
            o.kai_pod("job", 0, 2, labels=subgroup("prefill")),
        ],
        ["1x2 now"],
    ),
    "KAI: a fraction takes a card": (
        [o.kai_group("job", 1), o.kai_pod("job", 0, notes=HALF)],
        ["1x1 now"],
    ),
    "KAI: memory on several cards": (
        [
            o.kai_group("job", 1),
            o.kai_pod("job", 0, notes={"gpu-memory": "2000", "gpu-fraction-num-devices": "3"}),
        ],
        ["1x3 now"],
    ),
    "KAI: a gang's fractions share cards": (
        [o.kai_group("job", 5), *pods(o.kai_pod, 5, notes=HALF)],
        ["3x1 now"],
    ),
    "KAI: a fraction joins the card that its fellow is on": (
        [
            o.kai_group("job", 2),
            o.kai_pod("job", 0, notes=HALF, nodeName="n"),
            o.kai_pod("job", 1, notes=HALF),
        ],
        ["1x0 now"],
    ),
    "KAI's annotation on another scheduler's pod": (
        [o.pod("a", notes={"gpu-memory": "2000"}, **NEVER)],
        ["1x0 now"],
    ),
    "YuniKorn: a refused pod": ([o.pod("a", 2, schedulerName="yunikorn")], ["1x2 now"]),
    "YuniKorn: a pod over quota": ([o.yunikorn_pod("job", 0, 2, verdict="")], []),
    "YuniKorn: one that names no application": (
        [o.pod("a", 2, schedulerName="yunikorn", verdict="")],
        [],
    ),
    "YuniKorn: an unmarked pod, which a smaller one may be keeping unmarked": (
        [o.yunikorn_pod("job", 0, 1), o.yunikorn_pod("job", 1, 2, verdict="")],
        ["1x1 now", "1x2 soon"],
    ),
    "YuniKorn: a DaemonSet's pod is never marked": (
        [o.pod("a", schedulerName="yunikorn", verdict="", affinity=PINNED)],
        ["1x0 soon"],
    ),
    "YuniKorn: a pod that was skipped for quota": (
        [o.pod("a", 2, schedulerName="yunikorn", verdict="SchedulingSkipped")],
        [],
    ),
    "YuniKorn: a gang is its placeholders, not its pods too": (
        [
            *pods(o.yunikorn_pod, 2, 8, 2),
            *pods(o.yunikorn_pod, 2, 8, 2, placeholder=False, verdict=""),
        ],
        ["2x8 now"],
    ),
    "YuniKorn before 1.6: a gang": (pods(o.yunikorn_pod, 2, 8, 2, mark=""), ["2x8 now"]),
    "YuniKorn: placeholders that are bound count": (
        [o.yunikorn_pod("job", 0, 8, 2, nodeName="n"), o.yunikorn_pod("job", 1, 8, 2)],
        ["1x8 now"],
    ),
    "YuniKorn: not all placeholders exist yet": (pods(o.yunikorn_pod, 2, 8, 3), []),
    "YuniKorn: a gang over quota": (
        [
            o.yunikorn_pod("job", 0, 8, 2),
            o.yunikorn_pod("job", 1, 8, 2, verdict=""),
        ],
        [],
    ),
    "YuniKorn: pods go one by one after their placeholders timed out": (
        pods(o.yunikorn_pod, 2, 8, 2, placeholder=False),
        ["1x8 now", "1x8 now"],
    ),
    "Kubernetes: a refused gang": (
        [o.native_group("job", 2), *pods(o.native_pod, 3, 8)],
        ["2x8 now"],
    ),
    "Kubernetes: a gang that lacks a pod": (
        [o.native_group("job", 3), *pods(o.native_pod, 2, 8, verdict="")],
        [],
    ),
    "Kubernetes: a group that is no gang": (
        [o.native_group("job", 0), *pods(o.native_pod, 2, 8)],
        ["1x8 soon", "1x8 soon"],
    ),
    "Kubernetes 1.35: each replica of a group is a gang": (
        [
            o.native_workload("job", workers=2),
            *(o.pod(f"p{index}", 8, workloadRef=ref(key)) for index, key in enumerate("aab")),
        ],
        ["2x8 now"],
    ),
    "TensorFusion: its cards": ([o.fusion_pod("a", 2)], ["1x2 now"]),
    "TensorFusion: over its namespace's quota": ([o.fusion_pod("a", message=FUSION_QUOTA)], []),
    "TensorFusion: a plain GPU pod in progressive migration": (
        [o.pod("a", 4, schedulerName="tensor-fusion-scheduler")],
        ["1x4 now"],
    ),
    "TensorFusion: a client of remote GPUs": (
        [o.pod("a", notes={"tensor-fusion.ai/gpu-count": "2"})],
        ["1x0 soon"],
    ),
}


@pytest.mark.parametrize(("objects", "expected"), CASES.values(), ids=CASES)
def test_what_a_scheduler_writes_amounts_to(objects, expected):
    assert Feed(*objects).summary == expected


@pytest.mark.parametrize("objects", [objects for objects, _ in CASES.values()], ids=CASES)
def test_the_order_of_events_is_of_no_account_and_nothing_is_left_behind(objects):
    assert_order_is_of_no_account(objects)


def test_every_scheduler_says_what_its_jobs_need():
    assert set(SCHEDULERS) == set(Scheduler)
