"""Real vLLM's tokens go from socket to socket, and such a stream is still watched."""

import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from benchmarks.gateway_cost import recordings
from gpupoold.gateway.protocols.stream import ResumableStream
from gpupoold.gateway.proxy.attempt import Attempt

EVENTS = recordings.events("plain", "gateway")


@asynccontextmanager
async def in_step(rig, **fields):
    """Yields a function that has the engine send events, and returns the client's last."""
    events = asyncio.Queue()

    async def engine(request):
        await request.release()
        response = web.StreamResponse()
        await response.prepare(request)
        while request.method == "POST":
            await response.write(b"data: %b\n\n" % await events.get())
        return response

    async def read():
        return json.loads((await reply.content.readuntil(b"\n\n")).removeprefix(b"data: "))

    async def step(*several):
        events.put_nowait(b"\n\ndata: ".join(several))
        return [await read() for _ in several][-1]

    rig.lend(engine, await rig.server(engine))
    for data in EVENTS[:2]:
        events.put_nowait(data)
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{rig.url}/chat/completions", json=recordings.REQUEST | fields) as reply,
    ):
        await read(), await read()
        yield step


async def test_no_token_between_the_first_and_the_last_wakes_the_task(rig, monkeypatch):
    async with in_step(rig) as step:
        monkeypatch.setattr(ResumableStream, "feed", lambda *_: pytest.fail("it was woken"))
        got = [await step(data) for data in EVENTS[2:-3]]
    direct = map(json.loads, recordings.events("plain", "client")[2:-3])
    assert [event | {"id": ""} for event in got] == [event | {"id": ""} for event in direct]


async def test_tokens_that_have_piled_up_need_no_turn_of_their_own(rig, monkeypatch):
    fed, feed = [], ResumableStream.feed
    async with in_step(rig) as step:
        # The task reads just the first, and finds that the others have come meanwhile.
        monkeypatch.setattr(Attempt.read, "__defaults__", (len(b"data: %b\n\n" % EVENTS[4]),))
        await step(*EVENTS[2:4])
        monkeypatch.setattr(ResumableStream, "feed", lambda *given: fed.append(feed(*given)))
        last = await step(*EVENTS[4:40])
    assert last["choices"][0]["delta"] == json.loads(EVENTS[39])["choices"][0]["delta"]
    assert len(fed) == 1


async def test_the_text_that_is_kept_for_a_move_counts_against_the_limit(start, monkeypatch):
    rig = await start(maxBufferedSize="1Mi", maxBodySize="1Mi")
    forgotten, forget = [], ResumableStream.forget
    monkeypatch.setattr(ResumableStream, "forget", lambda self: forgotten.append(forget(self)))
    data = EVENTS[1].replace(b"Title", b"word" * 50)
    async with in_step(rig, user="x" * 1_000_000) as step, asyncio.timeout(60):
        while not forgotten:  # which takes a tick
            await step(data)
        assert (await step(data))["choices"][0]["delta"]["content"] == "word" * 50
