"""Replicas whose engine cannot continue a stream, or has a health path of its own."""

import asyncio
import json

from aiohttp import web

from gpupoold.api.records import EngineTraits
from gpupoold.gateway.proxy.timeouts import give_up_timeout
from gpupoold.gateway.routing.upstream import Upstream
from tests.gateway.rig import CHAT, uncut
from tests.support import eventually

STAYS = EngineTraits(continues=False)
CUT = [("length", "preempted")]


async def plain_engine(rig, **options):
    engine = await rig.engine(**options)
    rig.change(engine, traits=STAYS)
    return engine


async def test_its_stream_finishes_where_it_is_during_a_drain(rig):
    first = await plain_engine(rig, steps=10)
    reading = await rig.held_stream(first)
    other = await rig.engine()
    rig.drain(first)
    await rig.client.chat.completions.create(**CHAT)  # time enough for a move
    first.allow()
    assert (await reading).text == (await uncut()).text
    assert other.taken
    await rig.counted(completed=2)


async def test_its_stream_ends_cleanly_if_it_dies(rig):
    first = await plain_engine(rig, steps=10)
    reading = await rig.held_stream(first)
    other = await rig.engine()
    await first.kill()
    assert ((await reading).endings(), other.taken) == (CUT, 0)
    await rig.counted(truncated=1)


async def test_a_request_that_has_not_begun_leaves_it_and_can_then_be_continued(rig):
    first = await plain_engine(rig, steps=0)
    reading = rig.stream()
    await eventually(lambda: first.held)
    second = await rig.engine(steps=10)
    rig.drain(first)
    await eventually(lambda: second.held and reading.chunks)
    await rig.engine()
    rig.drain(second)
    assert (await reading).text == (await uncut()).text
    await rig.counted(continued=1)


async def test_no_stream_is_continued_on_it(start):
    rig = await start(replicaWait="0s")
    first = await rig.engine(steps=10)
    reading = await rig.held_stream(first)
    other = await plain_engine(rig)
    await first.kill()
    assert ((await reading).endings(), other.taken) == (CUT, 0)


async def test_nor_when_the_stream_came_from_it_before_it_began(start):
    rig = await start(replicaWait="0s")
    first = await plain_engine(rig, steps=0)
    reading = rig.stream()
    await eventually(lambda: first.held)
    second = await rig.engine(steps=10)
    rig.drain(first)
    await eventually(lambda: second.held and reading.chunks and not first.held)
    first.allow()
    await second.kill()
    assert ((await reading).endings(), first.taken) == (CUT, 0)


async def test_it_is_sent_none_of_vllms_fields_and_is_probed_at_its_own_path(start):
    rig, bodies, probed = await start(stallTimeout="8s"), [], asyncio.Queue()

    async def server(request):
        if request.method == "GET":
            probed.put_nowait(request.path)
            return web.Response()
        bodies.append(await request.json())
        bodies.append(await probed.get())
        choice = {"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}
        return web.Response(text=f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n")

    rig.lend(server, await rig.server(server))
    rig.change(server, traits=EngineTraits(False, "/v1/up"))
    assert (await rig.stream()).text == "Hi"
    assert bodies == [{**CHAT, "stream": True, "stream_options": {"include_usage": True}}, "/v1/up"]


async def test_it_may_finish_a_long_request_after_sigterm_has_failed_its_health_path(start):
    rig, probes = await start(stallTimeout="0.2s", replicaWait="0s"), asyncio.Queue()

    async def server(request):
        if request.method == "GET":
            probes.put_nowait(request.path)
            return web.Response(status=503)
        rig.drain(server)
        for _ in range(5):  # two stall timeouts at least
            await probes.get()
        return web.json_response({"id": "finished", "choices": []})

    rig.lend(server, await rig.server(server))
    rig.change(server, traits=STAYS)
    assert (await rig.client.chat.completions.create(**CHAT)).id == "finished"


def test_a_pause_after_it_has_stopped_listening_does_not_cut_its_streams():
    stopping = Upstream("a", "", continues=False, draining=True, reachable=False)
    assert give_up_timeout(stopping, 10, 10, has_token=True) == 10
