"""One replica under several names. The engines here know only MODEL, as SGLang knows one name."""

import attrs
import openai
import pytest

from gpupoold.api.records import Borrower, Shape
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.routing.router import Router
from tests.contract.pod import SimulatedPod
from tests.gateway.rig import CHAT, MODEL, Leashed, Reading, client_of, uncut
from tests.support import eventually, node, pool, workload

NAMES = {"chat": MODEL, "other": MODEL}
REPLICAS = "gpupoold_gateway_replicas"


async def engine(rig, **options):
    rig.change(started := await rig.engine(**options), served_names=NAMES)
    return started


async def test_a_replicas_load_counts_under_all_its_names(rig):
    engines = [await engine(rig, steps=5), await engine(rig, steps=5)]
    streams = [rig.stream(model=name) for name in NAMES]
    await eventually(lambda: [each.held for each in engines], [1, 1])
    assert [replica.load for _, replica in rig.gateway.router.replicas()] == [1] * 4
    for each in engines:
        each.allow()
    assert [(await each).text for each in streams] == [(await uncut()).text] * 2
    await rig.counted(completed=2)
    for name in NAMES:
        assert rig.metric("gpupoold_gateway_requests_total", model=name) == 1
        assert rig.metric(REPLICAS, model=name) == 2


def test_a_name_gets_its_metrics_once_and_not_at_each_event():
    metrics = GatewayMetrics()
    metrics.add_model = (added := []).append
    router = Router({}, metrics)
    router.catalog.workload_changed(None, ["chat"])
    for uid in "ab":
        fields = uid, uid, "pool", "pool", "chat", MODEL, "", 0, "node", "gpu", Shape({}), 0, 30
        borrower = Borrower(*fields, served_names=NAMES)
        router.borrower_changed(None, borrower)
        router.borrower_changed(borrower, attrs.evolve(borrower, deleting=True))
    router.catalog.workload_changed(["chat"], NAMES)
    assert added == ["chat", "other"]


async def test_a_drain_moves_the_streams_of_every_name(rig):
    first = await engine(rig, steps=5)
    streams = [await rig.held_stream(first, model="other"), rig.stream(model="chat")]
    await eventually(lambda: first.held, 2)
    await engine(rig)
    rig.drain(first)
    assert [(await each).text for each in streams] == [(await uncut()).text] * 2


async def test_the_sandbox_serves_an_adapter_of_sglang(rig):
    pod = SimulatedPod(engine="sglang", args=["--lora-paths", "sql=/adapters/sql"])
    try:
        await pod.start()
        pod.lend(rig)
        assert (await rig.stream(model="sql")).chunks[0]["model"] == f"{MODEL}:sql"
    finally:
        await pod.kill()


async def test_each_name_has_its_own_fallbacks_and_outlives_its_replica(start):
    elsewhere = await (await start()).engine(model="theirs")
    fallback = {"url": f"http://127.0.0.1:{elsewhere.port}/v1", "model": "theirs"}
    rig = await start(replicaWait="0s", models={"other": {"fallbacks": [fallback]}})
    rig.remove(await engine(rig))
    assert (await rig.stream(model="other")).text
    with pytest.raises(openai.InternalServerError, match="No replica"):
        await rig.stream(model="chat")


async def test_names_and_adapters_are_listed_and_served_through_the_real_commands(cluster):
    cluster.kubelets.engines = lambda pod: Leashed("chat", aliases=["gpt"], adapters=["sql"])
    adapter = ["--lora-modules", "sql=/adapters/sql"]
    served = workload("chat", model="/models/chat", servedNames=["chat", "gpt"], args=adapter)
    shared = workload("shared", servedNames=["shared"], args=["--lora-modules=tuned=/tuned"])
    await cluster.create(
        *(node("a", 1), pool(), served, {**shared, "kind": "InferenceProfile"}),
        workload("stopped", 0, model="s3://bucket/chat", profile="shared"),
    )
    operator = await cluster.operator(wait=False)
    gateway = await cluster.gateway(overlay={"gateway": {"replicaWait": "0s"}})
    await eventually(lambda: gateway.metric(REPLICAS, model="sql"), 1)
    async with client_of(gateway.urls["gateway"] + "/v1") as client:

        async def models():
            return [model.id async for model in client.models.list()]

        await eventually(models, ["chat", "gpt", "shared", "sql", "tuned"])
        answers = [await Reading(client, {**CHAT, "model": n}) for n in ("chat", "gpt", "sql")]
        assert [each.chunks[0]["model"] for each in answers] == ["chat", "chat", "sql"]
        with pytest.raises(openai.NotFoundError):
            await Reading(client, {**CHAT, "model": "/models/chat"})
    status = await cluster.status(served)
    assert (status["model"], status["servedNames"]) == ("/models/chat", ["chat", "gpt", "sql"])
    await eventually(
        lambda: operator.metric("gpupoold_workload_replicas", model="chat", state="ready"), 1
    )
    assert await operator.metric("gpupoold_workload_other_names", workload="chat") == 2
