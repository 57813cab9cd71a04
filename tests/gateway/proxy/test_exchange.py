"""What becomes of a request whose engine drains, dies or stalls, as the official client sees it."""

import asyncio
import json

import openai
import pytest
from aiohttp import web

from tests.gateway.rig import CHAT, MODEL, PLAIN, TOOLS, uncut
from tests.support import eventually

USAGE = {"stream_options": {"include_usage": True}}
PREEMPTED = [("length", "preempted")]
QUICK = {"stallTimeout": "400ms"}
both_routes = pytest.mark.parametrize("body", [CHAT, PLAIN], ids=["chat", "completions"])


async def drain(rig, engine):
    rig.drain(engine)


async def preempt(rig, engine):
    rig.change(engine, preempted=True)


async def kill(rig, engine):
    await engine.kill()


async def vanish(rig, engine):
    rig.remove(engine)


@both_routes
@pytest.mark.parametrize("end", [drain, preempt, kill, vanish])
async def test_a_text_stream_is_continued_as_if_it_had_never_moved(rig, body, end):
    fields = {"max_tokens": 30, **USAGE}
    first = await rig.engine(steps=12)
    reading = await rig.held_stream(first, body, **fields)
    await rig.engine()

    await end(rig, first)

    assert (await reading).summary == (await uncut(body, fields)).summary
    await eventually(lambda: first.in_flight, 0)
    await rig.counted(continued=1)


@pytest.mark.parametrize(
    "fields", [{}, {"max_tokens": None}, {"extra_body": {"max_completion_tokens": 2}}]
)
async def test_the_default_length_of_a_completion_does_not_start_afresh(rig, fields):
    first = await rig.engine(steps=9)
    reading = await rig.held_stream(first, PLAIN, **fields)
    await rig.engine()
    rig.drain(first)
    assert (await reading).summary == (await uncut(PLAIN, fields)).summary
    assert not reading.usages
    await eventually(lambda: rig.metric("gpupoold_gateway_tokens_total", kind="completion"), 16)
    assert rig.metric("gpupoold_gateway_tokens_total", kind="prompt") == 3


async def test_a_stream_moves_again_until_its_limit_and_then_stays(start):
    rig = await start(maxMoves=2)
    engine = await rig.engine(steps=6)
    reading = await rig.held_stream(engine, **USAGE)
    for _ in range(2):
        old, engine, seen = engine, await rig.engine(steps=6), len(reading.chunks)
        rig.drain(old)
        await eventually(lambda e=engine, seen=seen: e.held and len(reading.chunks) > seen)
    spare = await rig.engine()

    rig.drain(engine)
    engine.allow()

    assert (await reading).summary == (await uncut(CHAT, USAGE)).summary
    assert not spare.taken


async def test_a_stop_string_still_ends_a_stream_that_moved_in_the_middle_of_it(rig):
    words = (await uncut()).text.split(" ")
    fields = {"stop": [" ".join(words[12:15])]}
    expected = await uncut(CHAT, fields)
    tokens = (await uncut(CHAT, {**fields, **USAGE})).usages[0]["completion_tokens"]
    for steps in range(tokens - 4, tokens + 1):
        first = await rig.engine(steps=steps)
        reading = await rig.held_stream(first, **fields)
        second = await rig.engine()
        rig.drain(first)
        assert (await reading).summary == expected.summary
        rig.drain(second)
    assert expected.endings() == [("stop", fields["stop"][0])]


@both_routes
@pytest.mark.parametrize("steps", range(14, 20))
async def test_tokens_withheld_for_a_stop_string_count_once(rig, body, steps):
    fields = {"stop": ["never written"], "max_tokens": 30, **USAGE}
    first = await rig.engine(steps=steps)
    reading = await rig.held_stream(first, body, **fields)
    await eventually(lambda: len(reading.text) > 25)
    await rig.engine()

    rig.drain(first)

    assert (await reading).summary == (await uncut(body, fields)).summary
    await rig.counted(continued=1)


