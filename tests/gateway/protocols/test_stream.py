import json
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.gateway.errors import RequestError, UpstreamError
from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.protocols.chunks import read_event
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.sse import EventParser
from gpupoold.gateway.protocols.stream import MAX_HELD, ResumableStream

ROLE = {"role": "assistant", "content": ""}
CALL = {"tool_calls": [{"index": 0}]}
USAGE = {"stream_options": {"include_usage": True}}


def stream_of(**fields):
    body = {"model": "m", "stream": True, "messages": [{}], **fields}
    return ResumableStream(ChatCompletions().parse(json.dumps(body).encode()))


def event(delta, finish=None, usage=None, id="first", **choice):
    delta = {"content": delta} if isinstance(delta, str) else delta
    fields = {
        "id": id,
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish, **choice}],
    }
    return json.dumps({**fields, **({"usage": counts(*usage)} if usage else {})}).encode()


def counts(prompt, completion):
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def closing(prompt, completion, **details):
    return json.dumps({"choices": [], "usage": {**counts(prompt, completion), **details}}).encode()


def token(delta, *ids, finish=None, **choice):
    """As vLLM spells an event when it is asked for ids."""
    delta = {"content": delta} if isinstance(delta, str) else delta
    fields = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    return encode({"id": "first", "choices": [{**fields, "token_ids": ids, **choice}]})


def opening(*prompt):
    choices = [{"index": 0, "delta": ROLE}]
    usage = counts(len(prompt), 0)
    return encode({"id": "first", "choices": choices, "usage": usage, "prompt_token_ids": prompt})


def numbered(*deltas):
    """Each with an id, counted from 10."""
    return [opening(1, 2), *(token(delta, id) for id, delta in enumerate(deltas, 10))]


def counted(*deltas):
    """With a running count, and no ids."""
    return [event(delta, usage=(9, count)) for count, delta in enumerate(deltas, 1)]


def switch(stream, **options):
    stream.switch_upstream([(each, "") for each in stream.progress()], **options)
    return stream


def said(stream):
    return [(each.text, each.tokens, dict(each.reasoning)) for each in stream.progress()]


def fed(stream, *events):
    for each in events:
        stream.feed(each if isinstance(each, bytes) else event(each))
    return stream


def sent(stream):
    return [json.loads(data) for data in EventParser().feed(stream.take()) if data != b"[DONE]"]


def text_of(events):
    return "".join(c["delta"].get("content") or "" for each in events for c in each["choices"])


HM = {"reasoning": "Hm"}
JSON = {"response_format": {"type": "json_object"}}
WITH_STOP = {"stop": "END", "include_stop_str_in_output": True}


@pytest.mark.parametrize(
    ("fields", "events", "progress"),
    [
        pytest.param({}, [ROLE], [], id="a role alone is not a beginning"),
        pytest.param({}, counted("A", " b"), [("A b", 2, {})], id="plain text"),
        pytest.param({}, counted("A", ".\n", " "), [("A", 1, {})], id="white space waits"),
        pytest.param({}, counted("A", "\n", "B"), [("A\nB", 3, {})], id="until text follows"),
        pytest.param({}, numbered("A", "\n"), [("A\n", 2, {})], id="but not if there are ids"),
        pytest.param(WITH_STOP, numbered("A", " E", "N"), [("A", 1, {})], id="half a stop waits"),
        pytest.param(WITH_STOP, numbered("E", "N", "V"), [("ENV", 3, {})], id="until it is none"),
        pytest.param({}, numbered("A", "B", ""), [("AB", 2, {})], id="half a character waits"),
        pytest.param({}, numbered(HM, {}), [("", 1, HM)], id="so does what a parser has taken"),
        pytest.param({}, numbered(HM, {}, "\n", "Yes"), [("\nYes", 4, HM)], id="reasoning"),
        pytest.param(
            {},
            [event("A b c", usage=(9, 3)), event("", usage=(9, 4))],
            [("A b c", 3, {})],
            id="the engine's count is used",
        ),
    ],
)
def test_the_client_has_exactly_the_text_that_a_move_goes_on_from(fields, events, progress):
    stream = fed(stream_of(**fields), *events)
    assert stream.movable
    assert said(stream) == progress
    assert text_of(sent(stream)) == "".join(text for text, _, _ in progress)
    assert said(switch(stream)) == progress


