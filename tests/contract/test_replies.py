"""What an engine answers, down to the spelling."""

import json
import re

import pytest

from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.protocols.completions import Completions
from gpupoold.gateway.protocols.stream import ResumableStream
from tests.contract.pod import ADAPTER, ALIAS
from tests.gateway.rig import CHAT, MODEL, PLAIN

RUNNING = {"include_usage": True, "continuous_usage_stats": True}
COUNTS = '"usage":{"prompt_tokens":#,"total_tokens":#,"completion_tokens":#'
DETAILED = COUNTS + ',"completion_tokens_details":null}'
CHUNK = '{"id":*,"object":"chat.completion.chunk","created":#,"model":*,"choices":['
TEXT = '{"id":*,"object":"text_completion","created":#,"model":*,"choices":['
ROLE = '{"index":#,"delta":{"role":"assistant","content":*},"logprobs":null,"finish_reason":null}]'
DELTA = '{"index":#,"delta":{"content":*},"logprobs":null,"finish_reason":'
PIECE = '{"index":#,"text":*,"logprobs":null,"finish_reason":%s,"stop_reason":null,'
PIECE += '"prompt_token_ids":null,"token_ids":null,"weight_versions":null}]'
ENDED = '"length","stop_reason":null,"token_ids":null,'
KV = '"kv_transfer_params":null'


def route(request):
    return "/v1/chat/completions" if "messages" in request else "/v1/completions"


def masked(text):
    string = (
        r'("(?:id|model|content|reasoning|arguments|text|system_fingerprint)":)"(?:[^"\\]|\\.)*"'
    )
    return re.sub(r":\d+", ":#", re.sub(string, r"\1*", text))


async def post(http, request, **fields):
    return await http.post(route(request), json={"temperature": 0, **request, **fields})


async def events(http, request, **fields):
    reply = await post(http, request, stream=True, **fields)
    assert reply.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    *frames, done, rest = (await reply.text()).split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [frame.removeprefix("data: ") for frame in frames]


async def answer(http, request, **fields):
    reply = await post(http, request, **fields)
    assert reply.status == 200
    whole = await reply.json()
    (choice,) = whole["choices"]
    return whole | choice | choice.get("message", {"content": choice.get("text")})


async def test_the_probes_pass(pod):
    assert (await pod.startup_probe(), await pod.readiness_probe()) == ((0, ""), 200)


async def test_a_chats_events_as_the_gateway_asks_for_them(http):
    seen = await events(http, CHAT, max_tokens=2, stream_options=RUNNING)
    assert list(map(masked, seen)) == [
        f'{CHUNK}{ROLE},{DETAILED},"prompt_token_ids":null,"prompt_text":null}}',
        f'{CHUNK}{DELTA}null,"token_ids":null}}],{DETAILED},{KV}}}',
        f'{CHUNK}{DELTA}{ENDED}"weight_versions":null}}],{DETAILED},{KV}}}',
        f'{CHUNK}],{COUNTS}}},"system_fingerprint":*}}',
    ]
    usages = [json.loads(each)["usage"] for each in seen]
    assert [each["completion_tokens"] for each in usages] == [0, 1, 2, 2]
    assert [u["total_tokens"] - usages[0]["prompt_tokens"] for u in usages] == [0, 1, 2, 2]


async def test_a_completions_events_with_and_without_usage(http):
    first, last = TEXT + PIECE % "null", TEXT + PIECE % '"length"'
    assert list(map(masked, await events(http, PLAIN, max_tokens=2, stream_options=RUNNING))) == [
        f"{first},{COUNTS}}},{KV}}}",
        f"{last},{COUNTS}}},{KV}}}",
        f'{TEXT}],{COUNTS}}},"system_fingerprint":*}}',
    ]
    assert list(map(masked, await events(http, PLAIN, max_tokens=2))) == [
        f"{first},{KV}}}",
        f'{last},"system_fingerprint":*,{KV}}}',
    ]


async def test_replies_that_are_not_streamed(http):
    end = f'],"service_tier":null,"system_fingerprint":*,{DETAILED},%s{KV},'
    end += '"ec_transfer_params":null,"metrics":null}'
    last = '"routed_experts":null,"weight_versions":null}'
    prompt = '"prompt_logprobs":null,"prompt_token_ids":null,'
    assert masked(await (await post(http, CHAT, max_tokens=2)).text()) == (
        CHUNK.replace(".chunk", "")
        + '{"index":#,"message":{"role":"assistant","content":*,"refusal":null,"audio":null,'
        + f'"function_call":null,"reasoning":null}},"logprobs":null,"finish_reason":{ENDED}{last}'
        + end % f'{prompt}"prompt_text":null,'
    )
    assert masked(await (await post(http, PLAIN, max_tokens=2)).text()) == (
        f'{TEXT}{{"index":#,"text":*,"logprobs":null,"finish_reason":{ENDED}{prompt}{last}'
        + end % ""
    )


