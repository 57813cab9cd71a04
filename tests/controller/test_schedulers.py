"""Each scheduler's tenants, against `gpupoold run` and a real API server.

A lane is two full nodes of two GPUs, which only one scheduler's tenants select.
"""

from collections import Counter

from tests.support import eventually, node, pool, tenant, workload
from tests.support import kueue_objects as k
from tests.support import scheduler_objects as o
from tests.support.chart import OPERATOR
from tests.support.schedulers import (
    CRDS,
    KUEUE,
    bind,
    crd,
    drained,
    restate,
    starts,
    submit,
    ungate,
)

PATIENT = {"operator": {"reclaim": {"bindTimeout": "10m"}}}
NEVER = {"priorityClassName": "never-preempts"}
HALF = {"gpu-fraction": "0.5"}


def on(lane):
    return {"nodeSelector": {"lane": lane}}


async def fill(cluster, *lanes):
    """Lends every GPU, with replicas to spare for any room that is not kept."""
    nodes = [node(f"{lane}-{side}", 2, labels={"lane": lane}) for lane in lanes for side in "ab"]
    await cluster.create(*nodes, pool(), workload("chat", 100))
    operator = await cluster.operator(overlay=PATIENT)
    await cluster.lent(4 * len(lanes))
    await eventually(lambda: starts(cluster) >= 4 * len(lanes))  # the audit log may lag
    return operator


def by_lane(cluster):
    lanes = {}
    for name, count in sorted(drained(cluster).items(), key=lambda item: item[1]):
        lanes.setdefault(name[:-2], []).append(count)
    return lanes


async def settle(cluster, name):
    """Returns once every earlier tenant has had its turn, even one that must wait for it.

    Nobody gives this pod a verdict, so it has the longest wait. It costs one drain in lane `clock`.
    """
    before = drained(cluster)
    pod = await cluster.create(tenant(name, 1, schedulerName="absent", **on("clock")))
    [where] = await eventually(lambda: [n for n in drained(cluster) - before if "clock" in n])
    await cluster.lent(2 - drained(cluster)[where], node=where)
    await bind(cluster, pod, where)


def gang(make, name, count, *args, **more):
    return [make(name, index, *args, **more) for index in range(count)]


def reclaims(cluster):
    return {lane: counts for lane, counts in by_lane(cluster).items() if lane != "clock"}


async def vacated(cluster, lane):
    """Waits for the lane's drains to end, and returns a node's name for each GPU that is free."""
    freed = Counter({name: n for name, n in drained(cluster).items() if name[:-2] == lane})
    for name, count in freed.items():
        await cluster.lent(2 - count, node=name)
    return list(freed.elements())


NOTHING = [
    o.volcano_queue("full", cap=4, allocated=4),
    o.volcano_group("over-cap", 1, 1, phase="Pending", queue="full"),
    o.volcano_group("too-large", 5, 5),
    *gang(o.volcano_pod, "too-large", 5, 1, **on("volcano")),
    o.coscheduling_group("incomplete", 3),
    *gang(o.coscheduling_pod, "incomplete", 2, 1, **on("coscheduling")),
    o.coscheduling_group("too-wide", 1),
    o.coscheduling_pod("too-wide", 0, 3, **on("coscheduling")),
    o.kai_group("over-limit", 2, "OverLimit"),
    *gang(o.kai_pod, "over-limit", 2, 1, **on("kai")),
    o.kai_group("full-queue", 1, queue="full"),
    o.kai_pod("full-queue", 0, 1, **on("fraction")),
    o.kai_group("huge-share", 1),
    o.kai_pod("huge-share", 0, notes={"gpu-memory": "200000"}, **on("fraction")),
    *gang(o.yunikorn_pod, "over-quota", 2, 1, 2, verdict="", **on("yunikorn")),
    o.yunikorn_pod("silent", 0, 1, verdict="", **on("yunikorn")),
    k.kueue_workload("no-quota", 2, o.pod_spec(1, **on("kueue")), "WaitingForQuota", k.NO_QUOTA),
    k.kueue_workload("no-rack", 3, o.pod_spec(1, **on("kueue")), required="kubernetes.io/hostname"),
    k.kueue_workload("held", 2, o.pod_spec(1, **on("podgroup")), "Pending", k.NO_QUOTA),
    *gang(k.kueue_group_pod, "held", 2, 1, 2, gated=True, **on("podgroup")),
    o.fusion_pod("other-card", notes={"gpu-model": "NVIDIA L4"}, **on("fusion")),
    # Malformed, and so skipped.
    o.kai_group("bad-share", 1),
    o.kai_pod("bad-share", 0, notes={"gpu-fraction": "half"}, **on("fraction")),
    o.volcano_group("bad-group", 1, "many", phase="Pending"),
]
PODS = {
    "volcano": gang(o.volcano_pod, "volcano", 4, 1, **on("volcano")),
    "coscheduling": gang(o.coscheduling_pod, "coscheduling", 3, 1, **on("coscheduling")),
    "kai": gang(o.kai_pod, "kai", 1, 2, **on("kai")),
    "fraction": gang(o.kai_pod, "fraction", 2, notes=HALF, **on("fraction")),
    "yunikorn": [
        *gang(o.yunikorn_pod, "yunikorn", 3, 1, 3, **on("yunikorn")),
        *gang(o.yunikorn_pod, "yunikorn", 3, 1, 3, placeholder=False, verdict="", **on("yunikorn")),
    ],
    "podgroup": gang(k.kueue_group_pod, "podgroup", 3, 1, 3, **NEVER, **on("podgroup")),
    "fusion": [o.fusion_pod("fusion", **on("fusion"))],
}
GROUPS = [
    o.kai_topology("cluster", node="kubernetes.io/hostname"),
    o.kai_queue("full", limit=4, allocated=4),
    o.volcano_group("volcano", 3, 3),
    o.coscheduling_group("coscheduling", 3),
    o.kai_group("kai", 1, **o.kai_level("node")),
    o.kai_group("fraction", 2),
    k.kueue_flavor("lane", {"lane": "kueue"}),
]
ENOUGH = {
    "volcano": [1, 2],
    "coscheduling": [1, 2],
    "kai": [2],
    "fraction": [1],
    "yunikorn": [1, 2],
    "podgroup": [1, 2],
    "fusion": [2],
    "kueue": [2],
    "queued": [1, 2],
}


