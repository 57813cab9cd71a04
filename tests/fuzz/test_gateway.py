"""What clients and engines send to the gateway: requests, events, replies and errors."""

import json
import pickle
from contextlib import suppress

import msgspec
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpupoold.gateway.errors import RequestError, UpstreamError, engine_error
from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.base import ApiProtocol
from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.protocols.chunks import read_event, read_reply
from gpupoold.gateway.protocols.completions import Completions
from gpupoold.gateway.protocols.embeddings import Embeddings
from gpupoold.gateway.protocols.sse import EventParser
from gpupoold.gateway.protocols.stream import ResumableStream
from tests.support.fuzz import damaged, edited, json_values

SECRET = "s3cret"
STREAM = {"model": "m", "stream": True, "user": SECRET}
USER = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,a"}}]}
CHAT = STREAM | {"messages": [USER], "stream_options": {"include_usage": True}}
BEGUN = {"content": 'Say "', "role": "assistant", "reasoning": "Hm", "name": "a"}
REQUESTS = [
    CHAT | {"max_completion_tokens": 9, "min_tokens": 2, "stop": ["END"], "n": 1},
    CHAT | {"messages": [USER, BEGUN], "continue_final_message": True, "tool_choice": "auto"},
    CHAT | {"continue_final_message": False, "add_generation_prompt": True, "prompt": ["a", "b"]},
    STREAM | {"prompt": "Once", "max_tokens": 9.0, "stop": "END"},
    STREAM | {"prompt": ["Once"], "response_format": {"type": "text"}, "best_of": 1},
    {"model": "m", "input": [[1, 2], [3]], "encoding_format": "float", "user": SECRET},
]
# What JSON's readers disagree on, and no encoder writes.
ODD_VALUES = (
    *(b"NaN", b"-Infinity", b"1e999", b"1e15", b"-0", b"-0.0", b"0e0", b"9" * 4300, b"9" * 4301),
    *(b'"\\ud800"', b'"\\ud83d\\ude00"', b'"\xed\xa0\x80"', b'"\\u0000"', b"[ ]", b"{\n}"),
    *(b"[" * depth + b"]" * depth for depth in (200, 5000)),
    *(b"null", b"true", b"1", b'"a"', b'["a"]', b"[{}]"),
)

USAGE = {"prompt_tokens": 5, "total_tokens": 7, "completion_tokens": 2}
HEAD = {"id": "a", "object": "chat.completion.chunk", "created": 1, "model": "m"}


def event(delta, finish=None):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    return HEAD | {"choices": [choice], "usage": USAGE}


TEXTS = [
    event({"content": "A"}),
    event({"content": " 日E", "reasoning": None}),
    HEAD | {"choices": [{"index": 0, "text": "b ", "stop_reason": None}]},
    event({"content": "C"}) | {"kv_transfer_params": None},
]
CALL = event({"tool_calls": [{"index": 0}]})
EVENTS = [
    event({"role": "assistant", "content": ""}),
    event({"reasoning": "Hm"}),
    *TEXTS,
    CALL,
    event({}, "stop"),
    HEAD | {"choices": [], "usage": USAGE | {"completion_tokens_details": {"reasoning_tokens": 1}}},
]
ERRORS = [
    {"error": {"message": "No", "code": 400, "param": "n"}},
    {"object": "error", "message": "No", "code": "odd"},
    {"detail": "No"},
]


@st.composite
def with_a_key_twice(draw, documents):
    """One more field, before or after any that is there, and often of the same name."""
    data = msgspec.json.encode(draw(st.sampled_from(documents)))
    at = draw(st.sampled_from([at for at, byte in enumerate(data) if byte in b",}"]))
    name = draw(st.sampled_from([part for part in data.split(b'"')[1::2] if part.isascii()]))
    value = draw(st.just(b"null") | st.sampled_from(ODD_VALUES))
    return b'%b,"%b":%b%b' % (data[:at], name, value, data[at:])


def bodies(documents):
    return (
        damaged(documents).map(msgspec.json.encode)
        | edited([*map(msgspec.json.encode, documents)])
        | with_a_key_twice(documents)
    )


def continued(protocol, body, progress):
    """What a continuation should be, made the slow way."""
    if protocol.route == "completions":
        prompt = body["prompt"]
        is_text = isinstance(prompt, str)
        body["prompt"] = prompt + progress.text if is_text else [prompt[0] + progress.text]
    else:
        if not body.get("continue_final_message"):
            body["messages"].append({"role": "assistant", "content": ""})
        answer = body["messages"][-1]
        answer.update(progress.reasoning, content=answer["content"] + progress.text)
        body.update(continue_final_message=True, add_generation_prompt=False)
    for name, least in (("max_tokens", 1), ("max_completion_tokens", 1), ("min_tokens", 0)):
        if type(body.get(name)) is int and body[name] > 0:
            body[name] = max(least, body[name] - progress.tokens)
    return body


PROTOCOLS = ChatCompletions(), Completions(), Embeddings()  # test_apis.py has the others


def sent(request, progress=None):
    return json.loads(b"".join(request.upstream_body(progress, None, vllm=True)))


progresses = st.builds(
    Progress,
    st.text(max_size=6),
    st.integers(1, 20),
    st.dictionaries(st.sampled_from(("reasoning", "reasoning_content")), st.text(max_size=3)),
)


@settings(max_examples=300)
@given(bodies(REQUESTS), progresses)
def test_a_request_is_refused_or_reaches_the_engine_as_it_was_meant(data, progress):
    for protocol in PROTOCOLS:
        try:
            request = pickle.loads(pickle.dumps(protocol.parse(data)))  # as a worker returns it
        except RequestError as refusal:
            assert refusal.status == 400
            assert SECRET not in refusal.message
            continue
        meant, body = json.loads(data), sent(request)
        ours = dict.fromkeys(("stream_options", "max_tokens", "return_token_ids"))
        ours["timings_per_token"] = None
        assert body | ours == meant | ours
        if request.takes_text and request.choices == 1:
            assert sent(request, progress) == continued(protocol, body, progress)


