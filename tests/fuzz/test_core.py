"""Whole rounds of the core, among objects that the real readers make of damaged JSON."""

import json

import structlog
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Taint
from gpupoold.api.resources.pool import Pause
from gpupoold.api.schema.convert import unstructure
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.controller.informers import Informers
from gpupoold.policy.reclaim.states import MOST_LOSSES
from gpupoold.policy.report.explain import explain_node, explain_pool, explain_workload
from gpupoold.policy.report.overview import node_facts
from gpupoold.policy.state.watches import Watches
from tests.support import kueue_objects as k
from tests.support import node, pool, workload
from tests.support import scheduler_objects as o
from tests.support.fuzz import damaged
from tests.support.world import MONDAY_NOON, World, strict

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
NAMED = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["default"]}
TERM = {
    "topologyKey": "kubernetes.io/hostname",
    "labelSelector": {"matchLabels": {"app": "x"}},
    "namespaceSelector": {"matchExpressions": [NAMED]},
}
RULE = {"matchExpressions": [{"key": "nvidia.com/gpu.count", "operator": "Gt", "values": ["1"]}]}
APART = {
    "podAntiAffinity": {REQUIRED: [TERM]},
    "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [RULE]}},
}
X = {"app": "x"}
SIDECAR = {
    "name": "side",
    "restartPolicy": "Always",
    "ports": [{"containerPort": 80, "hostPort": 80, "hostIP": "0.0.0.0"}],
    "resources": {"requests": {"memory": "1Gi"}},
}
READY = {"type": "Ready", "status": "True", "reason": "Valid", "message": "m"}
WINDOWS = {"mode": "scheduled", "windows": [{"days": ["mon"], "start": "09:00", "end": "13:00"}]}


def resizing():
    made = o.pod("resizing", 1, nodeName="a")
    held = {"name": "main", "resources": {"requests": {"cpu": "1"}}, "allocatedResources": {}}
    conditions = [o.condition("PodResizePending", "True", "Deferred")]
    return made | {"status": {"conditions": conditions, "containerStatuses": [held]}}


def borrower():
    world = World(a=4).pool("odd", schedule=WINDOWS).workload("chat", 1)
    world.think()
    made = borrower_manifest(world.starts[0], MONDAY_NOON)
    made["metadata"] |= {"name": "stray", "creationTimestamp": "2027-01-01T00:00:00Z"}
    made["spec"]["nodeName"] = "a"
    for field in ("startupProbe", "lifecycle", "env", "securityContext"):
        del made["spec"]["containers"][0][field]
    crashed = {"restartCount": 1, "state": {"terminated": {"exitCode": 1, "message": "oom"}}}
    return made | {"status": {"podIP": "10.0.0.1", "containerStatuses": [crashed]}}


def with_status(made, **status):
    made["metadata"]["namespace"] = "ours"
    return made | {"status": {"conditions": [READY], **status}}


OBJECTS = [
    o.pod("plain", 2, preemptionPolicy="Never", labels=X, affinity=APART, priority=5),
    o.pod("near", 1, labels=X, affinity={"podAffinity": {REQUIRED: [TERM]}}),
    o.pod("nominated", 1, nominated="a", initContainers=[SIDECAR], overhead={"cpu": "1"}),
    o.pod("silent", 1, verdict="", nodeSelector={"kubernetes.io/os": "linux"}),
    o.pod("running", 2, nodeName="a", labels=X, affinity=APART, initContainers=[SIDECAR]),
    resizing(),
    borrower(),
    o.fusion_pod("fusion", notes={"gpu-model": "H100"}),
    o.kai_group("kai", 2, subGroups=[{"name": "w", "minMember": 2}], minSubGroup=1),
    *(o.kai_pod("kai", n, notes={"gpu-fraction": "0.5", "gpu-memory": "2000"}) for n in (0, 1)),
    o.volcano_group("v", 2, 2, phase="Pending", minTaskMember={"worker": 2}),
    o.volcano_job("v", worker=(2, o.pod_spec(1))),
    o.volcano_queue("default", cap=8),
    o.volcano_pod("v", 0, 1),
    k.kueue_workload("k", 2, o.pod_spec(1, affinity=APART), required="kubernetes.io/hostname"),
    k.kueue_flavor("flavor", {"kubernetes.io/os": "linux"}),
    k.topology(levels=[k.HOST]),
    k.cohort("all", "root", flavor={"nominalQuota": 2, "borrowingLimit": 1, "lendingLimit": 1}),
    *k.queue({"flavor": 2}, preemption={"reclaimWithinCohort": "Any"}, cohortName="all"),
    k.job("sliced", 2, 1, asks={"podSetSliceRequiredTopology": k.HOST, "podSetSliceSize": 2}),
    k.admitted(k.job("admitted"), "flavor", ready=False),
    k.kueue_pod("k", 0, 1),
    k.kueue_group_pod("g", 0, 1, 1),
    o.yunikorn_pod("y", 0, 1, 1),
    o.coscheduling_group("c", 1),
    o.coscheduling_pod("c", 0, 1),
    o.native_group("n", 1, "kubernetes.io/hostname"),
    o.native_pod("n", 0, 1),
    o.native_workload("w", main=1),
    node("a", 4, taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]),
    with_status(
        pool("odd", schedule=WINDOWS, capacity={"maxGPUs": 4}, preemption={"gracePeriod": "5s"}),
        idle=1,
        nodes=[{"name": "a", "reason": "Resting", "message": "m", "gpus": 1}],
    ),
    with_status(
        workload(
            "odd",
            2,
            memory="4Gi",
            startupTimeout="5m",
            resources={"vram": {"request": "8Gi", "limit": "9Gi"}, "tflops": {"request": 10}},
            autoscaling={"minReplicas": 1},
            rollout={"enabledReplicas": 1},
        ),
        stableSpec={"model": "old"},
    ),
]
# A step creates, changes or deletes an object, and then lets some seconds pass.
STEPS = st.tuples(
    st.integers(0, len(OBJECTS) - 1).flatmap(
        lambda n: st.tuples(st.just(n), damaged([OBJECTS[n]], keep_types=True))
    ),
    st.sampled_from(["MODIFIED"] * 5 + ["DELETED"]),
    st.sampled_from([0, 4, 70]),
)
OWN = {"own": "true"}


