"""The operator as a process: start-up, status, restarts, doubt and the dry run."""

import asyncio
import itertools
import math
import socket

from aiohttp import web

from gpupoold.api.names import QoS
from gpupoold.api.resources.crds import cluster_manifests
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from tests.support import eventually, node, pool, priority_class, tenant, workload
from tests.support.chart import GATEWAY, OPERATOR
from tests.support.proxy import Proxy, answer, lose_reply, refuse


def one_line(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def lending_reason(cluster, manifest):
    async def reason():
        return (await cluster.condition(manifest, "Lending"))["reason"]

    return reason


def is_create(call):
    return call.method == "POST" and call.path.endswith("/pods")


async def test_what_is_missing_at_start_up_is_told_in_one_line(cluster):
    async def run(kubeconfig):
        return one_line(await cluster.cli("run", "--kubeconfig", kubeconfig))

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        nowhere = cluster.plane.kubeconfig_for("admin", server=server)
        assert f"cannot reach the cluster at {server}" in await run(nowhere)
    assert "not allowed to list pods; grant" in await run(await cluster.kubeconfig_of(GATEWAY))
    async with Proxy(cluster.plane) as proxy:
        proxy.inject(refuse(404), lambda call: call.path.endswith("/gpupools"))
        line = one_line(await cluster.cli("run", "--dry-run", "--kubeconfig", proxy.kubeconfig()))
    assert "CRD gpupools.gpu.getlilac.com is not installed; run `gpupoold manifests" in line
    async with Proxy(cluster.plane) as proxy:
        empty = answer(b'{"metadata": {}, "items": []}')
        proxy.inject(empty, lambda call: call.path.endswith("/inferenceprofiles"))
        rights = proxy.kubeconfig(await cluster.token(OPERATOR))
        line = one_line(await cluster.cli("run", "--kubeconfig", rights, "-n", "default"))
    assert "not allowed to create pods, delete pods" in line


async def test_status_says_why_and_is_written_only_when_it_changes(cluster):
    lending = pool(capacity={"maxGPUs": 3}, preemption={"cooldown": "1h"})
    abroad, chat = pool("abroad", namespace="default"), workload("chat", 2)
    job = tenant("job", 4, nodeName="a")
    await cluster.create(node("a", 6), job, lending, abroad, chat)
    operator = await cluster.operator()
    await cluster.lent(2)
    await eventually(lending_reason(cluster, lending), "AllLent")

    async def table():
        return " ".join((await cluster.kubectl("get", "gpupool", "pool")).stdout.split()[:-1])

    await eventually(table, "NAME PHASE GPUS IDLE WORKLOADS AGE OVERLAP pool Active 6 2 2")
    assert (await eventually(lambda: cluster.condition(abroad)))["reason"] == "NotServed"

    await cluster.patch(chat, spec={"replicas": 9})
    await cluster.delete(job)
    await eventually(lambda: operator.metric("gpupoold_gpus", state="cooling"), 4)
    await eventually(lending_reason(cluster, lending), "Cooldown")

    await operator.kill()
    await operator.start()
    await eventually(lambda: operator.metric("gpupoold_gpus", state="cooling"), 4)
    await cluster.patch(lending, spec={"preemption": {"cooldown": "0s"}})
    await eventually(lending_reason(cluster, lending), "AtCapacity")
    await cluster.lent(3)
    assert cluster.drains() == []
    # Both grow between two scrapes, so the smaller is read first.
    lent = await operator.metric("gpupoold_lent_gpu_seconds_total")
    assert 0 < lent < await operator.metric("gpupoold_idle_gpu_seconds_total")
    assert await operator.get("/healthz") == (200, "ok\n")
    for name in ("pool", "abroad", "chat"):
        writes = [
            w.request[-1]["value"] for w in cluster.operator_writes(subresource="status", name=name)
        ]
        assert all(one != other for one, other in itertools.pairwise(writes))


async def test_nothing_is_lent_without_the_priority_classes(cluster):
    name = QoS.MEDIUM.priority_class
    (right,) = [each for each in cluster_manifests() if each["metadata"]["name"] == name]
    lending = pool()
    await cluster.delete(right)
    try:
        await cluster.create(priority_class(name, 1000), node("a", 1), lending, workload())
        operator = await cluster.operator()
        await eventually(lending_reason(cluster, lending), "PriorityClassMissing")
        assert f"nothing is lent without PriorityClass {name}; run" in operator.output
        assert await cluster.borrowers() == []
    finally:
        await cluster.delete(right)
        await cluster.create(right)
    await cluster.lent(1)


async def test_no_limit_is_passed_through_a_lost_reply_or_a_watch_that_lags(cluster):
    lending, chat = pool(capacity={"maxGPUs": 2}), workload("chat", 2)
    await cluster.create(node("a", 8), lending, chat)
    deaf = asyncio.Event()

    async def lagging(exchange):
        async def until_deaf(lines):
            async for line in lines:
                if not deaf.is_set():
                    yield line

        return await exchange.forward(until_deaf)

    async with Proxy(cluster.plane) as proxy:
        proxy.inject(lose_reply, is_create)
        proxy.inject(lagging, lambda call: call.is_watch and "gpupools" in call.path, math.inf)
        await cluster.operator(kubeconfig=proxy.kubeconfig(await cluster.token(OPERATOR)))
        await cluster.lent(2)
        await cluster.patch(chat, spec={"replicas": 1})
        await cluster.lent(1)

        deaf.set()
        await cluster.patch(lending, spec={"capacity": {"maxGPUs": 1}})
        await cluster.patch(chat, spec={"replicas": 8})

        async def unplaced():
            return (await cluster.status(chat))["unplaced"]

        await eventually(unplaced, "pool pool may lend only 1 GPUs")
        assert len(cluster.operator_writes(verb="create", resource="pods")) == 2


async def test_traces_are_exported_when_configured(cluster):
    received = []

    async def collect(request):
        received.append(await request.read())
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    async with serving(app, Address("127.0.0.1", 0), "collector") as address:
        await cluster.create(node("a", 1), pool(), workload())
        operator = await cluster.operator(env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}"})
        (borrower,) = await cluster.lent(1)
        await eventually(lambda: operator.lines("lend"))
        assert await operator.stop() == 0
    assert borrower["metadata"]["name"].encode() in b"".join(received)
