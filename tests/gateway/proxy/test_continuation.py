"""Streams that reason, call tools or have several choices, and engines that would garble them."""

import asyncio
import json
import re

import aiohttp
import attrs
import pytest

from tests.gateway.rig import CHAT, MODEL, PLAIN, TOOLS, Leashed, uncut
from tests.gateway.tap import Engine, Tap, ignore_ids
from tests.support import eventually

USAGE = {"stream_options": {"include_usage": True}}
JSON = {"response_format": {"type": "json_object"}}
HOLD_BACK = {"models": {MODEL: {"holdBack": True}}}
THINKS = {"reasoning_tokens": 12, "answer_tokens": 12}
PICTURE = [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "text", "text": " Hi"}]


@pytest.fixture
async def engine_with():
    engines = []

    async def start(**options):
        engines.append(Leashed(**options))
        return Engine(f"http://127.0.0.1:{await engines[-1].start('127.0.0.1', 0)}")

    yield start
    for each in engines:
        await each.kill()


@pytest.mark.parametrize(
    ("fields", "options", "settings"),
    [
        pytest.param({}, THINKS, {}, id="reasoning"),
        pytest.param({}, {**THINKS, "stream_interval": 2}, {}, id="several tokens in an event"),
        pytest.param({"stop": ["never said"]}, THINKS, {}, id="a stop string"),
        pytest.param({"n": 3}, {"reasoning_tokens": 2, "answer_tokens": 5}, {}, id="three choices"),
        pytest.param({"tools": TOOLS}, THINKS, HOLD_BACK, id="a tool call"),
        pytest.param({"n": 2, **JSON}, {"answer_tokens": 6}, HOLD_BACK, id="structured choices"),
        pytest.param(JSON, THINKS, HOLD_BACK, id="structured output after a thought"),
    ],
)
async def test_a_stream_is_whole_wherever_its_engine_dies(engine_with, fields, options, settings):
    engine, request = await engine_with(**options), CHAT | USAGE | fields
    expected = await engine.uncut(request)
    for after in range(2, len(expected.chunks) - 1, 2):
        reading, second = await engine.killed(request, after, settings)
        assert reading.whole == expected.whole, after
        assert second.asked


async def test_an_event_that_ends_inside_a_character_is_continued_from_before_that(engine_with):
    engine = await engine_with(stream_interval=2)
    for number in range(500):
        request = PLAIN | USAGE | {"prompt": f"Number {number}", "max_tokens": 6}
        texts = [
            c["text"] for each in (await engine.uncut(request)).chunks for c in each["choices"]
        ]
        if texts[1].startswith(" 🙂 "):  # and a second token, so its first half came earlier
            break
    reading, second = await engine.killed(request, 1)
    assert reading.whole == (await engine.uncut(request)).whole
    assert [body["max_tokens"] for body in second.asked] == [5]


async def test_a_chat_with_media_goes_on_by_text(engine_with):
    engine = await engine_with()
    request = CHAT | USAGE | {"messages": [{"role": "user", "content": PICTURE}]}
    reading, second = await engine.killed(request, 9)
    assert reading.whole == (await engine.uncut(request)).whole
    assert [body["continue_final_message"] for body in second.asked] == [True]


def drop_reasoning(body):
    ignore_ids(body)
    body.get("messages", [{}])[-1].pop("reasoning", None)


def start_again(body):
    """As gpt-oss does with text."""
    ignore_ids(body)
    if body.pop("continue_final_message", None):
        body.update(messages=body["messages"][:-1], add_generation_prompt=True)


def swallow(reply):
    """As a parser does that starts by waiting for a header."""
    return re.sub(rb'"delta":\{"(?:content|reasoning)":"[^"]+"\}', b'"delta":{}', reply)


def another_vocabulary(body):
    ignore_ids(body)
    body["tokens"] = [each + 1 for each in body.get("tokens", ())]


