"""The official clients against real vLLM through the gateway, beside the sandbox's engine."""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Literal

import aiohttp
import anthropic
import openai
import pydantic
import pytest

from tests.contract.pod import kept_running
from tests.gateway.apis.clients import (
    Streaming,
    anthropic_client,
    openai_client,
    post,
    summary,
    tone,
)
from tests.gateway.rig import MODEL, Rig
from tests.real_engine.thinker import thinker
from tests.real_engine.vllm_pod import VllmPod
from tests.support import eventually

pytestmark = pytest.mark.timeout(1800)

# SmolLM2 neither reasons nor calls tools. But a budget ends a thought that the template has begun,
# and a call that is forced and strict follows its schema.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning }}{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n<think>"
)
GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}}
QUICK = {**GREEDY, "max_tokens": 40}
BRIEF = {**GREEDY, "max_output_tokens": 40}


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo"]


def user(text):
    return [{"role": "user", "content": text}]


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(value[0])] if isinstance(value, list) and value else type(value).__name__


@asynccontextmanager
async def gateway_of(pod):
    async with AsyncExitStack() as stack:
        rig = await Rig.start(stack)
        pod.lend(rig)
        rig.anthropic = await stack.enter_async_context(anthropic_client(rig))
        rig.openai = await stack.enter_async_context(openai_client(rig))
        yield rig


@asynccontextmanager
async def running(**spec):
    pod = VllmPod(**spec)
    try:
        await pod.start()
        async with gateway_of(pod) as rig:
            yield f"{pod.ip}:{pod.port}", rig
    finally:
        await pod.kill()


async def simulated(rig):
    """The address of a simulated engine that gets none of the gateway's requests."""
    engine = await rig.engine()
    rig.remove(engine)
    return f"127.0.0.1:{engine.port}"


class Chatting:
    """One engine serves all the tests of a subclass."""

    @pytest.fixture(scope="class")
    @classmethod
    def pod(cls):
        with kept_running(cls.new_pod()) as pod:
            yield pod

    @pytest.fixture
    async def rig(self, pod):
        async with gateway_of(pod) as rig:
            yield rig

    @pytest.mark.parametrize("api", ["messages", "responses"])
    async def test_a_stream_that_moves_reads_as_one_that_did_not(self, rig, pod, api):
        def stream():
            asked = user("Tell me a long story about a lighthouse.")
            if api == "messages":
                return Streaming(rig.anthropic.messages.stream(**QUICK, messages=asked))
            return Streaming(rig.openai.responses.stream(**BRIEF, input=asked))

        uncut, moved = summary(await stream()), stream()
        await eventually(lambda: len(moved.deltas) > 3)
        rig.lend("second", 1)  # the same engine, as another replica
        rig.change("second", address=f"{pod.ip}:{pod.port}")
        rig.drain(pod)
        assert summary(await moved) == uncut
        await rig.counted(completed=1, continued=1)


class TestReasoning(Chatting):
    new_pod = staticmethod(thinker)

    async def test_a_message_thinks_within_its_budget(self, rig):
        asked = {**QUICK, "extra_body": {"temperature": 0, "chat_template": THINKING}}
        asked |= {"thinking": {"type": "enabled", "budget_tokens": 8}, "messages": user("Why?")}
        message = await rig.anthropic.messages.create(**asked)
        streamed = await Streaming(rig.anthropic.messages.stream(**asked))
        assert [block.type for block in message.content] == ["thinking", "text"]
        assert streamed.content[0].thinking == message.content[0].thinking
        assert (streamed.content[1].type, streamed.usage) == ("text", message.usage)

    async def test_a_message_does_not_think_if_that_is_disabled(self, rig):
        asked = {**QUICK, "thinking": {"type": "disabled"}, "messages": user("Why?")}
        message = await Streaming(rig.anthropic.messages.stream(**asked))
        assert [block.type for block in message.content] == ["text"]

    async def test_a_responses_reasoning_goes_back_to_the_template(self, rig):
        extra = {"temperature": 0, "chat_template": THINKING, "thinking_token_budget": 8}
        asked = {**BRIEF, "extra_body": extra, "max_output_tokens": 16}
        first = await Streaming(rig.openai.responses.stream(**asked, input="Why?"))
        assert [item.type for item in first.output] == ["reasoning", "message"]
        with_it, without = [
            await rig.openai.responses.create(**asked, input=[*user("Why?"), *items, *user("So?")])
            for items in (first.output, first.output[1:])
        ]
        assert with_it.usage.input_tokens > without.usage.input_tokens


