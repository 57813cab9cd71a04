"""`gpupoold gateway` itself, beside the operator on a real control plane."""

import signal

import openai
import pytest
from click.testing import CliRunner

from gpupoold.cli.main import main
from tests.gateway.rig import CHAT, MODEL, Leashed, Reading, client_of, uncut
from tests.support import eventually, node, pool, tenant, workload

USAGE = {"stream_options": {"include_usage": True}}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", ":8000"], "is not loopback: give --api-keys-file"),
        (["--allow-anonymous", "--api-keys-file", "keys"], "--allow-anonymous contradicts"),
    ],
)
def test_it_does_not_start_open_by_accident(flags, message, monkeypatch):
    monkeypatch.setattr("gpupoold.cli.options.configure_logs", lambda level: None)
    result = CliRunner().invoke(main, ["gateway", *flags])
    assert (result.exit_code, message in result.stderr) == (1, True)


async def test_it_follows_its_teams_and_logs_requests_but_no_redis_password(cluster, tmp_path):
    (teams := tmp_path / "teams.yaml").write_text("gateway: {models: {m: {}}}")
    port = cluster.plane.processes.reserve_port("127.0.0.1")
    url = f"redis://:hunter2@127.0.0.1:{port}"
    gateway = await cluster.gateway("--config-dir", tmp_path, "--redis-url", url)
    async with client_of(gateway.urls["gateway"] + "/v1") as client:

        async def models():
            return [model.id async for model in client.models.list()]

        assert await models() == ["m"]
        teams.write_text("gateway: {models: {m: {}}, teams: {anonymous: {models: [other]}}}")
        await eventually(models, [])
    await eventually(lambda: "counts alone" in gateway.output and "/v1/models" in gateway.output)
    assert "hunter2" not in gateway.output and "need a restart" not in gateway.output


async def test_streams_outlive_a_reclaim_and_the_gateways_own_shutdown(cluster, tmp_path):
    cluster.kubelets.engines = lambda pod: Leashed(steps=10)
    (keys := tmp_path / "keys").write_text("team:sk-secret\n")
    # A tenant that waited out this grace period would fail the test.
    await cluster.create(
        *(node(name, 1) for name in "abc"),
        pool(preemption={"gracePeriod": "10m"}),
        workload("chat", 3),
        workload("idle", 0, model=None, profile="idle"),
        {**workload("idle"), "kind": "InferenceProfile"},
    )
    await cluster.operator(wait=False)
    overlay = {"gateway": {"stallTimeout": "10m", "replicaWait": "0s"}}
    gateway = await cluster.gateway("--api-keys-file", keys, overlay=overlay)
    engines = {
        pod["spec"]["nodeName"]: cluster.kubelets[pod["metadata"]["name"]].engine
        for pod in await cluster.lent(3)
    }
    await eventually(lambda: gateway.metric("gpupoold_gateway_replicas", model=MODEL), 3)

    async def reclaim(name, **kind):
        """Of the node that the stream is on."""
        busy = await eventually(lambda: next((n for n, e in engines.items() if e.held), None))
        del engines[busy]
        job = tenant(name, 1, nodeSelector={"kubernetes.io/hostname": busy}, **kind)
        assert await cluster.running(await cluster.create(job)) == busy

    async with client_of(gateway.urls["gateway"] + "/v1", "sk-secret") as client:

        async def models():
            return [model.id async for model in client.models.list()]

        await eventually(models, [MODEL, "sandbox/idle"])
        with pytest.raises(openai.InternalServerError, match="No replica"):
            await client.embeddings.create(model="sandbox/idle", input="text")
        reading = Reading(client, {**CHAT, **USAGE})
        await reclaim("preempts")

        gateway.signal(signal.SIGTERM)
        await eventually(lambda: gateway.get("/readyz"), (503, "stopping\n"))
        await reclaim("waits", preempts=False)
        for engine in engines.values():
            engine.allow()

        assert (await reading).summary == (await uncut(CHAT, USAGE)).summary
    assert await gateway.exited() == 0
    assert "sk-secret" not in gateway.output
    assert CHAT["messages"][0]["content"] not in gateway.output
