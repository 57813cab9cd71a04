"""Real operators, on real API servers, under a control plane."""

import json
from contextlib import closing

import pytest
from aiohttp import web

from gpupoold.net.serving import serving
from gpupoold.sandbox.daemon import ANY_PORT
from gpupoold.sandbox.processes import ProcessGroup
from gpupoold.settings.address import Address
from tests.hub.protocol import check
from tests.support import eventually, node, pool, tenant

MODEL = "Qwen/Qwen3-8B"
POOL = pool()


def token_of(name):
    return f"the-token-of-cluster-{name}"


@pytest.fixture
def join(tmp_path):
    def start(cluster, name, address, *flags):
        (token := tmp_path / f"{name}.token").write_text(token_of(name))
        return cluster.operator(
            *("--control-plane-url", f"http://{address}", "--control-plane-token-file", token),
            *("--cluster-name", name, "--allow-model", "Qwen/*", "--sync-interval", "500ms"),
            *flags,
        )

    return start


@pytest.fixture
def hub_address():
    """One that stays the hub's while it is down."""
    with closing(ProcessGroup()) as processes:
        yield f"127.0.0.1:{processes.reserve_port('127.0.0.1')}"


async def reaches(cluster, state):
    async def connection():
        return (await cluster.status(POOL))["connection"]

    await eventually(connection, state)


async def drained(operator, reason, count):
    await eventually(lambda: operator.metric("gpupoold_drains_total", reason=reason), count)


async def test_one_hub_moves_scales_restarts_and_is_lost(
    cluster, second_cluster, join, hub_address, tmp_path
):
    first, second = cluster, second_cluster

    def want(replicas):
        workloads = {"chat": {"model": MODEL, "replicas": replicas}, "rogue": {"model": "evil/x"}}
        clusters = {name: {"tokens": [token_of(name)]} for name in "ab"}
        draft = tmp_path / "draft"
        draft.write_text(json.dumps({"hub": {"workloads": workloads, "clusters": clusters}}))
        draft.rename(tmp_path / "hub.yaml")

    async def hub_sees(field, workload="chat"):
        replies = [await hub.get(f"/v1/fleet/{name}") for name in "ab"]
        return [json.loads(body)["workloads"][workload][field] for _, body in replies]

    async def lent(in_first, in_second):
        pods = await first.lent(in_first) + await second.lent(in_second)
        await eventually(lambda: hub_sees("ready"), [in_first, in_second])
        return {pod["metadata"]["uid"] for pod in pods}

    want(0)
    await first.create(node("a", 4), POOL)
    await second.create(node("b", 8), POOL)
    hub = await first.start("hub", "--config-dir", tmp_path, "--listen", hub_address)
    a, b = await join(first, "a", hub_address), await join(second, "b", hub_address)
    await eventually(lambda: hub_sees("capacity"), [4, 8])
    assert await hub_sees("refused", "rogue") == [True, True]
    want(6)
    await lent(2, 4)

    # Tenants take the first cluster, and its replicas move to the second.
    job = await first.create(tenant("job", 4, preempts=False))
    await first.running(job)
    await lent(0, 6)
    await drained(a, "TenantReclaim", 2)
    await first.delete(job, 0)
    await eventually(lambda: hub_sees("capacity"), [4, 8])

    # Fewer are wanted, and then more.
    want(4)
    await lent(0, 4)
    await drained(b, "ScaleDown", 2)
    want(6)
    before = await lent(2, 4)

    # The hub restarts, and nothing drains.
    await hub.kill()
    await reaches(first, "Degraded")
    await reaches(second, "Degraded")
    await hub.start()
    await reaches(first, "Connected")
    await reaches(second, "Connected")
    syncs = await hub.metric("gpupoold_hub_syncs_total", outcome="ok")

    async def several_more_syncs():
        return await hub.metric("gpupoold_hub_syncs_total", outcome="ok") >= syncs + 6

    await eventually(several_more_syncs)
    assert await lent(2, 4) == before
    assert await hub_sees("assigned") == [2, 4]

    # The hub is lost. The first cluster still serves its tenants, and the second lets go.
    await hub.kill()
    await reaches(first, "Degraded")
    await first.running(await first.create(tenant("second-job", 3, preempts=False)))
    await first.lent(1)
    await b.kill()
    b = await join(second, "b", hub_address, "--disconnect-timeout", "5s")
    await reaches(second, "Draining")
    await second.lent(0)
    await drained(b, "Disconnected", 4)
    assert await b.metric("gpupoold_connection", state="Draining") == 1

    await hub.start()
    await reaches(second, "Connected")
    await lent(1, 5)


async def test_an_autoscaled_workload_starts_at_its_floor(cluster, join, hub_address):
    chat = {"model": MODEL, "replicas": 4, "autoscaling": {"minReplicas": 2}}
    settings = {"workloads": {"chat": chat}, "clusters": {"a": {"tokens": [token_of("a")]}}}
    await cluster.create(node("a", 8), POOL)
    await cluster.start("hub", "--listen", hub_address, overlay={"hub": settings})
    await join(cluster, "a", hub_address)
    await cluster.lent(2)


async def test_reports_follow_the_document_name_no_tenant_and_a_bad_reply_drains_nothing(
    cluster, join
):
    reports = []
    chat = {"name": "chat", "model": MODEL, "replicas": 4}
    pair = {"name": "pair", "model": MODEL, "replicas": 0, "gpus": 2}
    huge = {"name": "huge", "model": MODEL, "replicas": 0, "gpuModel": "B200"}
    reply = json.dumps({"workloads": [chat, pair, huge]})

    async def answer(request):
        reports.append(await request.json())
        return web.Response(text=reply)

    def fits():
        return {w["name"]: (w["capacity"], w["room"]) for w in reports[-1]["workloads"]}

    app = web.Application()
    app.router.add_post("/v1/sync", answer)
    await cluster.create(node("a", 8), pool(capacity={"maxGPUs": 7}))
    async with serving(app, Address.parse(ANY_PORT), "plane") as address:
        operator = await join(cluster, "a", address)
        await cluster.lent(4)
        await eventually(fits, {"chat": (7, 3), "pair": (3, 1), "huge": (0, 0)})
        assert "B200" in reports[-1]["workloads"][2]["reason"]

        job = tenant("secret-job", 5, preempts=False, labels={"team": "secret-team"})
        await cluster.running(await cluster.create(job))
        await eventually(lambda: reports[-1]["pools"][0]["nodes"][0]["idle"], 3)
        await eventually(fits, {"chat": (3, 0), "pair": (1, 0), "huge": (0, 0)})
        (said,) = reports[-1]["pools"]
        assert (said["capacity"], said["nodes"][0]["idle"], len(said["running"])) == (3, 3, 3)
        drains = {(b["name"], b["reason"]) for r in reports for b in r["pools"][0]["draining"]}
        assert [reason for _, reason in drains] == ["TenantReclaim"]

        reply = '{"error": "no workloads here"}'

        async def cause():
            return "`workloads`" in json.dumps((await cluster.status(POOL))["conditions"])

        await eventually(cause)
        await reaches(cluster, "Degraded")
        await cluster.lent(3)
        assert await operator.metric("gpupoold_drains_total") == 1

    assert "secret" not in json.dumps(reports)
    for report in {json.dumps(report) for report in reports}:
        check(json.loads(report), "Report")