class TestPlain(Chatting):
    new_pod = partial(VllmPod, args=["--enable-auto-tool-choice", "--tool-call-parser=hermes"])

    async def test_both_say_what_vllms_own_routes_say(self, rig, pod):
        asked = {"model": MODEL, "temperature": 0}
        question, engine = "What is the capital of France?", f"{pod.ip}:{pod.port}"
        message = {**asked, "max_tokens": 40, "system": "Be brief.", "messages": user(question)}
        ours, own = [(await post(a, "/v1/messages", message))[1] for a in (rig.address, engine)]
        assert (ours["content"], ours["stop_reason"]) == (own["content"], own["stop_reason"])
        assert ours["usage"].items() >= own["usage"].items()

        response = {
            **asked,
            "max_output_tokens": 40,
            "instructions": "Be brief.",
            "input": question,
        }
        _, own = await post(engine, "/v1/responses", response)
        ours = await rig.openai.responses.create(**response)
        assert ours.output_text == own["output"][0]["content"][0]["text"]
        assert ours.usage.total_tokens == own["usage"]["total_tokens"]

    @pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
    async def test_a_message_calls_a_tool_and_its_result_goes_back(self, rig, choice):
        tools = [{"name": "weather", "input_schema": Place.model_json_schema(), "strict": True}]
        asked = {"tools": tools, "messages": user("How is the weather in Oslo?")}
        forced = {**QUICK, **asked, "tool_choice": {**choice, "disable_parallel_tool_use": True}}
        forced["max_tokens"] = 100  # its tokenizer spells out each tag of a call
        message = await Streaming(rig.anthropic.messages.stream(**forced))
        assert summary(message) == summary(await rig.anthropic.messages.create(**forced))
        [call] = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "weather")
        assert call.input == {"city": "Oslo"}

        result = {"type": "tool_result", "tool_use_id": call.id, "content": "17 degrees"}
        asked["messages"] += [{"role": "assistant", "content": message.content}, *user([result])]
        answer = await rig.anthropic.messages.create(**QUICK, **asked)
        counted = await rig.anthropic.messages.count_tokens(model=MODEL, **asked)
        assert counted.input_tokens == answer.usage.input_tokens > message.usage.input_tokens

    async def test_a_message_goes_on_from_a_prefill_up_to_a_stop_sequence(self, rig):
        begun = [*user("Count to ten."), {"role": "assistant", "content": "1, 2, 3,"}]
        asked = {**QUICK, "messages": begun, "stop_sequences": [" 7"]}
        message = await Streaming(rig.anthropic.messages.stream(**asked))
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " 7")
        assert [block.text for block in message.content] == [" 4, 5, 6,"]

    async def test_a_response_calls_a_tool_and_its_result_goes_back(self, rig):
        named = {"type": "function", "name": "weather"}
        tools = [{**named, "parameters": Place.model_json_schema(), "strict": True}]
        asked = {**BRIEF, "tools": tools, "input": user("How is the weather in Oslo?")}
        response = await Streaming(rig.openai.responses.stream(**asked, tool_choice=named))
        [call] = response.output
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})

        result = {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}
        asked["input"] += [call, result]
        answer = await rig.openai.responses.create(**asked)
        assert answer.output_text and answer.usage.input_tokens > response.usage.input_tokens

    async def test_both_give_structured_output(self, rig):
        asked = user("What is the capital of Norway? Answer in JSON.")
        response = await rig.openai.responses.parse(**BRIEF, input=asked, text_format=Place)
        message = await rig.anthropic.messages.parse(**QUICK, messages=asked, output_format=Place)
        assert response.output_parsed == message.parsed_output == Place(city="Oslo")

    async def test_the_engines_refusals_come_in_each_apis_shape(self, rig):
        with pytest.raises(anthropic.BadRequestError) as refusal:
            await rig.anthropic.messages.create(**QUICK, messages=user("word " * 1100))
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
        assert "maximum context length" in refusal.value.body["error"]["message"]
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await Streaming(rig.openai.responses.stream(**BRIEF, input="word " * 1100))
        with pytest.raises(openai.BadRequestError, match="does not serve"):
            await rig.openai.audio.transcriptions.create(model=MODEL, file=("a.wav", tone(1)))

    @pytest.mark.parametrize("asked", [{"prompt": "Hello, you"}, {"messages": user("Hello, you")}])
    async def test_it_tokenizes(self, rig, pod, asked):
        addresses = rig.address, f"{pod.ip}:{pod.port}", await simulated(rig)
        ours, real, copy = [
            await post(a, "/tokenize", {"model": MODEL, **asked}) for a in addresses
        ]
        assert (ours, ours[0], shape(copy[1])) == (real, 200, shape(real[1]))
        _, text = await post(rig.address, "/detokenize", {"model": MODEL, **real[1]})
        assert "Hello, you" in text["prompt"]