@pytest.mark.parametrize("body", [CHAT, PLAIN], ids=route)
async def test_the_gateways_fast_path_reads_its_tokens(http, body):
    protocol = ChatCompletions() if body is CHAT else Completions()
    request = protocol.parse(json.dumps({**body, "stream": True, "max_tokens": 4}).encode())
    asked = json.loads(b"".join(request.upstream_body(None, None, vllm=True)))
    del asked["stream"]
    *earlier, token, _, _ = await events(http, asked)
    stream = ResumableStream(request)
    for data in earlier:
        stream.feed(data.encode())
    *_, direct, _ = await events(http, body, max_tokens=4)
    relayed = stream.relay(token.encode()).decode()
    assert masked(relayed) == f"data: {masked(direct)}\n\n"
    assert json.loads(relayed[6:])["choices"] == json.loads(direct)["choices"]


async def test_a_completion_has_sixteen_tokens_by_default(http):
    assert (await answer(http, PLAIN, ignore_eos=True))["usage"]["completion_tokens"] == 16


async def test_as_much_text_is_withheld_as_could_begin_a_stop_string(http):
    def texts(seen):
        return [json.loads(each)["choices"][0]["text"] for each in seen]

    free = texts(await events(http, PLAIN, max_tokens=6))
    held = texts(await events(http, PLAIN, max_tokens=6, stop="@" * 4))
    assert ("".join(held[:5]), "".join(held)) == ("".join(free[:5])[:-3], "".join(free))
    stop = "".join(free[3:5])
    stopped = await answer(http, PLAIN, max_tokens=6, stop=stop)
    assert (stopped["finish_reason"], stopped["stop_reason"]) == ("stop", stop)
    assert stopped["content"] == "".join(free).partition(stop)[0]


async def test_an_answer_continues_from_its_text_and_counts_that_as_prompt(http):
    whole, half = [await answer(http, CHAT, max_tokens=count) for count in (8, 4)]
    begun = [*CHAT["messages"], {"role": "assistant", "content": half["content"]}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    rest = await answer(http, CHAT, messages=begun, max_tokens=4, **flags)
    assert half["content"] + rest["content"] == whole["content"]
    assert rest["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({**CHAT, "model": "other"}, 404, "model"),
        ({**PLAIN, "max_tokens": 0}, 400, "max_tokens"),
        ({**PLAIN, "max_tokens": 99_999}, 400, "max_tokens"),
        ({**PLAIN, "prompt": ""}, 400, "prompt"),
        ({**CHAT, "temperature": -1}, 400, "temperature"),
        ({**CHAT, "continue_final_message": True}, 400, None),
    ],
)
async def test_a_refusal_comes_before_any_event(http, body, status, param, stream):
    reply = await post(http, body, stream=stream)
    error = (await reply.json())["error"]
    kind = {400: "BadRequestError", 404: "NotFoundError"}[status]
    assert error.pop("message")
    assert (reply.status, error) == (status, {"type": kind, "param": param, "code": status})


async def test_other_refusals(http):
    reply = await http.post(route(PLAIN), data="{", headers={"Content-Type": "application/json"})
    assert (reply.status, (await reply.json())["error"]["code"]) == (400, 400)
    reply = await post(http, PLAIN, stream_options=RUNNING)
    assert (reply.status, (await reply.json())["error"]["param"]) == (400, "stream_options")
    reply = await http.post("/v1/images/generations")
    assert (reply.status, await reply.read()) == (404, b'{"detail":"Not Found"}')


async def test_it_lists_its_names_and_then_its_adapters(http):
    listed = await (await http.get("/v1/models")).json()
    assert listed["object"] == "list"
    assert [(each["id"], each["object"], each["parent"]) for each in listed["data"]] == [
        (MODEL, "model", None),
        (ALIAS, "model", None),
        (ADAPTER, "model", MODEL),
    ]


@pytest.mark.parametrize(("asked", "named"), [(ALIAS, MODEL), (None, MODEL), (ADAPTER, ADAPTER)])
async def test_a_reply_bears_the_first_name_or_the_adapters(http, asked, named):
    assert (await answer(http, PLAIN, model=asked, max_tokens=1))["model"] == named
    assert json.loads((await events(http, CHAT, model=asked, max_tokens=1))[0])["model"] == named
