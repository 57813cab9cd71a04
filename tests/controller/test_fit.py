"""gpupoold and the real kube-scheduler must let each pod on the same nodes.

An extender notes the nodes that passed the scheduler's own filters, and refuses them all, so
nothing is ever bound. FIT_SEEDS=100 tries more clusters.
"""

import asyncio
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpupoold.controller.informers import Informers
from gpupoold.policy.core import Core
from gpupoold.policy.reclaim.search import find_room
from gpupoold.policy.settings import OperatorSettings
from tests.support import NAMESPACE, eventually
from tests.support.random_cluster import RandomCluster


async def nodes_by_scheduler(cluster, made):
    passed = {pod["metadata"]["name"]: set() for pod in made.pods}

    async def refuse_all(request):
        asked = await request.json()
        passed[asked["Pod"]["metadata"]["name"]] = set(asked["NodeNames"])
        return web.json_response({"NodeNames": []})

    app = web.Application()
    app.router.add_post("/filter", refuse_all)
    async with TestServer(app) as server:
        url = str(server.make_url(""))
        extender = {"urlPrefix": url, "filterVerb": "filter", "nodeCacheCapable": True}
        # A scheduler that has just started has seen every object.
        await cluster.plane.restart_scheduler({"extenders": [extender | {"httpTimeout": "90s"}]})
        await cluster.create(*made.pods)
        for pod in made.pods:
            await cluster.unschedulable(pod)
        return dict(passed)


async def nodes_by_gpupoold(cluster, made):
    core = Core(NAMESPACE, OperatorSettings())
    informers = Informers(cluster.client, core)
    watching = asyncio.create_task(informers.run())
    try:
        await eventually(lambda: all(each.fresh or each.error for each in informers.all))
    finally:
        watching.cancel()
        await asyncio.wait([watching])
    core.observed.demands.refresh()
    return {
        demand.name.partition("/")[2]: {
            node for node in made.nodes if find_room(core.ledger, demand, only=node)
        }
        for demand in core.observed.demands.current.values()
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("FIT_SEEDS", "3"))))
async def test_each_pod_fits_on_the_nodes_that_the_scheduler_finds(cluster, seed):
    made = RandomCluster(seed, pods=100)
    for each in made.namespaces:
        if not await cluster.get(each):
            await cluster.create(each)
    await cluster.create(*made.objects)
    for each in made.objects:
        if each["kind"] == "PersistentVolume":
            await cluster.patch(each, status=each["status"])

    theirs = await nodes_by_scheduler(cluster, made)

    assert sum(0 < len(nodes) < len(made.nodes) for nodes in theirs.values()) >= 20
    assert await nodes_by_gpupoold(cluster, made) == theirs
