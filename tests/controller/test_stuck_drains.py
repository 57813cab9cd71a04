"""Borrowers that outstay their grace period, through the real command."""

import math

from tests.support import eventually, node, pool, tenant, workload
from tests.support.chart import OPERATOR
from tests.support.cluster import is_draining
from tests.support.proxy import Proxy, lose_reply, refuse


async def test_a_stuck_drain_is_forced_after_its_grace_period_and_the_node_rests(cluster):
    def lane(name, **preemption):
        selector = {"kubernetes.io/hostname": name}
        return (
            node(name, 1),
            pool(name, nodeSelector=selector, preemption={"gracePeriod": "1s", **preemption}),
            workload(name, pool=name, behaviour="never-exits"),
        )

    forced, warned = lane("forced"), lane("warned", forceDelete=False)
    await cluster.create(*forced, *warned)
    operator = await cluster.operator()
    await cluster.lent(2)

    jobs = [tenant(name, preempts=False) for name in ("one", "two")]
    await cluster.create(*jobs)

    await eventually(lambda: cluster.events("ForceDeleted"))
    await eventually(lambda: cluster.events("DrainStuck"))
    await eventually(lambda: sum(write.name.startswith("forced") for write in cluster.drains()), 2)
    drain, force = [write for write in cluster.drains() if write.name.startswith("forced")]
    assert "gracePeriodSeconds" not in drain.request
    assert force.request["gracePeriodSeconds"] == 0
    assert force.received - drain.received >= 1 + 5
    assert await operator.metric("gpupoold_forced_deletes_total") == 1
    assert await operator.metric("gpupoold_drain_overdue_seconds") >= 5
    assert all(map(is_draining, await cluster.borrowers()))
    assert len(await cluster.borrowers(pool="warned")) == 1

    for job in jobs:
        await cluster.delete(job, 0)

    async def notes():
        status = await cluster.status(forced[1])
        return [(note["reason"], note["gpus"]) for note in status["nodes"]], status["workloads"]

    await eventually(notes, ([("Resting", 1)], 0))


async def test_a_dead_watch_and_a_lost_reply_cost_neither_the_force_nor_the_rest(cluster):
    def is_pod_watch(call):
        return call.is_watch and call.path == "/api/v1/pods"

    lending = pool(preemption={"gracePeriod": "1s", "cooldown": "0s"})
    await cluster.create(node("a", 1), lending, chat := workload("chat", behaviour="never-exits"))
    async with Proxy(cluster.plane) as proxy:
        kubeconfig = proxy.kubeconfig(await cluster.token(OPERATOR))
        operator = await cluster.operator(kubeconfig=kubeconfig)
        await cluster.lent(1)
        await cluster.create(job := tenant("job", preempts=False))
        await eventually(lambda: cluster.events("TenantReclaim"))
        proxy.inject(refuse(503), is_pod_watch, math.inf)
        proxy.cut(is_pod_watch)
        lost = proxy.inject(lose_reply, lambda call: call.method == "DELETE")

        await cluster.running(job)
        proxy.heal()
        await eventually(lambda: cluster.events("ForceDeleted"))
        assert lost.hits == 1
        assert await operator.metric("gpupoold_forced_deletes_total") == 1
        await cluster.delete(job, 0)

        async def notes():
            status = await cluster.status(lending)
            return [(note["reason"], note["gpus"]) for note in status.get("nodes", ())]

        await eventually(notes, [("Resting", 1)])
        await operator.stop()

    # The next leader goes on with the rest. Its first plan has to pass over the node.
    await cluster.operator()
    changed = await cluster.patch(chat, spec={"replicas": 2})

    async def observed():
        return (await cluster.status(chat))["observedGeneration"]

    await eventually(observed, changed["metadata"]["generation"])
    assert await notes() == [("Resting", 1)]
    assert await cluster.borrowers() == []
