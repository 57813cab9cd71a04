"""The records of tenants' waits, from the real scheduler through the operator to `explain`."""

import asyncio
import json

import pytest

from gpupoold.api.records.waits import Wait
from gpupoold.controller.wait_store import dated
from gpupoold.objects.wait_log import CONFIG_MAP, WaitLog
from gpupoold.policy.actions import TenantWaited
from tests.support import NAMESPACE, eventually, node, pool, tenant, workload
from tests.support import kueue_objects as k
from tests.support import scheduler_objects as o
from tests.support.chart import OPERATOR, OPERATOR_USER, of_kind, rbac_manifests
from tests.support.cluster import is_draining
from tests.support.schedulers import KUEUE, bind, crd, restate, submit, ungate

PATIENT = {"operator": {"reclaim": {"patience": "2m"}}}
STORE = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": CONFIG_MAP}}


def of_job(made, name):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name, "controller": True}
    return made | {"metadata": made["metadata"] | {"ownerReferences": [owner]}}


async def recorded(cluster, *tenants):
    async def names():
        data = (await cluster.get(STORE) or {}).get("data", {})
        waits = WaitLog.read(data).waits if data.get("version") == "1" else None
        return waits and sorted(each.tenant for each in waits)

    await eventually(names, sorted(tenants))


async def explain(cluster, *lines):
    results = await asyncio.gather(*(cluster.cli("explain", *each.split()) for each in lines))
    return [json.loads(r.stdout) if r.stdout[:1] == "{" else r.stdout + r.stderr for r in results]


async def test_the_tenant_that_the_scheduler_preempted_for_is_found_by_its_job(cluster):
    await cluster.create(node("a", 2), pool(preemption={"forceDelete": False}))
    await cluster.create(workload("chat", 2, behaviour="never-exits"))
    operator = await cluster.operator(overlay=PATIENT)
    await cluster.lent(2)
    pod = await cluster.create(of_job(tenant("bert-0"), "bert"))
    await eventually(lambda: operator.metric("gpupoold_tenant_waiting_seconds"))
    [victim] = filter(is_draining, await cluster.borrowers())
    await cluster.delete(victim, 0)
    await cluster.running(pod)
    await cluster.unschedulable(await cluster.create(of_job(tenant("bert-1", 9), "bert")))
    await recorded(cluster, "pod default/bert-0")

    job, text = await explain(cluster, "job default/bert -ojson", "bert-0")

    [wait], [drain] = job["waits"], job["drains"]
    assert (wait["controller"], wait["outcome"]) == ("Job/bert", "Bound")
    assert 0 < wait["oursSeconds"] <= wait["waitedSeconds"]
    assert (drain["borrower"], drain["beganBy"]) == (victim["metadata"]["name"], "scheduler")
    assert job["summary"].startswith("default/bert-1 still waits: it would not fit")
    assert "it has its room on a; pod default/bert-0 of Job/bert got its room after" in text
    assert drain["borrower"] in text
    [line] = operator.lines("tenant waited")
    assert (line["tenant"], line["ours_seconds"]) == (wait["tenant"], wait["oursSeconds"])
    [event] = await eventually(lambda: cluster.events("TenantWaited"))
    assert event["message"].startswith("pod default/bert-0 of Job/bert got its room")
    assert cluster.drains() == []


async def test_records_outlive_their_pods_and_their_leader(cluster):
    await cluster.create(node("a", 3), pool(), workload("chat", 3, model="Qwen/Qwen3-32B"))
    first = await cluster.operator(elect=True)
    await cluster.lent(3)
    pods = [tenant(name, preempts=False) for name in ("one", "two", "three")]
    await cluster.running(await cluster.create(pods[0]))
    await recorded(cluster, "pod default/one")
    await cluster.running(await cluster.create(pods[1]))  # within the pause after that write
    await eventually(lambda: len(first.lines("tenant waited")), 2)
    await first.stop()
    await cluster.operator(elect=True)
    await cluster.running(await cluster.create(pods[2]))
    await recorded(cluster, "pod default/one", "pod default/two", "pod default/three")
    for pod in pods[:2]:
        await cluster.delete(pod, 0)
    await cluster.running(await cluster.create(tenant("two", 0)))

    gone, namesake, unknown, by_model = await explain(
        cluster, "pod one -ojson", "two -ojson", "job default/threes", "Qwen/Qwen3-32B -ojson"
    )

    assert gone["summary"].startswith("it no longer waits or runs; pod default/one got its room")
    [drain] = gone["drains"]
    assert (drain["beganBy"], drain["tookSeconds"] > 0) == ("gpupoold", True)
    never = f"it has met no borrower as far back as the records go ({gone['recordsSince']})"
    assert namesake["summary"].endswith(never)
    assert f"{never}; did you mean default/three?" in unknown
    assert (by_model["kind"], by_model["name"]) == ("workload", "chat")


