import pytest

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Requirement, RuntimeClass
from gpupoold.api.records.storage import Claim, Volume
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import Invalid, structure, unstructure
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.report.explain import explain_node
from gpupoold.policy.report.sync_report import sync_report
from gpupoold.policy.specs.allowlist import Allowlist
from gpupoold.policy.specs.templates import template_conflicts
from gpupoold.policy.specs.workloads import resolve
from tests.support.engines import custom
from tests.support.templates import (
    OF_POOL,
    OF_WORKLOAD,
    RDMA,
    affinity,
    claim_volume,
    init,
    limits,
    mounts,
    sidecar,
    template,
)
from tests.support.workloads import pool_record, resolved
from tests.support.world import World

SCRATCH = {"name": "scratch", "emptyDir": {}}
GUARDED = template(
    {"volumeMounts": [{"name": "host", "mountPath": "/host", "subPathExpr": "$(TEAM)"}]},
    volumes=[
        {"name": "host", "hostPath": {"path": "/mnt"}},
        {"name": "scripts", "configMap": {"name": "scripts"}},
        {"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}},
        SCRATCH,
    ],
    initContainers=[
        sidecar("root", securityContext={"privileged": True}, **mounts(scripts="/scripts")),
        init("reader", **mounts(host="/host")),
        sidecar("plain", resources={"requests": {"cpu": 1}}),
    ],
)
ENGINE = "containers[engine]"


@pytest.mark.parametrize(
    ("written", "field"),
    [
        (template(mounts(scratch="/hostile")), None),
        (template(initContainers=[{"name": "plain", "args": ["-v"]}]), None),
        (template(initContainers=[{"name": "root", "command": ["sh"]}]), "initContainers[root]"),
        (template(initContainers=[init("reader")]), "initContainers[reader]"),
        (template(volumes=[{"name": "host", "emptyDir": {}}]), "volumes[host]"),
        (template(volumes=[{"name": "scripts", "emptyDir": {}}]), "volumes[scripts]"),
        (template(mounts(host="/again")), f"{ENGINE}.volumeMounts[/again]"),
        (template(mounts(token="/token")), f"{ENGINE}.volumeMounts[/token]"),
        (template(mounts(scratch="//host/")), f"{ENGINE}.volumeMounts[/host]"),
        (template(mounts(scratch="/host/a")), f"{ENGINE}.volumeMounts[/host/a]"),
        (
            template(initContainers=[init("a", **mounts(host="/a"))]),
            "initContainers[a].volumeMounts[/a]",
        ),
        (template({"env": [{"name": "TEAM", "value": "other"}]}), f"{ENGINE}.env[TEAM]"),
        (template(mounts(cache="/all")), f"{ENGINE}.volumeMounts[/all]"),
        (template(mounts(scratch="/cache/a")), f"{ENGINE}.volumeMounts[/cache/a]"),
        (template(volumes=[{"name": "cache", "emptyDir": {}}]), "volumes[cache]"),
        (template(volumes=[claim_volume("shared")]), "volumes[shared]"),
        (template(mounts(nothing="/a")), f"{ENGINE}.volumeMounts[/a]"),
        (template(initContainers=[{"name": "a"}]), "initContainers[a].image"),
        (
            template(initContainers=[init("a", startupProbe={"tcpSocket": {"port": 1}})]),
            "initContainers[a].startupProbe",
        ),
        (
            template(initContainers=[{"name": "plain", **limits(cpu=0.5)}]),
            "initContainers[plain].resources.requests.cpu",
        ),
        (template(limits(**{"acme.io/card": 1})), f"{ENGINE}.resources.limits.acme.io/card"),
    ],
)
def test_a_workload_cannot_change_or_use_what_only_its_pool_may_set(written, field):
    cache = {"enabled": True, "claimName": "shared"}
    pool = pool_record(podTemplate=GUARDED, cache=cache, resourceName="acme.io/card")
    found = template_conflicts(resolved(podTemplate=written).spec, pool.spec)
    assert {each.field for each in found} == (
        {f"spec.podTemplate.spec.{field}"} if field else set()
    )


@pytest.mark.parametrize(
    ("written", "error"),
    [
        (template({"env": [{"name": "POD_IP", "value": "a"}]}), r"env\[POD_IP\]: is not allowed"),
        (template({"env": [{"name": "VLLM_API_KEY"}]}), r"env\[VLLM_API_KEY\]: is not allowed"),
        (template(limits(cpu=2)), "limits.cpu: is below the workload's spec.cpu"),
        (
            template(initContainers=[sidecar("a", ports=[{"containerPort": 8000}])]),
            "ports: has the engine's, 8000",
        ),
    ],
)
def test_a_template_that_contradicts_its_own_workload_makes_it_invalid(written, error):
    with pytest.raises(Invalid, match=error):
        resolved(podTemplate=written, cpu=4)


def test_a_template_cannot_move_a_custom_engine_to_another_port():
    custom = {"engine": "custom", "image": "a/b", "customEngine": {"command": ["serve", "$(PORT)"]}}
    with pytest.raises(Invalid, match=r"env\[PORT\]: is not allowed"):
        resolved(podTemplate=template({"env": [{"name": "PORT", "value": "1"}]}), **custom)


def test_a_profile_and_a_workload_together_are_held_to_the_size_of_one_template():
    first, second = (template(annotations={key: "x" * 20_000}) for key in "ab")
    with pytest.raises(
        Invalid, match=r"spec.podTemplate: must be at most 32 KiB.*profile 'shared'"
    ):
        resolved({"podTemplate": first}, podTemplate=second)


def test_a_template_counts_in_the_revision_unless_it_is_empty():
    for empty in ({}, template(), template({"resources": {}, "env": []}, volumes=[])):
        assert resolved(podTemplate=empty).revision == resolved().revision
    own, shared = resolved(podTemplate=OF_WORKLOAD), resolved({"podTemplate": OF_WORKLOAD})
    assert own.revision == shared.revision != resolved().revision


def test_the_merged_spec_in_status_gives_the_same_revision_again():
    merged = resolved({"podTemplate": OF_WORKLOAD}, podTemplate=template(limits(cpu=0.5)))
    stored = structure(unstructure(merged.spec), WorkloadSpec)
    assert resolve("chat", stored, {}).revision == merged.revision


def test_a_pools_template_reaches_new_borrowers_only_and_a_workloads_replaces_them():
    world = World(a=4).pool().workload("chat", 1).settle()
    world.pool(podTemplate=template(labels={"a": "b"})).workload("chat", 2).settle()
    assert world.drains == []
    assert [each.shape.labels.get("a") for each in world.ledger.live.values()] == [None, "b"]

    world.workload("chat", 2, podTemplate=template(labels={"a": "c"})).settle()
    assert [each.shape.labels["a"] for each in world.ledger.live.values()] == ["c", "c"]


def test_a_conflict_keeps_only_that_workload_out_of_only_that_pool():
    world = World().node("a", 4, labels={"pool": "a"}).node("b", 1, labels={"pool": "b"})
    world.pool("strict", nodeSelector={"pool": "a"}, podTemplate=template(limits(cpu=4)))
    world.pool("lax", nodeSelector={"pool": "b"})
    world.workload("big", 1, cpu=8).settle().workload("big", 2, cpu=8).workload("small", 1).settle()
    assert (world.lent("b", "big"), world.lent("a", "big"), world.lent("a", "small")) == (1, 0, 1)
    assert world.statuses["big"].unplaced == (
        "in pool strict, spec.podTemplate.spec.containers[engine].resources.limits.cpu:"
        " is below the workload's spec.cpu"
    )


@pytest.mark.parametrize(
    "written",
    [
        template(nodeSelector={"zone": "west"}),
        template(affinity=affinity("zone", "north", "west")),
        template(runtimeClassName="western"),
    ],
)
def test_a_template_narrows_the_choice_of_node_for_new_borrowers(written):
    world = World(a=4).node("b", 1, labels={"zone": "west"}).pool()
    world.observe(None, RuntimeClass("western", {}, {"zone": "west"}))
    world.workload("chat", 2, podTemplate=written).settle()
    assert (world.lent("a"), world.lent("b")) == (0, 1)
    assert "needs a node that meets the nodeSelector" in world.statuses["chat"].unplaced
    fits = [
        explain_node(world.view(), each)["workloads"][0]["fit"] for each in world.nodes.values()
    ]
    assert [each.split()[0] for each in fits] == ["needs", "fits"]

    world.change("b", labels={}).settle()
    assert (world.lent("b"), world.drains) == (1, [])


def test_nothing_is_displaced_or_replaced_for_a_replica_that_could_not_run_there():
    world = World(a=2).pool().workload("low", 1, qos="low").workload("chat", 1).settle()
    nowhere = template(nodeSelector={"zone": "west"})
    world.workload("high", 1, qos="high", podTemplate=nowhere)
    assert world.workload("chat", 1, podTemplate=nowhere).settle().drains == []


def test_a_claim_keeps_replicas_where_its_volume_is():
    world = World(a=4).node("b", 1, labels={"zone": "west"}).pool()
    world.workload("chat", 2, podTemplate=template(volumes=[claim_volume("models")])).settle()
    assert "PersistentVolumeClaim models; one is missing" in world.statuses["chat"].unplaced

    in_the_west = (((Requirement("zone", "In", ("west",)),),),)
    world.observe(None, Volume("pv", in_the_west, "ours/models"))
    world.observe(None, Claim("ours/models", "pv"))
    assert (world.settle().lent("a"), world.lent("b")) == (0, 1)
    assert (
        world.statuses["chat"].unplaced
        == "needs a node that can mount PersistentVolumeClaim models"
    )


def test_a_device_counts_in_fit_and_is_reclaimed_for_a_tenant():
    world = World(a=4, b=4).pool(podTemplate=template(limits(**{RDMA: 1})))
    world.change("b", allocatable={**world.nodes["b"].allocatable, RDMA: 2})
    assert world.workload("chat", 4).settle().lent("b") == world.lent() == 2
    assert world.statuses["chat"].unplaced == f"needs a node with 1 of {RDMA} to spare"
    assert world.tenant("job", 0, requests={RDMA: 1}).think() == [DrainReason.TENANT_RECLAIM]


def test_a_hub_is_offered_only_the_nodes_that_the_pools_template_allows():
    world = World(a=4).node("b", 2, labels={"zone": "west"})
    world.pool(podTemplate=template(nodeSelector={"zone": "west"}))
    assignment = Allowlist(("*",)).judge([{"name": "chat", "model": "org/chat"}])
    world.core.observe_sync(SyncState(("*",), assignment))
    _, (chat,) = sync_report(world.view(), ())
    assert chat.capacity == 2


def test_the_two_full_templates_agree():
    pool = pool_record(podTemplate=OF_POOL, cache={"enabled": True})
    assert template_conflicts(resolved(podTemplate=OF_WORKLOAD).spec, pool.spec) == ()


@pytest.mark.parametrize("name", ["PORT", "AMD_VISIBLE_DEVICES", "HABANA_VISIBLE_DEVICES"])
def test_spec_env_is_no_way_around_what_a_template_may_not_set(name):
    with pytest.raises(Invalid, match=f"spec.env: {name} is not allowed"):
        resolved(**custom(), env=[{"name": name, "value": "1"}])


def test_a_custom_engine_gets_no_cache_and_so_may_use_its_name_and_path_but_not_its_claim():
    def conflicts(claim):
        volume = claim_volume(claim) | {"name": "cache"}
        written = template(mounts(cache="/cache"), volumes=[volume])
        pool = pool_record(cache={"enabled": True, "claimName": "shared"})
        found = template_conflicts(resolved(**custom(), podTemplate=written).spec, pool.spec)
        return [each.message for each in found]

    assert conflicts("own") == []
    assert conflicts("shared") == ["has the claim of the pool's model cache"]
