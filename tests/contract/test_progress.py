"""What the gateway relies on to tell a hung engine from a busy one."""

import asyncio

from tests.gateway.rig import CHAT, Rig
from tests.support import eventually


async def test_an_engine_whose_model_stops_counts_as_hung_until_it_goes_on(pod, stack):
    rig = await Rig.start(stack, stallTimeout="300ms")
    pod.lend(rig)
    replica, *_ = (each for _, each in rig.gateway.router.replicas())
    pod.hold()
    call = asyncio.create_task(rig.client.chat.completions.create(**CHAT, max_tokens=900))
    await eventually(lambda: replica.hung)
    assert await pod.readiness_probe() == 200
    call.cancel()
    await eventually(lambda: replica.load, 0)

    pod.release()

    await eventually(lambda: replica.hung, False)
