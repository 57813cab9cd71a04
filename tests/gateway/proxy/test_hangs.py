"""An engine that passes its health check and generates nothing, and those that only look so."""

import asyncio

import openai
import pytest
from aiohttp import web

from gpupoold.gateway.proxy.monitor import StallMonitor
from tests.gateway.rig import CHAT, MODEL, uncut
from tests.support import eventually

QUICK = {"stallTimeout": "200ms"}
# No timeout of its own moves this request within a test.
LONG = {**CHAT, "max_tokens": 30_000}
REPLY = {"choices": [{"message": {"content": "done"}}]}


@pytest.fixture(autouse=True)
def always_healthy(monkeypatch):
    """On a busy machine a health check could miss so short a timeout."""
    monkeypatch.setattr(StallMonitor, "_probe", lambda *_: asyncio.sleep(0))


class Scripted:
    """Keeps clients waiting until `answer` is set. It has `counter` on its page, if any."""

    def __init__(self, counter="generation_tokens_total", step=0, probes=None):
        """`probes` has the status for a probe on each path. On any other, a probe waits."""
        self.counter, self.step, self.probes = counter, step, probes or {}
        self.answer = asyncio.Event()
        self.scrapes = self.asked = 0

    async def lend(self, rig):
        rig.lend(self, await rig.server(self.handle))
        *_, self.replica = rig.gateway.router.replicas_of(MODEL)
        return self

    async def handle(self, request):
        if request.path == "/metrics" and self.counter:
            self.scrapes += 1
            return web.Response(text=f'vllm:{self.counter}{{a="b"}} {self.scrapes * self.step}\n')
        if request.method == "GET":
            return web.Response()
        if request.path in self.probes:
            return web.json_response({}, status=self.probes[request.path])
        self.asked += "chat" in request.path
        await self.answer.wait()
        return web.json_response(REPLY)


def ask(rig, body=LONG):
    async def text():
        return (await rig.client.chat.completions.create(**body)).choices[0].message.content

    return asyncio.create_task(text())


def in_service(rig):
    return rig.metric("gpupoold_gateway_replicas")


async def test_a_hung_engine_loses_its_requests_and_gets_none_until_it_generates_again(start):
    rig = await start(**QUICK)
    hung = await rig.engine(steps=0)
    call = ask(rig)
    await eventually(lambda: in_service(rig), 0)

    await rig.engine()
    assert await call == (await uncut()).text
    assert [await ask(rig) for _ in range(3)] == [(await uncut()).text] * 3

    hung.allow()
    await eventually(lambda: in_service(rig), 2)


async def test_a_hung_engine_that_drains_is_left_with_no_request_even_one_that_cannot_move(start):
    rig = await start(**QUICK, replicaWait="0s")
    hung = await rig.engine(steps=0)
    call = ask(rig)
    await eventually(lambda: in_service(rig), 0)

    rig.drain(hung)

    with pytest.raises(openai.InternalServerError) as refusal:
        await call
    assert refusal.value.code == "no_replica"
    await eventually(lambda: hung.in_flight, 0)


@pytest.mark.parametrize(
    "script",
    [
        {"step": 1},
        {"counter": "kv_cache_usage_perc", "step": 0.01},
        {"probes": {"/v1/completions": 200}},
        {"probes": {"/v1/completions": 404, "/v1/embeddings": 200}},
    ],
    ids=["a queue or a long answer", "a long prefill", "one stuck request", "and no generation"],
)
async def test_an_engine_that_is_silent_but_works_keeps_its_request(start, script):
    rig = await start(**QUICK)
    slow = await Scripted(**script).lend(rig)
    call = ask(rig)
    await eventually(lambda: slow.asked)
    if slow.probes:  # whose answer must not race with the verdict
        await eventually(lambda: slow.scrapes > 25 and not slow.replica.hung)
    else:
        await rig.engine()
        await eventually(lambda: slow.scrapes > 25)
    slow.answer.set()
    assert (await call, slow.asked) == ("done", 1)


async def test_an_engine_with_no_counters_is_avoided_while_it_gives_no_token(start):
    rig = await start(**QUICK)
    silent = await Scripted(counter=None).lend(rig)
    waiting = ask(rig)
    await eventually(lambda: silent.replica.silent)
    other = await Scripted(step=1).lend(rig)

    calls = [ask(rig) for _ in range(3)]

    await eventually(lambda: other.asked, 3)
    assert in_service(rig) == 2  # for all we know, it has a queue
    silent.answer.set()
    other.answer.set()
    assert await asyncio.gather(waiting, *calls) == ["done"] * 4
    await eventually(lambda: silent.replica.silent, False)


async def test_an_engine_that_fails_every_request_is_taken_out_too(start):
    rig = await start(**QUICK, replicaWait="0s")
    failing = dict.fromkeys(("/v1/chat/completions", "/v1/completions"), 500)
    broken = await Scripted(probes=failing).lend(rig)

    async def taken_out():
        with pytest.raises(openai.InternalServerError):
            await ask(rig)
        return broken.replica.hung

    await eventually(taken_out)


async def test_a_request_that_hangs_engines_is_given_to_only_two(start):
    rig = await start(**QUICK)
    engines = [await Scripted().lend(rig) for _ in range(4)]
    with pytest.raises(openai.InternalServerError) as failure:
        await ask(rig)
    assert failure.value.code == "engine_failed"
    assert sorted(each.asked for each in engines) == [0, 0, 1, 1]
    assert in_service(rig) == 2
