"""Scaling to zero and back, through the real operator and gateway."""

import json

import openai

from gpupoold.api.gateway_report import LONGEST_IDLE
from gpupoold.sandbox.engine_reply import MAX_MODEL_LEN
from tests.gateway.rig import CHAT, MODEL, Leashed, Reading, client_of, uncut
from tests.support import eventually, node, pool, workload

IDLE = "gpupoold_gateway_model_idle_seconds"
SLEEPS = {"minReplicas": 0, "sleepAfter": "5s"}
IMPATIENT = {"gateway": {"replicaWait": "0s"}}


def reading(*gateways):
    return [f"--gateway-metrics={each.urls['probes'].removeprefix('http://')}" for each in gateways]


async def cards(gateway):
    async with client_of(gateway.urls["gateway"] + "/v1", "sk-good") as client:
        return [each.to_dict() async for each in client.models.list()]


async def answer(gateway, key="sk-good"):
    """The text, or the refusal."""
    async with client_of(gateway.urls["gateway"] + "/v1", key) as client:
        try:
            return (await Reading(client, CHAT)).text
        except openai.APIStatusError as refusal:
            return refusal


async def test_a_request_to_any_gateway_wakes_a_model_and_a_stranger_does_not(cluster, tmp_path):
    cluster.kubelets.engines = lambda pod: Leashed()
    (keys := tmp_path / "keys").write_text("team:sk-good\n")
    await cluster.create(node("a", 2), pool(), chat := workload("chat", 2, autoscaling=SLEEPS))
    one, other = [await cluster.gateway("--api-keys-file", keys, overlay=IMPATIENT) for _ in "ab"]
    operator = await cluster.operator(*reading(one, other))

    async def serving():
        return (await cluster.status(chat))["serving"]

    async def reason():
        return (await serving())["reason"]

    async def lengths():
        return [card["max_model_len"] for each in (one, other) for card in await cards(each)]

    # A new workload runs once.
    await eventually(reason, "Asleep")
    await cluster.lent(0)
    assert (await cluster.condition(chat))["reason"] == "Asleep"
    await eventually(lengths, [MAX_MODEL_LEN] * 2)
    assert await cards(one) == await cards(other)

    assert (await answer(one, "sk-bad")).status_code == 401
    assert await one.metric(IDLE, model=MODEL) == LONGEST_IDLE

    # What is asked while no operator runs is not lost.
    await operator.stop()
    await cluster.patch(chat, status={"serving": {"startupTime": "90s"}})

    async def told():
        refusal = await answer(other)
        return "asleep" in refusal.message, refusal.response.headers["Retry-After"]

    await eventually(told, (True, "91"))
    await cluster.operator(*reading(one, other))
    await eventually(lambda: answer(other), (await uncut()).text)
    assert len(await cluster.borrowers()) == 1

    await cluster.delete(chat)
    for each in (one, other):
        await eventually(lambda each=each: cards(each), [])


async def test_a_hubs_model_sleeps_wakes_and_is_dropped_at_once(cluster, tmp_path):
    def want(**workloads):
        settings = {"workloads": workloads, "clusters": {"a": {"tokens": ["a" * 16]}}}
        (draft := tmp_path / "draft").write_text(json.dumps({"hub": settings}))
        draft.rename(tmp_path / "hub.yaml")

    async def models():
        return {card["id"]: card["max_model_len"] for card in await cards(gateway)}

    async def reasons():
        return [each["reason"] for each in (await cluster.status(lender))["models"]]

    cluster.kubelets.engines = lambda pod: Leashed()
    await cluster.create(node("a", 1), lender := pool())
    want(chat={"model": MODEL, "autoscaling": SLEEPS})
    (token := tmp_path / "token").write_text("a" * 16)
    hub = await cluster.start("hub", "--listen", "127.0.0.1:0", "--config-dir", tmp_path)
    gateway = await cluster.gateway(overlay=IMPATIENT)
    await cluster.operator(
        *reading(gateway),
        *("--control-plane-url", hub.urls["sync"], "--control-plane-token-file", token),
        *("--cluster-name", "a", "--allow-model", "sandbox/*", "--sync-interval", "500ms"),
    )
    await eventually(reasons, ["Asleep"])
    await cluster.lent(0)
    await eventually(models, {MODEL: MAX_MODEL_LEN})
    await eventually(lambda: answer(gateway), (await uncut()).text)

    await cluster.patch(lender, spec={"workloads": {"inference": False}})

    async def refusal():
        return "pool is closed" in str(await answer(gateway))

    await eventually(refusal)
    want()
    await eventually(models, {})