async def test_jobs_and_records_do_not_hide_what_is_there_under_the_same_name(cluster):
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "jobs"}}
    await cluster.create(namespace, node("a", 1), pool(), workload("chat"))
    await cluster.operator()
    await cluster.lent(1)
    pod = await cluster.create(of_job(tenant("chat", preempts=False), "bert"))
    await cluster.running(pod)
    await recorded(cluster, "pod default/chat")
    await cluster.delete(pod, 0)
    await cluster.create(tenant("train", 9, namespace="jobs"))

    names = "jobs/train", "jobs/bert", "job/default/bert", "chat", "pod chat"
    found = await explain(cluster, *(f"{name} -ojson" for name in names))

    assert [(each["kind"], each["name"]) for each in found] == [
        ("tenant", "jobs/train"),
        ("job", "default/bert"),
        ("job", "default/bert"),
        ("workload", "chat"),
        ("tenant", "default/chat"),
    ]


async def test_a_gang_and_a_job_that_waits_before_it_has_pods_have_one_record_each(cluster):
    await cluster.create(KUEUE, crd("scheduling.x-k8s.io", "PodGroup", "v1alpha1"))
    await cluster.create(node("a", 4), pool(), workload("chat", 4))
    await cluster.operator(overlay={"operator": {"reclaim": {"patience": "0s"}}})
    await cluster.lent(4)
    gang = [o.coscheduling_pod("gang", index, 1) for index in range(2)]
    await submit(cluster, o.coscheduling_group("gang", 2), *gang)
    await cluster.lent(2)
    for pod in gang:
        await bind(cluster, pod, "a")
    await recorded(cluster, "coscheduling job default/gang")  # or the two could share drains
    queued = of_job(k.kueue_workload("job-bert-1f0c2", 2, o.pod_spec(1), required=k.HOST), "bert")
    await cluster.create(queued)
    await cluster.lent(0)
    [waiting] = await explain(cluster, "job bert -ojson")
    await restate(cluster, k.admitted(queued, ready=False))
    pods = [k.kueue_pod("job-bert-1f0c2", index, 1, gated=True) for index in range(2)]
    await submit(cluster, *pods)
    for pod in pods:
        await ungate(cluster, pod)
    await recorded(cluster, "coscheduling job default/gang", "Kueue job default/job-bert-1f0c2")

    job, member = await explain(cluster, "bert -ojson", f"{gang[1]['metadata']['name']} -ojson")

    assert (waiting["waitsAs"], waiting["waits"]) == (job["waits"][0]["tenant"], [])
    assert [(each["drains"], each["outcome"]) for each in job["waits"]] == [(2, "Bound")]
    assert [(each["drains"], each["outcome"]) for each in member["waits"]] == [(2, "Bound")]


async def test_without_the_right_it_warns_once_and_a_damaged_store_is_replaced(cluster):
    role = of_kind(rbac_manifests(cluster.plane.binaries), "Role")[OPERATOR]
    earlier = [r for r in role["rules"] if r["resources"] != ["configmaps"]]
    await cluster.patch(role, rules=earlier)
    await cluster.create(node("a", 1), pool(), workload(), STORE | {"data": {"waits": "{"}})
    operator = await cluster.operator()
    await cluster.lent(1)
    await eventually(lambda: operator.lines("cannot store tenants' waits"))
    await cluster.running(await cluster.create(tenant("job", preempts=False)))
    await eventually(lambda: operator.lines("tenant waited"))

    [text] = await explain(cluster, "job")
    await cluster.patch(role, rules=role["rules"])
    may = f"auth can-i update cm/{CONFIG_MAP} -n {NAMESPACE} --as {OPERATOR_USER}".split()

    async def granted():
        return (await cluster.kubectl(*may)).returncode == 0

    await eventually(granted)
    await operator.stop()  # long before it would try again

    assert "its earlier waits are not known" in text
    assert "cannot be read: data.version is not 1" in text
    assert len(operator.lines("cannot store tenants' waits")) == 1
    await recorded(cluster, "pod default/job")


@pytest.mark.parametrize(("age", "waited"), [(None, 5), (5.9, 5), (-60, 5), (3601, 3600)])
def test_a_wait_includes_the_time_before_this_leader_saw_it(age, waited):
    wait, ended = Wait("pod a/b", "a", "", (), "", (), True, 5, 2, 0, ()), 86400
    since = 0 if age is None else ended - age
    result = dated(TenantWaited(wait, 15, since, {}), ended + 15)
    assert (result.waited_seconds, result.ended) == (waited, "1970-01-02T00:00:00Z")