@pytest.mark.parametrize(
    ("fields", "events", "movable"),
    [
        ({}, ["A"], False),
        ({}, counted({"reasoning_content": "Hm"}), False),
        ({}, counted({"reasoning_content": "Hm"}, "\n\n"), False),
        ({}, counted(HM, "Yes"), True),
        ({}, numbered(HM), True),
        ({}, numbered("Yes", HM, "No"), False),
        ({}, numbered("Well", CALL), False),
        ({}, numbered("Well", CALL, "and"), False),
        (JSON, numbered(HM), True),
        (JSON, numbered(HM, "{"), False),
        ({"stop": "END"}, counted("A"), False),
        ({"stop": "END"}, numbered("A"), True),
        ({}, counted("A", *" " * (MAX_HELD + 1)), False),
        ({}, counted("A", *" " * (MAX_HELD + 1), "B"), True),
        ({}, numbered("x" * 2**20, "y"), False),
        ({}, [*numbered("A"), event({}, "stop")], False),
        ({"max_tokens": 2}, numbered("A", "B"), False),
        ({"n": 2}, numbered("A"), True),
        ({"n": 2}, [*numbered("A"), token(CALL, 5, index=1)], False),
        ({"n": 2}, [*numbered("A"), token(CALL, 5, index=1, finish="tool_calls")], True),
        ({}, [*numbered("A"), token("B", 5, index=1)], False),
    ],
)
def test_a_stream_can_move_only_from_a_clean_place_in_its_answer(fields, events, movable):
    assert fed(stream_of(**fields), *events).movable == movable


def test_ids_are_kept_only_if_there_is_one_for_each_token():
    stream = fed(stream_of(), *numbered("A", "B", "C"), token("DE", 7, 8))
    assert [(p.prompt_ids, p.ids) for p in stream.progress()] == [(b"1,2", b"10,11,12,7,8")]
    fed(stream, event("F", usage=(2, 7), token_ids=[9]))
    assert [(p.tokens, p.ids) for p in stream.progress()] == [(7, b"")]


@pytest.mark.parametrize("wanted", [False, True])
def test_only_a_client_that_asked_gets_ids(wanted):
    events = numbered(HM, {}, "A", "B")
    got = sent(fed(stream_of(return_token_ids=wanted), *events))
    ids = [each["choices"][0]["token_ids"] for each in got[1:]]
    assert ids == ([[10], [11], [12], [13]] if wanted else [None] * 3)
    assert got[0]["prompt_token_ids"] == ([1, 2] if wanted else None)


@pytest.mark.parametrize(
    ("fields", "deltas", "seen"),
    [
        ({}, ["Well", CALL, CALL, "and"], [("Well", 1, {})]),
        (JSON, [HM, {}, "{", "}"], [("", 1, HM)]),
        (JSON, ["{", "}"], []),
        ({"echo": True}, ["A", "B"], []),
    ],
)
def test_what_cannot_be_continued_is_held_back_until_it_is_whole(fields, deltas, seen):
    events = [*numbered(*deltas), token("", 9, finish="stop")]
    stream = fed(switch(stream_of(**fields), holds_back=True), *events[:-1])
    assert (stream.movable, stream.holding, said(stream)) == (True, True, seen)
    early = sent(stream)
    assert text_of(early) == "".join(text for text, _, _ in seen)
    assert early + sent(fed(stream, events[-1])) == sent(fed(stream_of(**fields), *events))


def test_what_is_held_back_goes_out_when_it_has_grown_too_large(monkeypatch):
    monkeypatch.setattr("gpupoold.gateway.protocols.stream.MAX_HELD_BACK", 1000)
    stream = fed(switch(stream_of(**JSON), holds_back=True), *numbered(*"x" * 20))
    assert (text_of(sent(stream)), stream.movable) == ("x" * 20, False)


def test_a_stream_that_is_cut_short_does_not_get_half_a_call_that_was_held_back():
    stream = fed(switch(stream_of(), holds_back=True), *numbered("Well", CALL))
    stream.close()
    deltas = [each["choices"][0]["delta"] for each in sent(stream)]
    assert deltas == [ROLE, {"content": "Well"}, {}]


