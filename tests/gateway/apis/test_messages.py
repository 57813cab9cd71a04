"""Anthropic's client, through the gateway."""

import anthropic
import pytest

from tests.gateway.apis.clients import ASKED, MESSAGE, Streaming, anthropic_client, post, summary
from tests.gateway.rig import ANSWER_TOKENS, MODEL, uncut
from tests.support import eventually

TOOLS = [{"name": "note", "input_schema": {"type": "object"}}]


async def test_a_message_says_what_chat_says_streamed_or_not(rig, messages):
    await rig.engine(reasoning_tokens=5)
    chat = await uncut(fields={"stream_options": {"include_usage": True}}, reasoning_tokens=5)
    message, stream = await messages.create(**MESSAGE), Streaming(messages.stream(**MESSAGE))
    assert summary(await stream) == summary(message)
    thought, text = message.content
    assert (thought.thinking, text.text) == (chat.joined("reasoning"), chat.text)
    assert (message.model, message.stop_reason) == (MODEL, "end_turn")

    [usage] = chat.usages
    counted = await messages.count_tokens(model=MODEL, messages=ASKED)
    assert counted.input_tokens == message.usage.input_tokens == usage["prompt_tokens"]
    assert stream.events[0].message.usage.input_tokens == usage["prompt_tokens"]
    assert message.usage.output_tokens == usage["completion_tokens"]
    await rig.counted(completed=3)
    assert rig.metric("gpupoold_gateway_tokens_total") == 2 * usage["total_tokens"]


async def test_a_tool_is_called_and_its_result_goes_back(rig, messages):
    await rig.engine()
    message = await Streaming(messages.stream(**MESSAGE, tools=TOOLS))
    assert summary(message) == summary(await messages.create(**MESSAGE, tools=TOOLS))
    _, call = message.content
    assert (message.stop_reason, call.name, [*call.input]) == ("tool_use", "note", ["text"])

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is noted"}
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    answer = await messages.create(**{**MESSAGE, "messages": ASKED + turns})
    assert answer.usage.input_tokens > message.usage.input_tokens


async def test_it_says_which_limit_ended_it(rig, messages):
    await rig.engine()
    short = await Streaming(messages.stream(**{**MESSAGE, "max_tokens": 9}))
    assert (short.stop_reason, short.usage.output_tokens) == ("max_tokens", 9)
    stop = short.content[0].text[-6:]
    stopped = await Streaming(messages.stream(**MESSAGE, stop_sequences=[stop]))
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)


@pytest.mark.parametrize("prefill", [[], [{"role": "assistant", "content": " the night"}]])
async def test_a_stream_that_moves_reads_as_one_that_did_not(rig, messages, prefill):
    asked = {**MESSAGE, "messages": ASKED + prefill}
    first = await rig.engine(steps=12)
    stream = Streaming(messages.stream(**asked))
    await eventually(lambda: first.held and stream.deltas)
    second = await rig.engine()
    rig.drain(first)
    moved = await stream
    await rig.counted(continued=1)
    assert second.taken < ANSWER_TOKENS
    assert summary(moved) == summary(await messages.create(**asked))
    assert [event.type for event in stream.events].count("message_start") == 1


async def test_a_stream_that_is_cut_ends_in_an_error_and_never_finishes_its_call(start):
    rig = await start(replicaWait="0s")
    engine = await rig.engine(steps=12)
    async with anthropic_client(rig) as client:
        stream = Streaming(client.messages.stream(**MESSAGE, tools=TOOLS))
        await eventually(lambda: any(event.type == "input_json" for event in stream.events))
        await engine.kill()
        with pytest.raises(anthropic.APIStatusError, match="preempted") as failure:
            await stream
    assert failure.value.body["error"]["type"] == "overloaded_error"
    assert [event.index for event in stream.events if event.type == "content_block_stop"] == [0]


async def test_the_beta_client_is_served_with_what_agents_add(rig):
    await rig.engine()
    cached = {"cache_control": {"type": "ephemeral"}}
    async with anthropic_client(rig) as client:
        message = await client.beta.messages.create(
            **MESSAGE,
            betas=["interleaved-thinking-2025-05-14"],
            system=[{"type": "text", "text": "Be brief.", **cached}],
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
    assert message.stop_reason == "end_turn"


async def test_the_gateways_own_errors_come_in_anthropics_shape(start, tmp_path):
    (keys := tmp_path / "keys").write_text("right\n")
    rig = await start(keys_file=keys, maxBodySize="1Mi", replicaWait="0s")
    engine = await rig.engine()

    async def error(path="/v1/messages", key="right", **fields):
        headers = {"x-api-key": key}
        status, body = await post(rig.address, path, MESSAGE | fields, headers=headers)
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
        return status, body["error"]["type"]

    assert await error(key="wrong") == (401, "authentication_error")
    assert await error(model="other") == (404, "not_found_error")
    assert await error("/v1/messages/count_tokens", model="other") == (404, "not_found_error")
    assert await error("/v1/messages/batches") == (404, "not_found_error")
    assert await error(system="x" * 2**20) == (413, "request_too_large")
    assert await error(temperature=-1) == (400, "invalid_request_error")  # the engine's
    rig.drain(engine)
    assert await error() == (503, "overloaded_error")


async def test_a_team_past_its_tokens_gets_anthropics_rate_limit_error(start, tmp_path):
    (keys := tmp_path / "keys").write_text("agents:right\n")
    rig = await start(keys_file=keys, teams={"agents": {"tokensPerMinute": 1}})
    await rig.engine()
    async with anthropic_client(rig, "right") as client:
        await client.messages.create(**MESSAGE)
        with pytest.raises(anthropic.RateLimitError) as refusal:
            await client.messages.create(**MESSAGE)
    assert refusal.value.body["error"]["type"] == "rate_limit_error"
    assert refusal.value.request_id and refusal.value.response.headers["retry-after"]


async def test_a_call_that_is_held_back_survives_a_drain(start):
    rig = await start(models={MODEL: {"holdBack": True}})
    first = await rig.engine(steps=16, reasoning_tokens=5)
    async with anthropic_client(rig) as client:
        stream = Streaming(client.messages.stream(**MESSAGE, tools=TOOLS))
        await eventually(lambda: first.held and stream.deltas)
        await rig.engine(reasoning_tokens=5)
        rig.drain(first)
        assert summary(await stream) == summary(
            await client.messages.create(**MESSAGE, tools=TOOLS)
        )
