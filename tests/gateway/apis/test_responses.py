"""OpenAI's client for responses, through the gateway."""

import json

import openai
import pytest

from tests.gateway.apis.clients import ASKED, RESPONSE, Streaming, openai_client, summary
from tests.gateway.rig import ANSWER_TOKENS, MODEL, uncut
from tests.support import eventually

TOOLS = [{"type": "function", "name": "note", "parameters": {"type": "object"}, "strict": False}]


async def test_a_response_says_what_chat_says_streamed_or_not(rig, responses):
    await rig.engine(reasoning_tokens=5)
    chat = await uncut(fields={"stream_options": {"include_usage": True}}, reasoning_tokens=5)
    asked = {**RESPONSE, "store": True, "include": ["reasoning.encrypted_content"]}
    response, stream = await responses.create(**asked), Streaming(responses.stream(**asked))
    assert summary(await stream) == summary(response)
    assert response.output[0].content[0].text == chat.joined("reasoning")
    assert (response.status, response.output_text) == ("completed", chat.text)
    assert "".join(event.delta for event in stream.deltas) == chat.joined("reasoning") + chat.text
    assert response.usage.total_tokens == chat.usages[0]["total_tokens"]
    await rig.counted(completed=2)
    assert rig.metric("gpupoold_gateway_tokens_total") == 2 * response.usage.total_tokens


async def test_a_tool_is_called_and_all_of_the_output_goes_back(rig, responses):
    await rig.engine(reasoning_tokens=2)
    stream = Streaming(responses.stream(**RESPONSE, tools=TOOLS))
    response = await stream
    assert summary(response) == summary(await responses.create(**RESPONSE, tools=TOOLS))
    _, _, call = response.output
    assert (call.name, [*json.loads(call.arguments)]) == ("note", ["text"])
    assert "".join(e.delta for e in stream.deltas if e.item_id == call.id) == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is noted"}
    answer = await responses.create(model=MODEL, input=[*ASKED, *response.output, result])
    assert answer.usage.input_tokens > response.usage.input_tokens


async def test_one_that_reaches_its_limit_is_incomplete_and_can_be_gone_on_with(rig, responses):
    await rig.engine()
    whole = await responses.create(**RESPONSE)
    begun = await Streaming(responses.stream(**RESPONSE, max_output_tokens=9))
    assert (begun.status, begun.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    rest = await responses.create(model=MODEL, input=[*ASKED, *begun.output])
    assert begun.output_text + rest.output_text == whole.output_text


async def test_a_stream_that_moves_reads_as_one_that_did_not(rig, responses):
    first = await rig.engine(steps=12)
    stream = Streaming(responses.stream(**RESPONSE))
    await eventually(lambda: first.held and stream.deltas)
    second = await rig.engine()
    rig.drain(first)
    moved = await stream
    await rig.counted(continued=1)
    assert second.taken < ANSWER_TOKENS
    assert summary(moved) == summary(await responses.create(**RESPONSE))
    assert [event.sequence_number for event in stream.events] == [*range(len(stream.events))]
    assert "".join(event.delta for event in stream.deltas) == moved.output_text


async def test_a_stream_that_is_cut_fails_and_never_finishes_its_call(start):
    rig = await start(replicaWait="0s")
    engine = await rig.engine(steps=12)
    async with openai_client(rig) as client:
        stream = Streaming(client.responses.stream(**RESPONSE, tools=TOOLS))
        await eventually(lambda: any("arguments" in event.type for event in stream.deltas))
        await engine.kill()
        response = await stream
    assert (response.status, response.error.code) == ("failed", "server_error")
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    assert [e.item.type for e in stream.events if e.type.endswith("item.done")] == ["message"]


async def test_a_previous_response_is_refused_with_the_reason(rig, responses):
    await rig.engine()
    with pytest.raises(openai.BadRequestError, match="stores no responses") as refusal:
        await responses.create(**RESPONSE, previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"


async def test_a_large_request_and_its_large_reply_pass_through_the_child_process(rig, responses):
    await rig.engine()
    asked = {**RESPONSE, "instructions": "x" * 200_000}
    response = await Streaming(responses.stream(**asked))
    assert response.instructions == asked["instructions"]
    assert summary(response) == summary(await responses.create(**asked))


async def test_a_call_that_is_held_back_survives_a_drain(start):
    rig = await start(models={MODEL: {"holdBack": True}})
    first = await rig.engine(steps=16, reasoning_tokens=5)
    async with openai_client(rig) as client:
        stream = Streaming(client.responses.stream(**RESPONSE, tools=TOOLS))
        await eventually(lambda: first.held and stream.deltas)
        await rig.engine(reasoning_tokens=5)
        rig.drain(first)
        moved = await stream
        assert summary(moved) == summary(await client.responses.create(**RESPONSE, tools=TOOLS))