@pytest.mark.parametrize(
    "last",
    [
        b"[DONE]",
        b'{"error": {"message": "engine dead", "code": 500}}',
        b'{"object": "error", "message": "engine dead"}',
        b'{"choices": [{"delta": {"content": "cut',
        event("lost", "abort"),
        event({}, "length", stop_reason="preempted"),
    ],
)
def test_only_a_normal_finish_ends_an_answer(last):
    stream = fed(stream_of(), "A")
    with pytest.raises(UpstreamError):
        stream.feed(last)
    assert (stream.complete, said(stream)) == (False, [("A", 1, {})])


def test_a_bad_request_that_shows_only_in_the_stream_is_the_clients_error():
    with pytest.raises(RequestError, match="too long"):
        stream_of().feed(b'{"error": {"message": "too long", "code": 400}}')


@pytest.mark.parametrize("running", [True, False], ids=["as vLLM counts", "with no running count"])
def test_usage_does_not_count_replayed_tokens_as_prompt(running):
    first = [event(text, usage=running and (10, n)) for n, text in enumerate(["A", "B", " "], 1)]
    stream = fed(stream_of(**USAGE), ROLE, *first)
    switch(stream)
    second = [event(ROLE, id="second"), event({**ROLE, "content": " C"}, "stop", id="second")]
    fed(stream, *second, closing(12, 1), b"[DONE]").close()

    *events, last = sent(stream)
    assert text_of(events) == "AB C"
    assert last == {"id": "first", "choices": [], "usage": counts(10, 3)}
    assert {(each["id"], "usage" in each) for each in events} == {("first", False)}
    assert sum("role" in each["choices"][0]["delta"] for each in events) == 1


def test_the_count_of_reasoning_tokens_survives_a_move():
    def detailed(delta, completion, reasoning, finish=None):
        details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
        fields = {**json.loads(event(delta, finish)), "usage": counts(10, completion) | details}
        return json.dumps(fields).encode()

    stream = fed(stream_of(**USAGE), detailed({"reasoning": "Hm"}, 7, 7), detailed("A", 8, 7))
    switch(stream)
    fed(stream, detailed("B", 1, 1, "stop"), b"[DONE]").close()
    details = {"completion_tokens_details": {"reasoning_tokens": 7}}
    assert sent(stream)[-1]["usage"] == counts(10, 9) | details


def test_the_last_event_keeps_what_the_engine_says_only_there():
    last = {"id": "first", "choices": [], "usage": counts(4, 1), "system_fingerprint": "vllm-1"}
    stream = fed(stream_of(**USAGE), event("A", "stop"), json.dumps(last).encode())
    stream.close()
    assert sent(stream)[-1] == last


def test_usage_is_sent_only_as_the_client_asked():
    events = event("A", "stop", usage=(4, 1)), closing(4, 1, cached=3), b"[DONE]"
    for options, expected in [
        ({}, []),
        ({"include_usage": True}, [{**counts(4, 1), "cached": 3}]),
        (
            {"include_usage": True, "continuous_usage_stats": True},
            [counts(4, 1), {**counts(4, 1), "cached": 3}],
        ),
    ]:
        stream = fed(stream_of(stream_options=options), *events)
        stream.close()
        assert [each["usage"] for each in sent(stream) if "usage" in each] == expected
        assert stream.tokens() == (4, 1)


@pytest.mark.parametrize(
    ("fields", "deltas", "text", "endings"),
    [
        ({}, ["A", "\n"], "A\n", [(0, "length", "preempted")]),
        ({"max_tokens": 2}, ["A", "B"], "AB", [(0, "length", None)]),
        ({"max_tokens": 2}, ["A", event("B", "length")], "AB", [(0, "length", None)]),
        ({"n": 2}, [event("A", "stop")], "A", [(0, "stop", None), (1, "length", "preempted")]),
    ],
)
def test_closing_finishes_each_choice_once(fields, deltas, text, endings):
    stream = fed(stream_of(**fields), *deltas)
    stream.close()
    *events, done = EventParser().feed(stream.take())
    events = [json.loads(each) for each in events]
    choices = [c for each in events for c in each["choices"] if c["finish_reason"]]
    assert [(c["index"], c["finish_reason"], c.get("stop_reason")) for c in choices] == endings
    assert (text_of(events), done) == (text, b"[DONE]")


