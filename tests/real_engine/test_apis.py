"""The official clients against real vLLM through the gateway, beside the sandbox's engine."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import anthropic
import openai
import pydantic
import pytest

from tests.conftest import _run
from tests.gateway.apis.clients import (
    Streaming,
    anthropic_client,
    openai_client,
    post,
    summary,
    tone,
)
from tests.gateway.rig import MODEL, Rig
from tests.real_engine.vllm_pod import VllmPod
from tests.support import eventually

pytestmark = pytest.mark.timeout(1800)

PARSERS = ["--reasoning-parser=qwen3", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city."}
GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}}
QUICK = {**GREEDY, "max_tokens": 40, "thinking": {"type": "disabled"}}
BRIEF = {**GREEDY, "max_output_tokens": 40, "reasoning": {"effort": "none"}}


class Capital(pydantic.BaseModel):
    city: str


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


class TestChat:
    @pytest.fixture(scope="class")
    @classmethod
    def pod(cls):
        pod = VllmPod(model="Qwen/Qwen3-0.6B", args=PARSERS, max_model_len=768)
        try:
            _run(pod.start())
            yield pod
        finally:
            _run(pod.kill())

    @pytest.fixture
    async def rig(self, pod):
        async with gateway_of(pod) as rig:
            yield rig

    async def test_a_message_thinks_within_its_budget_as_in_vllms_own_api(self, rig, pod):
        thinking = {"type": "enabled", "budget_tokens": 8}
        asked = {"max_tokens": 20, "thinking": thinking, "system": "Be brief."}
        asked["messages"] = user("What is the capital of France?")
        message = await rig.anthropic.messages.create(**GREEDY, **asked)
        streamed = await Streaming(rig.anthropic.messages.stream(**GREEDY, **asked))
        assert [block.type for block in message.content] == ["thinking", "text"]
        assert streamed.content[1].text.strip() == message.content[1].text.strip()
        assert streamed.usage == message.usage

        del asked["max_tokens"]
        counted = await rig.anthropic.messages.count_tokens(model=MODEL, **asked)
        assert counted.input_tokens == message.usage.input_tokens

    async def test_a_message_calls_a_tool_and_reads_its_result(self, rig):
        tools, messages = [{**WEATHER, "input_schema": CITY}], user("How is the weather in Oslo?")
        asked = {**QUICK, "tools": tools, "messages": messages}
        message = await Streaming(rig.anthropic.messages.stream(**asked))
        call = message.content[-1]
        assert (message.stop_reason, call.name) == ("tool_use", "get_weather")
        assert call.input == {"city": "Oslo"}

        result = {"type": "tool_result", "tool_use_id": call.id, "content": "17 degrees"}
        messages += [{"role": "assistant", "content": message.content}, *user([result])]
        answer = await rig.anthropic.messages.create(**asked)
        assert (answer.stop_reason, "17" in answer.content[0].text) == ("end_turn", True)
        del asked["max_tokens"], asked["extra_body"]
        counted = await rig.anthropic.messages.count_tokens(**asked)
        assert counted.input_tokens == answer.usage.input_tokens

    async def test_a_message_goes_on_from_a_prefill_up_to_a_stop_sequence(self, rig):
        begun = [*user("Count to ten."), {"role": "assistant", "content": "1, 2, 3,"}]
        asked = {**QUICK, "messages": begun, "stop_sequences": [" 7"]}
        message = await Streaming(rig.anthropic.messages.stream(**asked))
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " 7")
        assert [block.text for block in message.content] == [" 4, 5, 6,"]

    async def test_a_response_calls_a_tool_and_reads_its_result(self, rig):
        tools = [{"type": "function", **WEATHER, "parameters": CITY}]
        asked = {**BRIEF, "tools": tools, "input": user("How is the weather in Oslo?")}
        response = await Streaming(rig.openai.responses.stream(**asked))
        call = response.output[-1]
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})

        result = {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}
        asked["input"] += [*response.output, result]
        assert "17" in (await rig.openai.responses.create(**asked)).output_text

    async def test_both_give_structured_output(self, rig):
        asked = user("What is the capital of France? Answer in JSON.")
        response = await rig.openai.responses.parse(**BRIEF, input=asked, text_format=Capital)
        message = await rig.anthropic.messages.parse(**QUICK, messages=asked, output_format=Capital)
        assert response.output_parsed == message.parsed_output == Capital(city="Paris")

    @pytest.mark.parametrize("reasons", [False, True])
    @pytest.mark.parametrize("api", ["messages", "responses"])
    async def test_a_stream_that_moves_reads_as_one_that_did_not(self, rig, pod, api, reasons):
        def stream():
            asked = user("Tell me a long story about a lighthouse.")
            if api == "messages":
                options = {**(GREEDY if reasons else QUICK), "max_tokens": 30}
                return Streaming(rig.anthropic.messages.stream(**options, messages=asked))
            options = {**(GREEDY if reasons else BRIEF), "max_output_tokens": 30}
            return Streaming(rig.openai.responses.stream(**options, input=asked))

        uncut, moved = summary(await stream()), stream()
        await eventually(lambda: len(moved.deltas) > 3)
        rig.lend("second", 1)  # the same engine, as another replica
        rig.change("second", address=f"{pod.ip}:{pod.port}")
        rig.drain(pod)
        moved = summary(await moved)
        await rig.counted(completed=1, continued=1)
        for each in (uncut, moved):
            each["usage"].pop("output_tokens_details", None)
        assert moved == uncut

    async def test_the_engines_refusals_come_in_each_apis_shape(self, rig):
        with pytest.raises(anthropic.BadRequestError) as refusal:
            await rig.anthropic.messages.create(**QUICK, messages=user("word " * 900))
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
        assert "maximum context length" in refusal.value.body["error"]["message"]
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await Streaming(rig.openai.responses.stream(**BRIEF, input="word " * 900))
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