@given(
    st.sampled_from(PROTOCOLS),
    st.sampled_from(("messages", "input")),
    st.sampled_from(("url", "image_url", "video_url", "data", "file_data")),
    st.sampled_from(("http:", " \tHTTP:", "ht\ntp:", "file:", "data\n:")),
    st.lists(st.tuples(st.none() | st.text(max_size=7), json_values), max_size=4),
    st.booleans(),
)
def test_a_remote_url_is_found_wherever_it_is_in_the_content(
    protocol, field, key, scheme, wrappers, escaped
):
    part = {key: f"{scheme}//images.invalid/a"}
    for name, beside in wrappers:
        part = [beside, part] if name is None else {"beside": beside, name: part}
    data = msgspec.json.encode(CHAT | {field: [{"content": part}]})
    if escaped:
        data = data.replace(b'"content"', b'"cont\\u0065nt"').replace(b'url"', b'ur\\u006c"')
    protocol.parse(data, allow_remote_media=True)
    try:
        protocol.parse(data)
    except RequestError as refusal:
        assert refusal.code == "remote_media"
    else:
        raise AssertionError("it was let through")


def switch(stream):
    stream.switch_upstream([(each, "") for each in stream.progress()])


def stream_of(request, moved):
    stream = ResumableStream(ChatCompletions().parse(msgspec.json.encode(request)))
    if moved:
        stream.feed(msgspec.json.encode(TEXTS[0]))
        switch(stream)
    return stream


RUNNING = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
streamed = st.sampled_from((REQUESTS[0], REQUESTS[1], CHAT | {"n": 2}, CHAT | RUNNING))
FRAMES = [b"data: %b\n\n" % msgspec.json.encode(each) for each in EVENTS]
ANSWER = b"".join([*FRAMES[:5], b": ping\r\n\r\n", *FRAMES[6:], b"data: [DONE]\n\n"])
answers = edited([ANSWER]) | st.lists(bodies(EVENTS + ERRORS), max_size=5).map(
    lambda events: b"".join(b"data: %b\n\n" % each.replace(b"\n", b"\ndata:") for each in events)
)


@settings(max_examples=200)
@given(streamed, st.lists(answers, min_size=1, max_size=2), st.integers(1, 500))
def test_whatever_engines_say_the_client_gets_whole_events_and_an_end(request, answers, size):
    stream = stream_of(request, moved=False)
    for answer in answers:
        if not stream.movable:
            break
        for progress in stream.progress():
            sent(stream.request, progress)
        switch(stream)
        parser, step = EventParser(), max(size, len(answer) // 100)
        with suppress(UpstreamError, RequestError):
            for at in range(0, len(answer), step):
                for data in parser.feed(answer[at : at + step]):
                    stream.feed(data)
    stream.close()
    assert max(stream.tokens()) < 1e300  # a metric is a float
    *events, done = EventParser().feed(stream.take())
    assert done == b"[DONE]"
    for data in events:
        msgspec.json.decode(data.decode(), type=dict[str, msgspec.Raw])


HELLO = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}


def counting(prompt_tokens):
    return msgspec.json.encode(TEXTS[0]).replace(b'_tokens":5', b'_tokens":' + prompt_tokens)


@settings(max_examples=300)
@example(HELLO, False, TEXTS[0], [counting(b"9" * 70)])
@example(HELLO, False, TEXTS[0], [counting(b"05")])
@example(HELLO, False, TEXTS[3], [counting(b"5"), counting(b"5")[:-1] + b',"error":null}'])
@example(HELLO, False, TEXTS[0], [counting(b"5")[:-1] + b',"usage":null}'])
@example(HELLO, False, TEXTS[0], [msgspec.json.encode(event({}, "stop")), counting(b"6")])
@example(REQUESTS[0], False, TEXTS[0], [msgspec.json.encode(TEXTS[1]).replace(b":2}", b":0}")])
@example(REQUESTS[0], False, TEXTS[0], [msgspec.json.encode(CALL), counting(b"5"), counting(b"5")])
@given(streamed, st.booleans(), st.sampled_from(TEXTS), st.lists(bodies(TEXTS), max_size=3))
def test_the_fast_path_does_what_the_general_path_does(request, moved, first, events):
    def outcome(fast):
        stream, steps = stream_of(request, moved), []
        for data in (msgspec.json.encode(first), *events):
            try:
                stream.feed(data, None if fast else read_event(data))
            except (UpstreamError, RequestError):
                break
            frames = EventParser().feed(stream.take())
            said = [json.loads(each, parse_int=str) for each in frames]
            steps.append((said, stream.progress(), stream.movable, stream.tokens()))
        return steps

    assert outcome(fast=True) == outcome(fast=False)


@settings(max_examples=200)
@given(bodies(EVENTS + ERRORS))
def test_a_reply_is_read_or_is_the_engines_failure(data):
    with suppress(UpstreamError, RequestError):
        assert max(read_reply(data)) < 1e300
    with suppress(UpstreamError, RequestError):
        read = read_event(data)
        assert pickle.loads(pickle.dumps(read)) == read


@settings(max_examples=200)
@given(bodies(ERRORS))
def test_any_error_of_an_engine_can_be_passed_on(data):
    error = engine_error(400, data)
    assert error.message
    assert error.code.isascii() and error.code.isprintable()
    assert len(msgspec.json.encode(ApiProtocol.error_body(error))) < 13_000