@pytest.mark.parametrize("end", [drain, kill])
async def test_requests_that_have_been_sent_nothing_are_sent_again(rig, end):
    first = await rig.engine(steps=0)
    calls = asyncio.gather(
        rig.client.chat.completions.create(**CHAT),
        rig.client.completions.create(**PLAIN),
        rig.client.embeddings.create(model=MODEL, input=["one two", "three"]),
        rig.stream(n=2),
    )
    await eventually(lambda: first.held, 4)
    await rig.engine()

    await end(rig, first)

    chat, plain, embeddings, reading = await calls
    assert chat.choices[0].message.content == (await uncut()).text
    assert plain.choices[0].text == (await uncut(PLAIN)).text
    assert [len(each.embedding) for each in embeddings.data] == [8, 8]
    assert reading.joined("content", 1) == reading.text == chat.choices[0].message.content
    await eventually(lambda: first.in_flight, 0)
    await rig.counted(retried=4)


async def test_with_no_other_replica_requests_run_on_through_the_drain(rig):
    only = await rig.engine(steps=8)
    reading = await rig.held_stream(only)
    whole = asyncio.create_task(rig.client.chat.completions.create(**CHAT))
    await eventually(lambda: only.held, 2)

    rig.drain(only)
    only.allow()

    assert (await reading).text == (await whole).choices[0].message.content == (await uncut()).text
    await rig.counted(completed=2)


async def test_a_stream_on_a_draining_replica_moves_when_another_becomes_ready(rig):
    first = await rig.engine(steps=8)
    reading = await rig.held_stream(first)
    rig.drain(first)
    await rig.engine()
    assert (await reading).text == (await uncut()).text


async def test_a_stream_whose_engine_died_waits_for_the_next_replica(rig):
    first = await rig.engine(steps=8)
    reading = await rig.held_stream(first)
    await first.kill()
    await eventually(lambda: rig.metric("gpupoold_gateway_replicas"), 0)
    await rig.engine()
    assert (await reading).text == (await uncut()).text


@pytest.mark.parametrize(
    "fields",
    [
        {"extra_body": {"echo": True}},
        {"response_format": {"type": "json_object"}},
        {"tools": TOOLS},
    ],
    ids=["echo", "structured output", "inside a tool call"],
)
async def test_a_stream_that_cannot_be_continued_runs_on(rig, fields):
    first = await rig.engine(steps=12)
    reading = await rig.held_stream(first, **fields)
    await eventually(lambda: len(reading.chunks) > 8)
    spare = await rig.engine()

    rig.drain(first)
    first.allow()

    assert (await reading).summary == (await uncut(CHAT, fields)).summary
    assert not spare.taken
    await rig.counted(completed=1)


@pytest.mark.parametrize("silently", [False, True])
async def test_a_stream_that_sigterm_cuts_ends_cleanly_and_frees_the_engine(rig, silently):
    first = await rig.engine(steps=6)
    reading = await rig.held_stream(first, n=2, extra_body={"echo": True}, **USAGE)
    await rig.engine()

    rig.drain(first)
    first.sigterm(silently)
    first.allow()

    await reading
    assert reading.endings(0) == reading.endings(1) == PREEMPTED
    assert (await uncut()).text.startswith(reading.text)
    assert [usage["completion_tokens"] for usage in reading.usages] == [10]
    await first.exited()
    await rig.counted(truncated=1)


@both_routes
async def test_a_stream_with_nowhere_to_go_ends_cleanly(start, body):
    rig = await start(replicaWait="50ms")
    only = await rig.engine(steps=6)
    reading = await rig.held_stream(only, body)
    await only.kill()
    assert (await reading).endings() == PREEMPTED
    assert reading.summary["identities"] == 1
    await rig.counted(truncated=1)


async def test_a_reasoning_stream_moves_once_it_is_in_its_answer(rig):
    first = await rig.engine(steps=5, reasoning_tokens=10)
    reading = await rig.held_stream(first, **USAGE)
    await rig.engine(reasoning_tokens=10)

    rig.drain(first)
    first.allow(12)

    assert (await reading).summary == (await uncut(CHAT, USAGE, reasoning_tokens=10)).summary
    assert reading.joined("reasoning")
    await rig.counted(continued=1)


def sse(*events):
    return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events))