class Watched(World):
    """Beside the nodes that the objects may use, `host` has a pool and a workload of its own."""

    def __init__(self):
        super().__init__()
        self.informers = Informers(None, self.core)
        for each in self.informers.all:
            each._on_change = self.observe
        strict(self.core.observed.set_aside)
        self.core.observe_watches(Watches())
        self.node("host", 2, labels=OWN, taints=(Taint("own", "NoSchedule"),))
        self.pool("own", nodeSelector=OWN, tolerations=[{"key": "own", "operator": "Exists"}])
        self.workload("mine", 2, pool="own", qos="critical")
        for made in (node("a", 4), node("b", 4), with_status(pool("odd"))):
            self.send_event("MODIFIED", made, made)
        self.workload("chat", 6, pool="odd").settle()

    def send_event(self, kind, sound, made):
        """The server keeps an object's identity whatever is written to it."""
        meta = {key: sound["metadata"].get(key, "") for key in ("name", "namespace")}
        meta["uid"] = meta["name"] if sound["kind"] == "GPUPool" else sound["kind"] + meta["name"]
        meta["uid"] += sound["apiVersion"] * (sound["kind"] != "GPUPool")
        made = made | {"metadata": made.get("metadata", {}) | meta}
        group = sound["apiVersion"].rpartition("/")[0]
        name = ".".join(filter(None, (o.plural(sound["kind"]), group)))
        (informer,) = (each for each in self.informers.all if each.name == name)
        informer._apply_event(json.dumps({"type": kind, "object": made}).encode())

    def report(self):
        view = self.view()
        facts = [unstructure(each) for each in self.statuses.values()]
        facts += [explain_pool(view, each) for each in view.pools.values()]
        facts += [node_facts(p, n) for p in view.pools.values() for n in p.nodes.values()]
        facts += [explain_node(view, n.node) for n in view.ledger.nodes.values() if n.node]
        facts += [explain_workload(view, name) for name in view.desired.wanted]
        facts += [borrower_manifest(start, MONDAY_NOON) for start in self.starts[-2:]]
        return json.dumps(facts, allow_nan=False)


@settings(max_examples=150)
@given(st.lists(STEPS, min_size=1, max_size=6))
def test_whatever_others_write_the_brake_works_and_nothing_is_left_behind(steps):
    with structlog.testing.capture_logs():
        world = Watched()
        for (index, made), kind, seconds in steps:
            world.send_event(kind, OBJECTS[index], made)
            world.think()
            world.end_drains()
            world.start_all()
            world.think(seconds)
            assert all(each.losses < MOST_LOSSES for each in world.reclaim.tenants.values())
        assert len(world.report()) < 1 << 20

        world.change("own", pause=Pause()).think()
        assert world.lent("host") == 0

        for each in world.informers.all:  # all of it can be taken out of the ledger again
            for uid in list(each.records):
                each._store(uid, None)
    world.change("own", pause=None).settle(after=100).settle(after=100)
    assert not world.core.observed.set_aside.notes()
    assert not world.core.observed.demands.current
    assert (list(world.ledger.nodes), world.lent()) == (["host"], 2)
    world.change("host", taints=()).tenant("job", 1)
    assert world.think() == [DrainReason.TENANT_RECLAIM]