@pytest.mark.parametrize(
    ("after", "second"),
    [
        (6, {"edit": ignore_ids}),
        (18, {"edit": drop_reasoning}),
        (18, {"edit": start_again}),
        (18, {"rewrite": lambda reply: reply.replace(b'{"prompt":"', b'{"prompt":"<|channel|>')}),
        (6, {"rewrite": swallow}),
        (18, {"rewrite": swallow}),
        (6, {"rewrite": lambda reply: reply.replace(b'"reasoning":', b'"content":')}),
        (18, {"rewrite": lambda reply: reply.replace(b'"content":" ', b'"reasoning":" ')}),
    ],
    ids=[
        "a thought cannot go by text",
        "the template drops reasoning",
        "the answer starts again",
        "it is gpt-oss",
        "the parser swallows a thought",
        "the parser swallows the answer",
        "a thought becomes the answer",
        "the answer becomes a thought",
    ],
)
async def test_a_stream_stays_if_its_continuation_would_be_wrong(engine_with, after, second):
    engine, request = await engine_with(**THINKS), CHAT | USAGE
    reading, _ = await engine.drained(request, after, **second)
    assert reading.whole == (await engine.uncut(request)).whole


async def test_with_its_engine_dead_it_is_cut_short_rather_than_garbled(engine_with):
    engine = await engine_with(**THINKS)
    reading, second = await engine.killed(CHAT, 18, {"replicaWait": "1s"}, edit=another_vocabulary)
    assert (reading.endings(), second.asked) == ([("length", "preempted")], [])
    assert (await engine.uncut(CHAT)).text.startswith(reading.text)


async def test_a_stream_that_could_not_move_in_its_thought_moves_in_its_answer(rig, engine_with):
    first = await rig.engine(steps=5, **THINKS)
    reading = await rig.held_stream(first)
    second = await Tap(await engine_with(**THINKS), edit=ignore_ids).lend(rig)
    rig.drain(first)
    await eventually(lambda: second.asked)
    first.allow(12)
    assert (await reading).whole == (await uncut(**THINKS)).whole
    await rig.counted(continued=1)


@pytest.mark.parametrize("change", ["model", "tokenizer"])
async def test_a_stream_does_not_move_to_another_model_of_the_same_name(rig, change):
    def set_tokenizer(engine, name):
        rig.change(engine, traits=attrs.evolve(rig.borrower(engine).traits, tokenizer=name))

    first = await rig.engine(steps=8)
    set_tokenizer(first, "old")
    reading = await rig.held_stream(first)
    other = await rig.engine()
    rig.change(other, model="other") if change == "model" else set_tokenizer(other, "new")
    rig.drain(first)
    await rig.engine()
    assert (await reading).text == (await uncut()).text
    assert not other.taken


async def test_each_choice_moves_again_and_frees_its_engine(rig):
    engine = await rig.engine(steps=6)
    reading = await rig.held_stream(engine, n=3, **USAGE)
    for steps in (15, 1000):
        old, engine = engine, await rig.engine(steps=0)
        rig.drain(old)
        await eventually(lambda engine=engine: engine.held, 3)  # so that they share the steps
        engine.allow(steps)
        await eventually(lambda old=old: old.in_flight, 0)
    assert (await reading).whole == (await uncut(CHAT, {"n": 3, **USAGE})).whole
    await eventually(lambda: [each.load for _, each in rig.gateway.router.replicas()], [0, 0, 0])


async def test_a_long_prompts_ids_do_not_go_to_the_decoding_process(rig, monkeypatch):
    monkeypatch.setattr("gpupoold.gateway.worker._start", None)
    request = CHAT | {"messages": [{"role": "user", "content": " word" * 5000}]}
    first = await rig.engine(steps=8)
    reading = await rig.held_stream(first, request)
    await rig.engine()
    rig.drain(first)
    assert (await reading).whole == (await uncut(request)).whole


async def test_a_tool_call_that_is_held_back_frees_a_draining_engine_at_once(start):
    rig = await start(**HOLD_BACK)
    first = await rig.engine(steps=12)
    reading = await rig.held_stream(first, tools=TOOLS, **USAGE)
    assert not reading.choice()["calls"]
    await rig.engine()
    rig.drain(first)
    assert (await reading).whole == (await uncut(CHAT, {"tools": TOOLS, **USAGE})).whole
    await rig.counted(continued=1)


