"""What the released code and its CRDs make of a prefetch and of warm nodes."""

import json

import aiohttp

from gpupoold.api.start import Fetch
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.sandbox.container import Behaviour
from gpupoold.sandbox.objects import BEHAVIOUR
from tests.compatibility.test_upgrade import install_crds
from tests.support import eventually, node, pool, workload
from tests.support.prefetch import prefetch_start
from tests.support.workloads import pool_record, resolved


async def test_the_released_gateway_ignores_the_pod_and_the_released_operator_drains_it(
    cluster, released
):
    await cluster.create(node("node-1", 1), lending := pool())
    chat = resolved(env=[{"name": BEHAVIOUR, "value": Behaviour.NEVER_READY.value}])
    start = prefetch_start(chat, pool_record(), Fetch.IMAGE)
    pod, owner = borrower_manifest(start, 0), (await cluster.get(lending))["metadata"]
    pod["metadata"]["ownerReferences"][0] |= {"name": owner["name"], "uid": owner["uid"]}
    await cluster.running(await cluster.create(pod))

    gateway = await released.start(cluster.gateway, "--allow-anonymous")
    async with aiohttp.request("GET", f"{gateway.urls['gateway']}/v1/models") as reply:
        assert (await reply.json())["data"] == []
    await released.start(cluster.operator)
    await cluster.gone(pod)


async def test_crds_that_prune_the_warm_nodes_cause_no_loop_of_writes(cluster, released, present):
    def writes():
        return cluster.operator_writes(resource="gpupools", subresource="status")

    await install_crds(cluster, released)
    try:
        chat = workload(replicas=1)
        await cluster.create(node("a", 1), pool(cache={"enabled": True}), chat)
        first = await cluster.operator()
        await cluster.lent(1)
        await first.stop()
        await cluster.operator()  # its first status has the warm node
        await eventually(lambda: '"warm"' in json.dumps(writes()[-1].request))
        before = len(writes())
        for timeout in ("21m", "22m", "23m", "24m"):  # each makes a plan, and a wait for its status
            generation = (await cluster.patch(chat, spec={"startupTimeout": timeout}))["metadata"][
                "generation"
            ]

            async def observed():
                return (await cluster.status(chat))["observedGeneration"]

            await eventually(observed, generation)
        assert len(writes()) <= before + 1
    finally:
        await install_crds(cluster, present)