async def test_each_scheduler_gets_nothing_in_vain_and_exactly_enough_in_need(cluster):
    await cluster.create(*CRDS)
    operator = await fill(cluster, *ENOUGH, "clock")
    lent = starts(cluster)

    await submit(cluster, *GROUPS, *NOTHING)
    job = await cluster.create(o.volcano_job("queued", worker=(3, o.pod_spec(1, **on("queued")))))
    await settle(cluster, "first")
    assert reclaims(cluster) == {}
    warnings = "skipping an object", "skipping a malformed annotation"
    await eventually(lambda: [len(operator.lines(each)) for each in warnings], [1, 1])

    queued = f"queued-{job['metadata']['uid']}"
    await submit(
        cluster,
        o.volcano_group(queued, 3, 3, phase="Pending"),
        k.kueue_workload("kueue", 2, o.pod_spec(1), required="kubernetes.io/hostname"),
        *(pod for pods in PODS.values() for pod in pods),
    )
    await eventually(lambda: reclaims(cluster), ENOUGH)

    # The schedulers go on, and what they create for the same jobs costs no further borrower.
    await restate(cluster, o.volcano_group(queued, 3, 3))
    born = gang(o.volcano_pod, queued, 3, 1, **on("queued"))
    await submit(cluster, *born)
    for lane, pods in {"queued": born, "yunikorn": PODS["yunikorn"]}.items():
        for pod, name in zip(pods, await vacated(cluster, lane), strict=False):
            await bind(cluster, pod, name)
            await cluster.running(pod)
    [name] = await vacated(cluster, "fraction")
    await cluster.create(tenant("reservation", 1, nodeName=name, labels={"runai-gpu-group": "g"}))
    for pod in PODS["podgroup"]:
        await cluster.running(pod)  # the real kube-scheduler binds these
    await settle(cluster, "second")
    assert reclaims(cluster) == ENOUGH
    assert starts(cluster) == lent, "room that a job was waiting for was lent again"


async def test_kueue_can_be_installed_late_keeps_its_room_throughout_and_can_be_removed(cluster):
    operator = await fill(cluster, "kueue", "clock")
    lent = starts(cluster)
    await cluster.create(KUEUE)  # in two versions, which must not count a job twice
    spec = o.pod_spec(1, **on("kueue"))
    await submit(cluster, k.kueue_workload("job", 2, spec, required="kubernetes.io/hostname"))
    await eventually(lambda: reclaims(cluster), {"kueue": [2]})
    [name, _] = await vacated(cluster, "kueue")

    await restate(cluster, k.kueue_workload("job", 2, spec, "QuotaReserved", ""))
    pods = gang(k.kueue_pod, "job", 2, 1, gated=True, **on("kueue"))
    await submit(cluster, *pods)
    await settle(cluster, "first")
    for pod in pods:
        await ungate(cluster, pod)
        assert await cluster.running(pod) == name
    assert (reclaims(cluster), starts(cluster)) == ({"kueue": [2]}, lent)

    await cluster.delete(KUEUE)
    await cluster.gone(KUEUE)
    await cluster.running(await cluster.create(tenant("later", 2, preempts=False, **on("kueue"))))
    assert (await cluster.condition(pool(), "TenantsVisible"))["status"] == "True"
    assert 404 not in [line["status"] for line in operator.lines("watch failed")]


async def test_missing_permission_is_a_condition_only_where_there_is_something_to_miss(cluster):
    [role] = [
        each
        for each in await cluster.items("rbac.authorization.k8s.io/v1", "ClusterRole")
        if each["metadata"]["name"].startswith(OPERATOR)
    ]
    schedulers = {each["spec"]["group"] for each in CRDS}
    own = [rule for rule in role["rules"] if schedulers.isdisjoint(rule["apiGroups"])]
    await cluster.patch(role, rules=own)
    await cluster.create(crd("kueue.x-k8s.io", "Workload", "v1beta1"))
    old = k.kueue_workload("job", 1, o.pod_spec(1), "Pending")
    await submit(cluster, old | {"apiVersion": "kueue.x-k8s.io/v1beta1"})
    await fill(cluster, "kueue")

    async def visible(field):
        return (await cluster.condition(pool(), "TenantsVisible"))[field]

    await eventually(lambda: visible("status"), "False")
    assert "on workloads.kueue.x-k8s.io, or" in await visible("message")
    await cluster.patch(role, rules=role["rules"])
    await eventually(lambda: visible("status"), "True")
    await eventually(lambda: reclaims(cluster), {"kueue": [1]})