async def test_a_call_moves_although_the_parser_says_nothing_until_it_is_whole(engine_with):
    def silent(reply):
        return re.sub(rb'"delta":\{"tool_calls":.*?\}\]\},', b'"delta":{},', reply, count=30)

    engine = await engine_with()
    reading, _ = await engine.killed(CHAT | {"tools": TOOLS}, 9, HOLD_BACK, rewrite=silent)
    assert reading.endings() == [("tool_calls", None)]


async def test_gpt_oss_is_held_back_whole_and_starts_again(start, engine_with):
    def harmony(reply):
        return re.sub(rb'("prompt_token_ids":\[[\d,]+)', rb"\1,200006,173781", reply)

    rig, engine = await start(**HOLD_BACK), await engine_with(**THINKS)
    first = await Tap(engine, 18, rewrite=harmony).lend(rig)
    reading = rig.stream()
    await first.paused.wait()
    await Tap(engine, rewrite=harmony).lend(rig)
    first.dies = True
    first.go_on.set()
    assert (await reading).whole == (await engine.uncut(CHAT)).whole
    await rig.counted(retried=1)


async def test_the_old_engine_is_kept_for_a_verdict_only_until_one_move_has_passed(rig):
    first = await rig.engine(steps=8)
    reading = await rig.held_stream(first)
    second = await rig.engine(steps=0)
    rig.drain(first)
    await eventually(lambda: second.held)
    assert first.in_flight
    second.allow(8)
    await eventually(lambda: first.in_flight, 0)
    third = await rig.engine(steps=0)
    rig.drain(second)
    await eventually(lambda: second.in_flight, 0)
    third.allow()
    assert (await reading).whole == (await uncut()).whole


async def test_the_old_engine_is_not_kept_for_a_second_replica_that_is_slow_to_accept(
    rig, monkeypatch
):
    async def deaf(request):
        await asyncio.Future()

    first = await rig.engine(steps=6)
    reading = await rig.held_stream(first)
    second = await rig.engine(steps=0)
    monkeypatch.setattr("gpupoold.gateway.proxy.overlap._OVERLAP", 600)
    rig.drain(first)
    await eventually(lambda: second.held)
    monkeypatch.setattr("gpupoold.gateway.proxy.overlap._OVERLAP", 0.05)
    rig.lend(deaf, await rig.server(deaf))
    rig.drain(second)
    await eventually(lambda: first.in_flight, 0)
    reading.hang_up()


async def test_with_no_room_what_is_held_back_goes_out(start):
    rig = await start(maxBufferedSize="1Mi", **HOLD_BACK)
    engine = await rig.engine(steps=900, answer_tokens=1000)
    reading = await rig.held_stream(engine, user="x" * 950_000, **JSON)
    engine.allow()
    assert (await reading).whole == (await uncut(CHAT, JSON, answer_tokens=1000)).whole


@pytest.mark.parametrize("replaced", [True, False])
async def test_comments_keep_a_held_stream_alive_and_an_error_is_then_an_event(
    start, monkeypatch, replaced
):
    monkeypatch.setattr("gpupoold.gateway.proxy.exchange._KEEP_ALIVE", 0.001)
    rig = await start(replicaWait="0s", **HOLD_BACK)
    first = await rig.engine(answer_tokens=20_000, tokens_per_second=100)
    url, body = f"{rig.url}/chat/completions", CHAT | JSON | {"stream": True}
    async with aiohttp.request("POST", url, json=body) as response:
        assert await response.content.readuntil(b"\n\n") == b": keep-alive\n\n"
        if replaced:
            await rig.engine()
        await first.kill()
        *events, done = re.findall(r"^data: (.*)", await response.text(), re.MULTILINE)
    assert done == "[DONE]"
    if replaced:
        assert [*map(json.loads, events)][-1]["choices"][0]["finish_reason"] == "stop"
        await rig.counted(retried=1)
    else:
        assert [json.loads(each)["error"]["code"] for each in events] == ["no_replica"]
        await rig.counted(failed=1)
