"""A whole job's objects, damaged together, since a scheduler's rules span several of them."""

import structlog
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.test_core import APART, Watched, X
from tests.support import kueue_objects as k
from tests.support import namespace
from tests.support import scheduler_objects as o
from tests.support import storage as s
from tests.support.fuzz import damaged

SUBGROUPS = [
    {"name": "decode", "minSubGroup": 1, **o.kai_level("node")},
    {"name": "a", "parent": "decode", "minMember": 1},
]
GATE = "scheduling.volcano.sh/queue-allocation-gate"
HOST = "kubernetes.io/hostname"
SPREAD = {
    "topologyKey": HOST,
    "maxSkew": 1,
    "minDomains": 2,
    "whenUnsatisfiable": "DoNotSchedule",
    "labelSelector": {"matchLabels": X},
    "matchLabelKeys": ["app"],
}
PREEMPTS = {"withinClusterQueue": "LowerOrNewerEqualPriority", "reclaimWithinCohort": "Any"}
SLICES = {"podSetSliceRequiredTopology": "kubernetes.io/os", "podSetSliceSize": 2, "minCount": 2}
JOBS = [
    [
        k.topology(levels=["kubernetes.io/os", HOST]),
        k.kueue_flavor("h100", {"kubernetes.io/arch": "amd64"}, nodeTaints=[]),
        k.cohort("all", "root", h100={"nominalQuota": 2, "borrowingLimit": 1, "lendingLimit": 1}),
        *k.queue({"h100": 4}, preemption=PREEMPTS, cohortName="all"),
        k.admitted(k.job("low", priority=-1), ready=False),
        k.kueue_pod("low", 0, 2, nodeName="a"),
        k.job("sliced", 4, 1, asks=SLICES),
        k.job("behind", says="", second=1),
    ],
    [
        s.storage_class("local"),
        s.volume("disk", (HOST, "a"), "local", labels=X),
        s.claim("scratch", "local", selector={"matchLabels": X}),
        *s.bound_pair("data", (HOST, "a", "b"), labels={s.ZONE: "y__z"}),
        o.pod("a", 1, **s.mounting("scratch", "data")),
    ],
    [
        s.storage_class("zonal", provisioner="example.com", zones=["y"]),
        s.claim("late", "zonal", notes={"volume.kubernetes.io/selected-node": "a"}),
        o.pod("a", 1, **s.mounting("late")),
    ],
    [
        namespace("default"),
        o.pod("alone", 1, labels=X, topologySpreadConstraints=[SPREAD], affinity=APART),
        o.coscheduling_group("job", 2),
        *(o.coscheduling_pod("job", n, 1, X, topologySpreadConstraints=[SPREAD]) for n in (0, 1)),
    ],
    [
        o.kai_topology("cluster", node="kubernetes.io/hostname"),
        o.kai_queue(quota=4, limit=6.5, allocated="1500m", non_preemptible=1, parent="team"),
        o.kai_group(
            "job", None, "OverLimit", subGroups=SUBGROUPS, preemptibility="non-preemptible"
        ),
        *(o.kai_pod("job", n, 1, labels={"kai.scheduler/subgroup-name": "a"}) for n in (0, 1)),
    ],
    [
        o.volcano_queue("default", 8, 1, parent="default", cpu="4", pods="2"),
        o.volcano_group("job", 3, 4, phase="Pending"),
        o.volcano_replica_set_group("rs", 3),
        o.volcano_pod("podgroup-rs", 0, 3, notes={GATE: "true"}, schedulingGates=[{"name": GATE}]),
    ],
    [
        o.coscheduling_group("job", 1, minResources={o.GPU: "3", "memory": "3Gi"}),
        o.coscheduling_pod("job", 0, 1),
    ],
    [
        o.yunikorn_pod("gang", 0, 1, 1),
        o.yunikorn_pod("app", 0, 2),
        o.yunikorn_pod("app", 1, 1, verdict=""),
    ],
    [o.fusion_pod("a", notes={"vendor": "NVIDIA"}, message="quota"), o.fusion_pod("b")],
    [
        o.native_group("job", 1, "kubernetes.io/hostname"),
        *(o.native_pod("job", n, 1) for n in "ab"),
    ],
]


def with_one_damaged(objects):
    return st.sampled_from(objects).flatmap(
        lambda sound: st.tuples(st.just(objects), st.just(sound), damaged([sound], keep_types=True))
    )


@settings(max_examples=100)
@given(st.sampled_from(JOBS).flatmap(with_one_damaged))
def test_a_damaged_job_raises_nothing_and_leaves_nothing_behind(case):
    objects, sound, made = case
    with structlog.testing.capture_logs():
        world = Watched()
        for each in objects:
            world.send_event("MODIFIED", each, made if each is sound else each)
        world.settle().settle(after=4).settle(after=20)
        assert len(world.report()) < 1 << 20
        for each in objects:
            world.send_event("DELETED", each, each)
        world.settle(after=100).settle(after=100)
    assert not world.core.observed.demands.current
    assert not world.core.observed.set_aside.notes()
    assert world.lent() == 8