@given(
    st.lists(st.sampled_from(["a", " b", "\n", " ", ".\n", "日", "E", "N", "D!"]), min_size=1),
    st.lists(st.integers(0, 6), max_size=5),
)
def test_wherever_it_is_cut_nothing_is_repeated_or_missing(tokens, cuts):
    """Each engine trims the text that it is given, and looks for the stop only in its own."""
    whole = "".join(tokens)
    stream = stream_of(stop="END", **USAGE)
    for steps in [*cuts, None]:
        ((text, count, _),) = said(stream) or [("", 0, {})]
        assert text == text.rstrip() == "".join(tokens[:count])
        switch(stream)
        fed(stream, ROLE)
        own, stopped = "", False
        for word in tokens[count:][:steps]:
            own += word
            if stopped := "END" in own:
                break
            fed(stream, word)
        if stopped or steps is None:
            fed(stream, event({}, "stop"), b"[DONE]").close()
            break
    *events, last = sent(stream)
    count = last["usage"]["completion_tokens"]
    assert text_of(events) == "".join(tokens[:count])
    assert text_of(events) == (whole[: whole.index("END") + 2] if "END" in whole else whole)


@given(
    st.lists(
        st.sampled_from(["a", " b", "\n", " ", "\u3000", "日", "E", '"', "", {}, HM, CALL]),
        max_size=10,
    ),
    st.sampled_from([{}, {"stop": "END"}, WITH_STOP, {"n": 2}, JSON, {"return_token_ids": True}]),
    st.sampled_from([None, {}, {"completion_tokens_details": {"reasoning_tokens": 3}}]),
    *[st.booleans()] * 3,
)
def test_the_fast_path_changes_nothing(deltas, fields, details, has_ids, moved, holds_back):
    def outcome(fast):
        stream = switch(stream_of(**fields, **USAGE), holds_back=holds_back)
        fed(stream, opening(1, 2))
        if moved and fed(stream, token({"reasoning": "So"}, 3)).movable:
            switch(stream, holds_back=holds_back)
        steps = []
        for number, delta in enumerate(deltas, 1):
            data = json.loads(token(delta, number, 0, new={"load": number / 8, "at": f"n{number}"}))
            data["id"] = "second"
            if not has_ids:
                data["choices"][0]["token_ids"] = None
            if details is not None:
                data["usage"] = counts(5, 2 * number) | details
            stream.feed(data := encode(data), None if fast else read_event(data))
            steps.append(stream.take())
        return steps, stream.progress(), stream.movable, stream.tokens()

    assert outcome(fast=True) == outcome(fast=False)


@pytest.mark.parametrize("field", ["content", "reasoning"])
def test_the_fast_path_takes_any_text_and_fields_that_it_has_never_seen(field):
    def novel(text, *ids):
        return token({field: text}, *ids, new={"load": ids[0] / 8, "on": [*ids], "at": text})

    stream = fed(stream_of(), opening(1), novel("A", 1))
    texts = ["\n", '"\\', " 日本🙂", "\x1b"]
    relayed = [stream.relay(novel(text, 20, 30)) for text in texts]
    assert [json.loads(each[6:])["choices"][0]["delta"][field] for each in relayed] == texts
    ((text, tokens, reasoning),) = said(stream)
    assert (text or reasoning[field], tokens) == ("A" + "".join(texts), 9)


KEYS = "id choices usage index delta text content role reasoning finish_reason completion_tokens"
junk = st.recursive(
    st.none() | st.integers() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=8,
)
events = st.one_of(
    st.binary(max_size=8),
    junk.map(lambda value: json.dumps(value, indent=1).encode()),
    junk.map(lambda value: json.dumps({"choices": [value]}, indent=1).encode()),
    st.builds(event, junk, st.sampled_from([None, "stop"]), st.sampled_from([None, (3, 1)])),
)


@given(st.lists(events, max_size=6))
def test_whatever_an_engine_says_the_client_gets_a_well_formed_stream(events):
    stream = fed(stream_of(**USAGE), "A")
    switch(stream)
    for each in events:
        with suppress(UpstreamError):
            stream.feed(each)
    stream.close()
    *frames, done, rest = stream.take().split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert not any(b"\n" in frame for frame in frames)
    assert {json.loads(frame.removeprefix(b"data: "))["id"] for frame in frames} == {"first"}


@pytest.mark.parametrize("field", ["content", "reasoning"])
def test_an_answer_takes_little_more_memory_than_its_text(field):
    stream, word = stream_of(), event({field: " word"})
    tracemalloc.start()
    try:
        for _ in range(2000):
            fed(stream, word).take()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert stream.progress()[0].tokens == 2000
    assert held < 2000 * 30
