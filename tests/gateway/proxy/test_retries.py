"""A request is no worse off for having tried another place."""

import asyncio

import openai
import pytest
from aiohttp import web

from tests.gateway.rig import CHAT, MODEL, uncut
from tests.support import eventually

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Unwilling:
    """An upstream that answers with `status`, once it is let."""

    def __init__(self, status=503):
        self.status = status
        self.asked = 0
        self.let = asyncio.Event()
        self.let.set()

    async def handle(self, request):
        if request.method == "GET" or request.path == "/v1/completions":
            return web.Response()
        self.asked += 1
        await self.let.wait()
        return web.Response(status=self.status)


def falling_back_to(port):
    return {MODEL: {"fallbacks": [{"url": f"http://127.0.0.1:{port}/v1"}]}}


def answer(rig, stream):
    async def text():
        if stream:
            return (await rig.stream()).text
        return (await rig.client.chat.completions.create(**CHAT)).choices[0].message.content

    return asyncio.create_task(text())


def loads(rig):
    return [replica.load for _, replica in rig.gateway.router.replicas()]


@both_ways
@pytest.mark.parametrize("status", [400, 500, 503])
async def test_the_last_replica_keeps_a_request_that_the_fallback_refuses(
    rig, start, monkeypatch, stream, status
):
    monkeypatch.setattr("gpupoold.gateway.proxy.overlap._OVERLAP", 600)
    fallback = Unwilling(status)
    near = await start(models=falling_back_to(await rig.server(fallback.handle)))
    only = await near.engine(steps=0)
    call = answer(near, stream)
    await eventually(lambda: only.held)

    near.drain(only)
    await eventually(lambda: fallback.asked)
    assert loads(near) == [1]
    only.allow()

    assert await call == (await uncut()).text


@both_ways
async def test_a_request_goes_back_to_a_replica_that_it_let_go_and_then_stays(
    start, monkeypatch, stream
):
    monkeypatch.setattr("gpupoold.gateway.proxy.retries._BACKOFF", 600)
    rig, other = await start(), Unwilling()
    other.let.clear()
    first = await rig.engine(steps=0)
    call = answer(rig, stream)
    await eventually(lambda: first.held)
    rig.lend(other, await rig.server(other.handle))
    rig.drain(first)
    await eventually(lambda: other.asked and not first.in_flight)

    other.let.set()
    await eventually(lambda: first.held)
    monkeypatch.setattr("gpupoold.gateway.proxy.retries._BACKOFF", 0)
    rig.drain(first)  # any news of it makes its requests look around
    first.allow()

    assert await call == (await uncut()).text
    assert other.asked == 1


async def test_a_fallback_that_is_slow_to_accept_does_not_keep_the_tenant_waiting(
    rig, start, monkeypatch
):
    monkeypatch.setattr("gpupoold.gateway.proxy.overlap._OVERLAP", 0.05)
    far = await rig.engine(steps=0)
    near = await start(models=falling_back_to(far.port))
    only = await near.engine(steps=0)
    call = answer(near, stream=False)
    await eventually(lambda: only.held)

    near.drain(only)
    await eventually(lambda: only.in_flight, 0)
    far.allow()

    assert await call == (await uncut()).text


async def test_no_request_leaves_for_a_fallback_that_has_just_failed(rig, start):
    fallback = Unwilling()
    near = await start(models=falling_back_to(await rig.server(fallback.handle)))
    call = answer(near, stream=False)
    await eventually(lambda: fallback.asked)
    only = await near.engine(steps=0)
    await eventually(lambda: only.held)
    later, asked = answer(near, stream=False), fallback.asked
    await eventually(lambda: only.held, 2)

    near.drain(only)
    only.allow()

    assert await call == await later == (await uncut()).text
    assert fallback.asked == asked


async def test_a_request_that_stalls_on_the_only_replica_goes_to_the_fallback(rig, start):
    far, stalled = await rig.engine(), Unwilling()
    stalled.let.clear()
    near = await start(stallTimeout="400ms", models=falling_back_to(far.port))
    near.lend(stalled, await near.server(stalled.handle))
    assert await answer(near, stream=True) == (await uncut()).text
    assert stalled.asked == 1


async def test_a_whole_reply_leaves_a_drain_for_a_replica_that_once_turned_it_away(
    start, monkeypatch
):
    monkeypatch.setattr("gpupoold.gateway.proxy.retries._BACKOFF", 600)
    rig, once = await start(replicaWait="0s"), Unwilling()
    rig.lend(once, await rig.server(once.handle))
    second = await rig.engine(steps=0)
    call = answer(rig, stream=False)
    await eventually(lambda: once.asked and second.held)
    recovered = await rig.engine()
    rig.remove(recovered)  # so that it is known only as `once`
    rig.change(once, address=f"127.0.0.1:{recovered.port}")
    monkeypatch.setattr("gpupoold.gateway.proxy.retries._BACKOFF", 0)

    rig.drain(second)

    await eventually(lambda: second.in_flight, 0)
    assert await call == (await uncut()).text


@pytest.mark.parametrize("replicas", [1, 3])
async def test_a_request_that_crashes_engines_gets_three_tries_behind_a_fallback_too(
    start, monkeypatch, replicas
):
    monkeypatch.setattr("gpupoold.gateway.proxy.retries._BACKOFF", 0)
    far, crashing = await start(), Unwilling(500)
    for number in range(replicas):
        far.lend(number, await far.server(crashing.handle))
    near = await start(models=falling_back_to(far.address.port))
    with pytest.raises(openai.InternalServerError) as caught:
        await answer(near, stream=False)
    assert (caught.value.status_code, crashing.asked) == (502, 3)


async def test_a_fallback_is_reached_through_the_proxy(rig, start, monkeypatch):
    hosts = []

    async def proxy(request):
        hosts.append(request.host)
        return web.json_response({"choices": [{"message": {"content": "far"}}]})

    near = await start(models={MODEL: {"fallbacks": [{"url": "http://far.invalid/v1"}]}})
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{await rig.server(proxy)}")
    monkeypatch.setenv("no_proxy", "near.invalid")
    assert (await answer(near, stream=False), hosts) == ("far", ["far.invalid"])
