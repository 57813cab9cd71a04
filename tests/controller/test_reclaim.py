"""Each way in which a tenant of kube-scheduler waits, against the real scheduler."""

import asyncio
import math

from gpupoold.api import names
from tests.support import NAMESPACE, eventually, node, pool, tenant, workload
from tests.support.cluster import is_draining
from tests.support.proxy import Proxy

QUICK = {"operator": {"reclaim": {"patience": "1s"}}}
HASTY = {"operator": {"reclaim": {"patience": "1s", "bindTimeout": "3s"}}}
# Under load the scheduler can take seconds, and these tests are about what it does by itself.
PATIENT = {"operator": {"reclaim": {"patience": "2m"}}}


async def reclaims(operator):
    return await operator.metric("gpupoold_drains_total", reason="TenantReclaim")


async def test_the_schedulers_victims_are_adopted_and_none_is_added(cluster):
    await cluster.create(node("a", 4), pool(), workload("chat", 4, behaviour="never-exits"))
    operator = await cluster.operator(overlay=PATIENT)
    await cluster.lent(4)

    job = await cluster.create(tenant("job", 2))
    await eventually(lambda: reclaims(operator), 2)
    # A wait is counted only if the operator sees the nomination before the victims have gone.
    await eventually(lambda: operator.metric("gpupoold_tenant_waiting_seconds"))
    for victim in filter(is_draining, await cluster.borrowers()):
        await cluster.delete(victim, 0)
    await cluster.running(job)

    await cluster.lent(2)
    assert cluster.drains() == []
    assert await reclaims(operator) == 2
    await eventually(lambda: operator.metric("gpupoold_tenant_wait_seconds_count"), 1)
    await eventually(lambda: operator.metric("gpupoold_drain_duration_seconds_count"), 2)

    async def events():
        return len(await cluster.events("TenantReclaim"))

    await eventually(events, 2)
    await cluster.delete(job)
    await cluster.lent(4)


async def test_a_nominated_tenant_keeps_its_room_while_its_victims_leave(cluster):
    slow = workload("slow", 2, behaviour="never-exits")
    lending = pool(preemption={"forceDelete": False})
    await cluster.create(node("a", 4), lending, slow)
    await cluster.operator(overlay=PATIENT)
    await cluster.lent(2)

    job = await cluster.create(tenant("job", 4))

    async def kept():
        status = await cluster.status(lending)
        return status["kept"], [note["name"] for note in status["tenants"]]

    await eventually(kept, (2, ["pod default/job"]))
    for victim in await cluster.borrowers():
        await cluster.delete(victim, 0)
    await cluster.running(job)
    assert len(cluster.operator_writes(verb="create", resource="pods")) == 2


async def test_a_tenant_that_never_preempts_gets_the_newest_borrowers_drained(cluster):
    old = workload("old", 2)
    await cluster.create(node("a", 4), pool(), old)
    operator = await cluster.operator(overlay=PATIENT)
    await cluster.lent(2)
    await cluster.create(workload("new", 2))
    newest = {pod["metadata"]["name"]: pod for pod in await cluster.lent(2, workload="new")}

    await cluster.running(await cluster.create(tenant("job", 2, preempts=False)))

    await eventually(lambda: reclaims(operator), 2)
    # Fair shares may displace an old one meanwhile, and the deletes arrive in any order.
    lines = operator.lines("drain")
    assert {each["borrower"] for each in lines if each["reason"] == "TenantReclaim"} == set(newest)
    await eventually(lambda: newest.keys() <= {write.name for write in cluster.drains()})
    preconditions = {write.name: write.request["preconditions"] for write in cluster.drains()}
    for name, pod in newest.items():
        assert preconditions[name] == {"uid": pod["metadata"]["uid"]}


async def test_a_drain_outlasts_a_slow_admission_webhook(cluster):
    async def slow(exchange):
        await asyncio.sleep(4.5)  # longer than a first try
        return await exchange.forward()

    await cluster.create(node("a", 1), pool(), workload())
    async with Proxy(cluster.plane) as proxy:
        proxy.inject(slow, lambda call: call.method == "DELETE", math.inf)
        await cluster.operator(kubeconfig=proxy.kubeconfig(cluster.plane.tokens["gpupoold"]))
        await cluster.lent(1)
        await cluster.running(await cluster.create(tenant("job", 1, preempts=False)))


async def test_a_tenant_with_no_verdict_is_drained_for_once_and_its_room_is_lent_again(cluster):
    lending = pool()
    await cluster.create(node("a", 4), lending, workload("chat", 4))
    await cluster.operator(overlay=HASTY)
    await cluster.lent(4)
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j", "controller": True}

    def member(name):
        pod = tenant(name, 2, schedulerName="nobody")
        pod["metadata"]["ownerReferences"] = [owner]
        return pod

    await cluster.create(member("first"))
    await eventually(lambda: len(cluster.drains()), 2)
    await cluster.lent(4)
    await cluster.create(member("sibling"))

    async def barred():
        notes = (await cluster.status(lending))["tenants"]
        return [note["name"] for note in notes if "did not bind" in note["message"]]

    await eventually(barred, ["pod default/first", "pod default/sibling"])
    assert len(cluster.drains()) == 2