@pytest.mark.parametrize(
    "reply",
    [
        lambda: web.json_response({"error": {"message": "no such template"}}, status=400),
        lambda: web.Response(status=500),
        lambda: sse({"choices": [{"delta": {"reasoning": "Let me think again"}}]}),
    ],
    ids=["refuses", "fails", "starts to reason again"],
)
async def test_a_stream_goes_back_if_the_next_engine_will_not_continue_it(rig, reply, monkeypatch):
    monkeypatch.setattr("gpupoold.gateway.proxy.overlap._OVERLAP", 600)
    asked = asyncio.Event()

    async def unwilling(request):
        asked.set()
        return reply()

    first = await rig.engine(steps=12, reasoning_tokens=3)
    reading = await rig.held_stream(first)
    rig.lend(unwilling, await rig.server(unwilling))

    rig.drain(first)
    await asked.wait()
    first.allow()

    assert (await reading).summary == (await uncut(reasoning_tokens=3)).summary
    await rig.counted(completed=1)


async def test_a_replica_that_is_slow_to_accept_does_not_keep_the_tenant_waiting(rig, monkeypatch):
    monkeypatch.setattr("gpupoold.gateway.proxy.overlap._OVERLAP", 0.05)

    async def deaf(request):
        await asyncio.Future()

    first = await rig.engine(steps=8)
    reading = await rig.held_stream(first)
    rig.lend(deaf, await rig.server(deaf))

    rig.drain(first)
    await eventually(lambda: first.in_flight, 0)
    await rig.engine()
    rig.drain(deaf)

    assert (await reading).text == (await uncut()).text


@pytest.mark.parametrize("steps", [0, 8], ids=["before its first token", "in its answer"])
async def test_a_stream_leaves_an_engine_that_stalls_but_says_it_is_healthy(start, steps):
    rig = await start(**QUICK)
    stalled = await rig.engine(steps=steps)
    reading = rig.stream()
    await eventually(lambda: stalled.held)
    await rig.engine()
    assert (await reading).text == (await uncut()).text
    await eventually(lambda: stalled.in_flight, 0)


async def test_a_request_that_is_not_streamed_leaves_an_engine_that_has_frozen(start):
    rig = await start(**QUICK)
    probed = asyncio.Event()

    async def frozen(request):
        if request.path == "/health":
            probed.set()
        await asyncio.Future()

    rig.lend(frozen, await rig.server(frozen))
    call = asyncio.create_task(rig.client.chat.completions.create(**CHAT, max_tokens=30_000))
    await probed.wait()
    await rig.engine()
    assert (await call).choices[0].message.content == (await uncut()).text


async def test_an_engine_that_comes_back_is_used_again(rig):
    async def restarting(request):
        return web.Response(status=200 if healthy else 503)

    healthy = False
    rig.lend(restarting, await rig.server(restarting))
    (_, replica), *_ = rig.gateway.router.replicas()
    replica.reachable = False
    assert rig.metric("gpupoold_gateway_replicas") == 0
    healthy = True
    await eventually(lambda: rig.metric("gpupoold_gateway_replicas"), 1)


async def test_a_request_that_breaks_engines_is_given_to_only_three(rig):
    victims = []

    async def crashing(request):
        victims.append(request.url.port)
        request.transport.abort()
        return web.Response()

    for number in range(6):
        rig.lend(number, await rig.server(crashing))
    with pytest.raises(openai.InternalServerError) as failure:
        await rig.client.with_options(max_retries=2).chat.completions.create(**CHAT, stream=True)
    assert (failure.value.status_code, failure.value.code) == (502, "engine_failed")
    assert len(victims) == len(set(victims)) == 3
    await rig.counted(failed=1)


async def test_dead_replicas_that_still_look_ready_cost_a_request_nothing(rig):
    for _ in range(6):
        await (await rig.engine()).kill()
    await rig.engine()
    assert (await rig.stream()).text == (await uncut()).text


async def test_a_whole_reply_that_was_aborted_is_asked_for_again(rig):
    async def aborting(request):
        return web.json_response({"choices": [{"text": "half", "finish_reason": "abort"}]})

    rig.lend(aborting, await rig.server(aborting))
    await rig.engine()
    reply = await rig.client.completions.create(**PLAIN)
    assert reply.choices[0].text == (await uncut(PLAIN)).text
    await rig.counted(retried=1)
