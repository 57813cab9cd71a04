"""An engine that passes its health check and generates nothing, behind the real gateway."""

from tests.controller.test_sleep import reading
from tests.gateway.rig import CHAT, MODEL, Leashed, Reading, client_of, uncut
from tests.support import eventually, node, pool, workload


async def test_a_hung_engine_is_replaced_without_waiting_out_its_grace_period(cluster):
    cluster.kubelets.engines = lambda pod: Leashed()
    await cluster.create(node("a", 1), pool(preemption={"gracePeriod": "10m"}), workload("chat"))
    overlay = {"gateway": {"stallTimeout": "500ms", "replicaWait": "2m"}}
    gateway = await cluster.gateway(overlay=overlay)
    await cluster.operator(*reading(gateway), overlay={"operator": {"replaceHungAfter": "1s"}})
    (hung,) = await cluster.lent(1)
    await eventually(lambda: gateway.metric("gpupoold_gateway_replicas", model=MODEL), 1)
    address, engine = hung["status"]["podIP"], cluster.kubelets[hung["metadata"]["name"]].engine
    engine.allow(0)
    async with (
        client_of(gateway.urls["gateway"] + "/v1") as client,
        client_of(f"http://{address}:8000/v1") as direct,
    ):
        holding = direct.completions.create(model=MODEL, prompt="Hello", stream=True)
        async with await holding:  # the preStop hook would wait for this one
            waiting = Reading(client, CHAT)
            await cluster.gone(hung)
        assert (await waiting).text == (await uncut()).text
    (event,) = await cluster.events("Unhealthy")
    assert "passes its health check, but has generated nothing for 1s" in event["message"]
