"""What teams and request ids rely on in vLLM's scheduler."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from gpupoold.objects.engines import read_traits
from tests.gateway.rig import PLAIN, Rig
from tests.real_engine.vllm_pod import VllmPod
from tests.support import eventually

pytestmark = pytest.mark.timeout(1800)

FLOOD = 64  # of which the engine runs 8 at a time


async def served_before_a_quiet_team(stack, pod, keys, teams):
    rig, ended = await Rig.start(stack, keys_file=keys, teams=teams), []
    pod.lend(rig)
    rig.change(pod, traits=read_traits(pod.manifest["metadata"]["annotations"]))

    async def ask(key, priority):
        reply = await (await rig.client_with(key)).completions.create(
            **PLAIN,
            max_tokens=12,
            extra_body={"ignore_eos": True, "priority": priority},
            extra_headers={"X-Request-Id": "the-same"},
        )
        assert reply.id.startswith("cmpl-the-same-") and reply.usage.completion_tokens == 12
        ended.append(key)

    def in_flight():
        return rig.metric("gpupoold_gateway_requests_in_flight")

    pod.hold()
    flood = [asyncio.create_task(ask("flood", -100)) for _ in range(FLOOD)]
    await eventually(in_flight, FLOOD)
    quiet = asyncio.create_task(ask("quiet", 0))
    await eventually(in_flight, FLOOD + 1)
    pod.release()
    await asyncio.gather(quiet, *flood)
    return ended.index("quiet")


async def test_a_quiet_team_passes_a_flood_whatever_priority_that_asks_for(tmp_path):
    (keys := tmp_path / "keys").write_text("flood:flood\nquiet:quiet\n")
    async with AsyncExitStack() as stack:
        stack.push_async_callback((pod := VllmPod()).kill)
        await pod.start()
        without = await served_before_a_quiet_team(stack, pod, keys, {})
        fair = await served_before_a_quiet_team(stack, pod, keys, {"default": {}})
    print(f"of {FLOOD} requests, {without} ended first with no teams, and {fair} with them")
    assert fair <= 16 < FLOOD - 16 <= without
