import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.protocols.completions import Completions
from gpupoold.gateway.protocols.embeddings import Embeddings

USER = {"role": "user", "content": "Hi"}
CHAT = {"model": "m", "stream": True, "messages": [USER]}
PLAIN = {"model": "m", "stream": True, "prompt": "Once"}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
SO_FAR = Progress(" so far", 5)


def read(body, **options):
    protocol = Completions() if "prompt" in body else ChatCompletions()
    return protocol.parse(json.dumps(body).encode(), **options)


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.mark.parametrize(
    ("body", "progress", "changes"),
    [
        (CHAT, SO_FAR, {"messages": [USER, answer(" so far")], **CONTINUE}),
        (
            {**CHAT, "max_tokens": 9, "max_completion_tokens": 7.0, "min_tokens": 3},
            SO_FAR,
            {"max_tokens": 4, "max_completion_tokens": 2, "min_tokens": 0},
        ),
        (
            {**CHAT, "messages": [USER, answer("Begun")], **CONTINUE},
            SO_FAR,
            {"messages": [USER, answer("Begun so far")]},
        ),
        (
            CHAT,
            Progress("Yes", 9, {"reasoning_content": "Hm"}),
            {"messages": [USER, answer("Yes", reasoning_content="Hm")]},
        ),
        (PLAIN, SO_FAR, {"prompt": "Once so far", "max_tokens": 11}),
        ({**PLAIN, "prompt": ["Once"]}, SO_FAR, {"prompt": ["Once so far"]}),
        ({**PLAIN, "prompt": 'a "b"\\'}, Progress('"\n', 1), {"prompt": 'a "b"\\"\n'}),
        (
            {**CHAT, "messages": [answer("Begun", reasoning=None, name='"')], **CONTINUE},
            Progress("!", 9, {"reasoning": "Hm"}),
            {"messages": [answer("Begun!", reasoning="Hm", name='"')]},
        ),
        (
            {**CHAT, "continue_final_message": False},
            SO_FAR,
            {"messages": [USER, answer(" so far")], **CONTINUE},
        ),
        (
            {**CHAT, "kv_transfer_params": {"prompt_token_ids": [9]}},
            SO_FAR,
            {"kv_transfer_params": None},
        ),
        ({**PLAIN, "max_tokens": None, "seed": 7}, SO_FAR, {"max_tokens": 11, "seed": 7}),
    ],
)
def test_a_continuation_asks_for_the_rest_by_text(body, progress, changes):
    request = read(body)
    rendered = json.loads(b"".join(request.upstream_body(progress, None, vllm=True)))
    assert request.continuable
    assert {key: rendered[key] for key in changes} == changes


@pytest.mark.parametrize(
    ("body", "changes"),
    [
        (CHAT, {"messages": [USER], "kv_transfer_params": {"prompt_token_ids": [1, 2, 3]}}),
        (
            {**CHAT, "kv_transfer_params": {"prompt_token_ids": [9], "do_remote_prefill": True}},
            {"kv_transfer_params": {"prompt_token_ids": [1, 2, 3]}},
        ),
        ({**CHAT, "n": 3, "seed": 7, "min_tokens": 4}, {"n": 1, "seed": 9, "min_tokens": 3}),
        ({**PLAIN, "prompt": ["a", "b"], "n": 2, "seed": 7}, {"prompt": [1, 2, 3], "seed": 7}),
    ],
)
def test_a_continuation_asks_for_the_rest_of_one_choice_by_ids(body, changes):
    progress = Progress("A", 1, index=2, prompt_ids=b"1,2", ids=b"3", by_ids=True)
    rendered = json.loads(b"".join(read(body).upstream_body(progress, None, vllm=True)))
    assert {key: rendered[key] for key in changes} == changes


PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}


@pytest.mark.parametrize(
    ("body", "ways"),
    [
        ({**CHAT, "n": 1, "response_format": {"type": "text"}, "echo": False}, "ids text"),
        ({**CHAT, "tools": [{}], "tool_choice": "auto", "logprobs": True}, "ids text"),
        ({**CHAT, "stream": False}, ""),
        ({**CHAT, "n": 128}, "ids text"),
        ({**CHAT, "n": 129}, ""),
        ({**CHAT, "include_reasoning": True}, "ids text"),
        ({**CHAT, "include_reasoning": False}, ""),
        ({**CHAT, "response_format": {"type": "json_schema"}}, "ids text constrained"),
        ({**CHAT, "structured_outputs": {"regex": "a+"}}, "ids text constrained"),
        ({**CHAT, "guided_json": {}}, "ids text constrained"),
        ({**CHAT, "tool_choice": "required"}, "ids text constrained"),
        ({**CHAT, "tool_choice": {"function": {"name": "f"}}}, "ids text constrained"),
        ({**CHAT, "add_generation_prompt": False}, "ids"),
        ({**CHAT, "messages": [answer([{"type": "text", "text": "a"}])], **CONTINUE}, "ids"),
        ({**CHAT, "messages": [PICTURE]}, "text"),
        ({**CHAT, "return_prompt_text": True}, "text"),
        ({**CHAT, "stop": ["x" * 64] * 8}, "ids text"),
        ({**CHAT, "stop": ["x" * 65]}, ""),
        ({**CHAT, "stop": ["x"] * 513}, ""),
        ({**PLAIN, "prompt": [1, 2, 3]}, "ids"),
        ({**PLAIN, "prompt": ["a", "b"]}, "ids"),
        ({**PLAIN, "echo": True}, ""),
        ({**PLAIN, "logprobs": 0}, ""),
    ],
)
def test_how_a_stream_can_be_continued(body, ways):
    request = read(body)
    found = {"ids": request.takes_ids, "text": request.takes_text}
    found["constrained"] = request.constrained
    assert [way for way, holds in found.items() if holds] == ways.split()
    assert request.continuable == bool(ways)