async def test_gated_and_unschedulable_tenants_drain_nothing_and_lending_goes_on(cluster):
    chat = workload("chat", 2)
    await cluster.create(node("a", 4), pool(), chat)
    await cluster.operator(overlay=QUICK)
    await cluster.lent(2)
    gated = tenant("gated", 4, preempts=False, schedulingGates=[{"name": "example.com/quota"}])
    unschedulable = [
        tenant("too-big", 5, preempts=False),
        tenant("ordinary", 5),
        tenant("elsewhere", 4, preempts=False, nodeSelector={"zone": "far"}),
        tenant("hungry", 4, preempts=False, requests={"cpu": "500"}),
    ]
    await cluster.create(gated, *unschedulable)
    for pod in unschedulable:
        await cluster.unschedulable(pod)

    await cluster.patch(chat, spec={"replicas": 4})
    await cluster.lent(4)
    assert cluster.drains() == []

    await cluster.patch(gated, spec={"schedulingGates": None})
    await cluster.running(gated)
    await eventually(lambda: len(cluster.drains()), 4)


async def test_a_unschedulable_tenant_is_drained_for_when_another_tenant_leaves(cluster):
    first = tenant("first", 2, nodeName="a")
    await cluster.create(node("a", 4), first, pool(), workload("chat", 4))
    await cluster.operator()
    await cluster.lent(2)
    second = await cluster.create(tenant("second", 4, preempts=False))
    await cluster.unschedulable(second)
    assert cluster.drains() == []

    await cluster.delete(first)

    await cluster.running(second)
    await eventually(lambda: len(cluster.drains()), 2)
    assert len(cluster.operator_writes(verb="create", resource="pods")) == 2


async def test_a_borrower_gives_way_to_a_tenant_that_needs_only_its_cpu(cluster):
    small = node("a", 2, allocatable={"cpu": "10"})
    await cluster.create(small, pool(), workload("chat", 2, cpu="4"))
    await cluster.operator()
    await cluster.lent(2)

    await cluster.running(
        await cluster.create(tenant("job", 0, preempts=False, requests={"cpu": "5"}))
    )

    await eventually(lambda: len(cluster.drains()), 1)


async def test_an_unbound_borrower_goes_before_any_other_on_its_node(cluster):
    chat = workload("chat", 1)
    await cluster.create(node("a", 2), pool(), chat)
    await cluster.operator(overlay=QUICK)
    (running,) = await cluster.lent(1)
    await cluster.plane.scheduler.kill()
    await cluster.patch(chat, spec={"replicas": 2})
    await eventually(lambda: len(cluster.operator_writes(verb="create", resource="pods")), 2)

    job = await cluster.create(tenant("job", 2, preempts=False))

    await eventually(lambda: len(cluster.drains()), 2)
    assert cluster.drains()[1].name == running["metadata"]["name"]
    await cluster.plane.restart_scheduler()
    await cluster.running(job)


async def test_pods_that_only_look_like_borrowers_are_tenants(cluster):
    lending = await cluster.create(node("a", 3), pool())
    labels = {names.MANAGED_BY: names.MANAGER, names.POOL_LABEL: "pool", names.WORKLOAD_LABEL: "x"}
    owner = {"apiVersion": names.POOL_API, "kind": "GPUPool", "name": "pool", "controller": True}
    owner["uid"] = lending["metadata"]["uid"]
    unowned = tenant("unowned", namespace=NAMESPACE, labels=labels, nodeName="a")
    unlabelled = tenant("unlabelled", namespace=NAMESPACE, nodeName="a")
    foreign = tenant("foreign", labels=labels, nodeName="a")
    for pod in (unlabelled, foreign):
        pod["metadata"]["ownerReferences"] = [owner]
    await cluster.create(unowned, unlabelled, foreign, tenant("job", preempts=False))
    await cluster.operator()

    async def reason():
        return (await cluster.condition(lending, "Lending"))["reason"]

    await eventually(reason, "NoneIdle")
    assert cluster.operator_writes(resource="pods") == []


async def test_tenants_get_their_gpus_while_the_operator_is_down(cluster):
    await cluster.create(node("a", 2), pool(), workload("chat", 2))
    operator = await cluster.operator()
    await cluster.lent(2)

    assert await operator.stop() == 0

    assert not any(map(is_draining, await cluster.lent(2)))
    await cluster.running(await cluster.create(tenant("job", 2)))
