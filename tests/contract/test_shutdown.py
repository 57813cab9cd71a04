"""What an engine says of its load, and how it ends."""

import asyncio
import json
import time

import pytest

from gpupoold.borrower.scripts.await_idle import connections
from gpupoold.engines.gauges import read_load
from gpupoold.engines.vllm import VLLM
from tests.gateway.rig import CHAT, MODEL, PLAIN
from tests.support import eventually

LONG = {**PLAIN, "ignore_eos": True, "max_tokens": 1000, "stream": True}
SHORT = {**LONG, "max_tokens": 12}
GREEDY = {"temperature": 0, "max_tokens": 30, "stream_options": {"include_usage": True}}
EXIT = 60  # seconds: far less than the grace period and the shutdown timeout


def ask(http, body):
    return asyncio.ensure_future(http.post("/v1/completions", json=body))


async def load(http):
    return read_load(await (await http.get("/metrics")).read(), VLLM.load_gauges)


async def ending(reply):
    """The last event of a stream that ends properly."""
    *_, last, done = (await reply.text()).strip().split("\n\n")
    assert done == "data: [DONE]"
    return json.loads(last.removeprefix("data: "))


async def hook_waits(pod):
    """Of a grace period of 4 s, it may use 2."""
    began = time.monotonic()
    assert await pod.pre_stop(grace="4s") == (0, "")
    return time.monotonic() - began >= 2


@pytest.mark.parametrize("stream", [True, False])
async def test_the_gauges_count_a_request_until_its_client_hangs_up(pod, http, stream):
    await eventually(lambda: load(http), 0)
    pod.crawl()
    async with pod.session() as other:
        asked = ask(other, {**LONG, "stream": stream})
        await eventually(lambda: load(http), 1)
        pod.hold()
        assert await hook_waits(pod)
        asked.cancel()
    pod.crawl()
    await eventually(lambda: load(http), 0, timeout=20)  # its tokens would take longer
    pod.release()
    async with asyncio.timeout(EXIT):
        assert await pod.pre_stop() == (0, "")


async def test_the_gauges_miss_a_first_prefill_and_the_hook_does_not(pod, http):
    await eventually(lambda: load(http), 0)
    pod.hold()
    reply = await ask(http, SHORT)  # its headers come before the prefill
    assert (reply.status, await load(http)) == (200, 0)
    assert await hook_waits(pod)
    pod.release()
    assert (await ending(reply))["choices"][0]["finish_reason"] == "length"


async def test_the_hook_waits_for_a_request_that_the_engine_has_not_even_read(pod, http):
    async def body():
        yield b'{"prompt": "Hello", '
        await rest.wait()
        yield b'"max_tokens": 1}'

    rest, headers = asyncio.Event(), {"Content-Type": "application/json"}
    asked = asyncio.ensure_future(http.post("/v1/completions", data=body(), headers=headers))
    await eventually(lambda: any(to == pod.ip and each[2] for to, each in connections(pod.port)))
    assert await hook_waits(pod)
    rest.set()
    assert (await asked).status == 200


async def test_sigterm_fails_the_requests_in_flight(start):
    pod = await start()
    pod.crawl()
    async with pod.session() as http:
        reply = await ask(http, LONG)
        await reply.content.readline()
        pod.sigterm()
        pod.release()
        await eventually(pod.readiness_probe, None)
        try:
            async with asyncio.timeout(5):
                last = await ending(reply)
        except TimeoutError:  # by a race, vLLM may say no more until the client hangs up
            reply.close()
        else:
            assert "error" in last or last["choices"][0]["finish_reason"] == "abort"
    await asyncio.wait_for(pod.exited(), EXIT)


async def test_with_a_shutdown_timeout_it_finishes_them_and_stays_healthy_but_takes_none(start):
    async def refused():
        return (await ask(http, {**PLAIN, "max_tokens": 1})).status

    pod = await start(args=["--shutdown-timeout=600"])
    pod.crawl()
    async with pod.session() as http:
        reply = await ask(http, {**LONG, "max_tokens": 100})
        await reply.content.readline()
        pod.sigterm()
        await eventually(refused, 500)
        assert await pod.readiness_probe() == 200
        pod.release()
        assert (await ending(reply))["choices"][0]["finish_reason"] == "length"
    await asyncio.wait_for(pod.exited(), EXIT)


async def test_a_drain_moves_the_streams_that_can_move_and_lets_the_others_finish(pod, start, rig):
    leaving = await start()
    leaving.lend(rig)
    requests = [{**CHAT, **GREEDY}, {**PLAIN, **GREEDY}, {**PLAIN, **GREEDY, "logprobs": 0}]
    uncut = await asyncio.gather(*map(rig.stream, requests))

    leaving.crawl()
    streams = list(map(rig.stream, requests))
    await eventually(lambda: leaving.crawl() or all(len(each.chunks) > 3 for each in streams))
    leaving.hold()
    pod.lend(rig)
    rig.drain(leaving)
    deleted = asyncio.create_task(leaving.delete())
    await asyncio.gather(*streams[:2])
    assert not (deleted.done() or streams[2].endings())
    leaving.release()
    await asyncio.wait_for(asyncio.gather(streams[2], deleted), EXIT)

    assert [each.summary for each in streams] == [each.summary for each in uncut]
    assert {chunk["model"] for each in streams for chunk in each.chunks} == {MODEL}
    await rig.counted(completed=4, continued=2)