@pytest.mark.parametrize(
    "fields",
    [
        {"model": None},
        {"model": 7},
        {"model": "m" * 2049},
        {"messages": []},
        {"messages": ["Hi"]},
        {"stream": "yes"},
        {"stream_options": []},
        {"max_tokens": "9"},
        {"max_tokens": 10**400},
        {"n": True},
        {"stop": [1]},
        {"encoding_format": "bytes"},
    ],
)
def test_a_wrong_field_is_named(fields):
    with pytest.raises(RequestError) as refusal:
        read({**CHAT, **fields})
    assert (refusal.value.status, [refusal.value.param]) == (400, list(fields))


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff", b'{"a":"\xff"}', b'{"a":1e999}'])
def test_what_is_not_a_json_object_is_refused(data):
    with pytest.raises(RequestError, match="not a JSON object") as refusal:
        ChatCompletions().parse(data)
    assert "0xff" not in refusal.value.message


def nested(depth, brackets):
    opening, closing = brackets
    value = opening * (depth - 1) + b"0" + closing * (depth - 1)
    return json.dumps(CHAT).encode()[:-1] + b',"x":%b}' % value


@pytest.mark.parametrize("brackets", [(b"[", b"]"), (b'{"a":', b"}")])
def test_a_nested_body_is_refused_on_arrival_or_can_move(brackets):
    refused = []
    for depth in (*range(800, 1100), 100_000):
        try:
            request = ChatCompletions().parse(nested(depth, brackets))
        except RequestError as refusal:
            assert (refusal.status, refusal.message) == (400, "The body is nested too deeply.")
            refused.append(depth)
        else:
            assert b'" so far"' in b"".join(request.upstream_body(SO_FAR, "other", False))
    assert min(refused) > 800


def test_a_move_neither_decodes_nor_copies_the_body():
    request = read({**CHAT, "messages": [USER] * 20_000, "tools": [{}] * 100_000})
    tracemalloc.start()
    try:
        request.upstream_body(SO_FAR, "other", False)
        assert tracemalloc.get_traced_memory()[1] < 10_000
    finally:
        tracemalloc.stop()


def test_only_a_completion_has_a_choice_for_each_prompt():
    body = json.dumps({**CHAT, "prompt": ["a", "b"]}).encode()
    chat = ChatCompletions().parse(body)
    assert (chat.choices, chat.continuable, Completions().parse(body).choices) == (1, True, 2)


@pytest.mark.parametrize(
    ("part", "remote"),
    [
        ({"type": "image_url", "image_url": {"url": "https://images.invalid/a.png"}}, True),
        ({"image_url": " HTTP://images.invalid/a.png"}, True),
        ({"type": "video_url", "video_url": {"url": "file:///a.mp4"}}, True),
        ({"type": "input_audio", "input_audio": {"data": "http://sounds.invalid/a.wav"}}, True),
        ({"type": "input_audio", "input_audio": {"data": "UklGRg=="}}, False),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}, False),
        ({"type": "text", "text": "https://pages.invalid is a page"}, False),
    ],
)
def test_media_that_an_engine_would_fetch_is_refused_unless_allowed(part, remote):
    body = {**CHAT, "messages": [{"role": "user", "content": [part]}]}
    assert read(body, allow_remote_media=True).model == "m"
    if remote:
        with pytest.raises(RequestError, match="Remote media"):
            read(body)
    else:
        assert read(body).model == "m"


def test_a_body_of_countless_small_values_is_refused_undecoded():
    with pytest.raises(RequestError, match="more than 2000000 values"):
        Embeddings().parse(b'{"model": "m", "input": [%b[]]}' % (b"[]," * 10**6))


def test_an_engine_sees_only_the_value_that_was_checked_when_a_key_comes_twice():
    request = Embeddings().parse(b'{"model": "first", "mod\\u0065l": "second"}')
    body = b"".join(request.upstream_body(None, None, True))
    assert (request.model, body) == ("second", b'{"model":"second"}')


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("content"), inner),
    max_leaves=4,
)
FIELDS = "prompt messages n stop max_tokens min_tokens stream_options continue_final_message"


@given(st.sampled_from([CHAT, PLAIN]), st.dictionaries(st.sampled_from(FIELDS.split()), values))
def test_any_request_is_refused_or_can_be_sent(base, fields):
    try:
        request = read({**base, **fields})
    except RequestError as refusal:
        assert refusal.status == 400
    else:
        body = request.upstream_body(SO_FAR if request.takes_text else None, "n", False)
        assert json.loads(b"".join(body))["model"] == "n"


@pytest.mark.parametrize("stop", ["ab", ""])
def test_a_flood_of_stop_strings_is_not_kept(stop):
    assert read({**CHAT, "stop": [stop] * 1000}).stops == ()