async def test_a_cross_encoder_ranks_and_scores():
    query, documents = "What is the capital of France", ["Cats purr", "The capital is Paris"]
    requests = {
        "/v1/rerank": {"model": MODEL, "query": query, "documents": documents},
        "/v1/score": {"model": MODEL, "queries": query, "documents": documents},
    }
    spec = {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "max_model_len": 512}
    async with running(**spec) as (_, rig):
        ranked, scored = replies = [(await post(rig.address, *r))[1] for r in requests.items()]
        assert [each["index"] for each in ranked["results"]] == [1, 0]
        assert scored["data"][0]["score"] < scored["data"][1]["score"]
        tokens = sum(reply["usage"]["prompt_tokens"] for reply in replies)
        await eventually(lambda: rig.metric("gpupoold_gateway_tokens_total"), tokens)

        copy = await simulated(rig)
        copies = [(await post(copy, *request))[1] for request in requests.items()]
        assert [*map(shape, copies)] == [*map(shape, replies)]


async def test_whisper_transcribes_in_each_format():
    async def directly(address, wanted):
        form = aiohttp.FormData({"model": MODEL, "response_format": wanted, **short})
        form.add_field("file", sound, filename="tone.wav")
        return (await post(address, "/v1/audio/transcriptions", data=form))[1]

    short = {"language": "en", "max_completion_tokens": "8"}
    sound = tone(35)  # which vLLM cuts in two, and which is decoded in the gateway's child process
    async with running(model="openai/whisper-tiny", max_model_len=448) as (address, rig):
        create = rig.client.audio.transcriptions.create
        asked = {"model": MODEL, "file": ("tone.wav", sound), "extra_body": short}
        real = await directly(address, "text")
        assert shape(await directly(await simulated(rig), "text")) == shape(real)
        assert (await create(**asked)).to_dict() == real
        assert await create(**asked, response_format="text") == real["text"] + "\n"
        assert (await create(**asked, response_format="verbose_json")).duration == 35
        delta, done = [event async for event in await create(**asked, stream=True)]
        assert (delta.delta, done.text) == (real["text"], real["text"])
        assert done.usage.input_tokens == 3500
        with pytest.raises(openai.BadRequestError, match=r"(?i)audio"):
            await create(model=MODEL, file=("tone.wav", b"not a sound"))
