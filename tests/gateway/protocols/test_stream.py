import json
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.gateway.errors import RequestError, UpstreamError
from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.protocols.request import Progress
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


def withholding(*tokens):
    """As vLLM sends these when the longest stop string has five characters."""
    texts = ["".join(tokens[:count])[:-4] for count in range(len(tokens) + 1)]
    return [event(texts[n][len(texts[n - 1]) :], usage=(9, n)) for n in range(1, len(texts))]


def fed(stream, *events):
    for each in events:
        stream.feed(each if isinstance(each, bytes) else event(each))
    return stream


def sent(stream):
    return [json.loads(data) for data in EventParser().feed(stream.take()) if data != b"[DONE]"]


def text_of(events):
    return "".join(c["delta"].get("content") or "" for each in events for c in each["choices"])


@pytest.mark.parametrize(
    ("fields", "deltas", "progress"),
    [
        pytest.param({}, [ROLE], None, id="a role alone is not a beginning"),
        pytest.param({}, [ROLE, "A", " b"], Progress("A b", 2), id="plain text"),
        pytest.param({}, ["A", ".\n", " "], Progress("A", 1), id="white space waits"),
        pytest.param({}, ["A", "\n", "B"], Progress("A\nB", 3), id="until text follows"),
        pytest.param({"stop": "END"}, ["A", " E", "N"], Progress("A", 1), id="half a stop waits"),
        pytest.param({"stop": "END"}, ["E", "N", "V"], Progress("ENV", 3), id="until it is none"),
        pytest.param(
            {},
            [event("A b c", usage=(9, 3)), event("", usage=(9, 4))],
            Progress("A b c", 3),
            id="the engine's count is used, less the half of a character",
        ),
        pytest.param(
            {"stop": "STOP!"},
            withholding("one", " two", " a", " few", " words"),
            Progress("one two a few w", 4),
            id="tokens that are withheld for a stop string do not count",
        ),
        pytest.param(
            {"stop": "STOP!"},
            withholding("one", " two", " a", " few", " more"),
            Progress("one two a", 3),
            id="nor do those of an event that waits",
        ),
        pytest.param(
            {"stop": "STOP!"},
            withholding("ab", "cd", "ef"),
            Progress("ab", 1),
            id="the first tokens are shared out by length",
        ),
        pytest.param(
            {"stop": "STOP!", "include_stop_str_in_output": True},
            [event("one", usage=(9, 1)), event(" two", usage=(9, 2))],
            Progress("one two", 2),
            id="nothing is withheld if the stop string is to be sent",
        ),
        pytest.param(
            {},
            [{"reasoning": "H"}, {"reasoning": "m"}, "\n\n", "Yes"],
            Progress("\n\nYes", 4, {"reasoning": "Hm"}),
            id="reasoning goes along",
        ),
    ],
)
def test_the_client_has_exactly_the_text_that_a_move_goes_on_from(fields, deltas, progress):
    stream = fed(stream_of(**fields), *deltas)
    assert stream.movable
    assert stream.progress() == progress
    assert text_of(sent(stream)) == (progress.text if progress else "")
    stream.switch_upstream()
    assert stream.progress() == progress


@pytest.mark.parametrize(
    ("fields", "deltas", "movable"),
    [
        ({}, [{"reasoning_content": "Hm"}], False),
        ({}, [{"reasoning_content": "Hm"}, "\n\n"], False),
        ({}, ["Yes", {"reasoning": "Hm"}, "No"], False),
        ({}, ["<think>", "Hm"], False),
        ({}, ["<think>", "Hm", "</think>"], False),
        ({}, ["<think>", "Hm", "</think>", "\n", "Yes"], True),
        ({}, ["Well", CALL], False),
        ({}, ["Well", CALL, "and"], False),
        ({}, ["A", *" " * (MAX_HELD + 1)], False),
        ({}, ["A", *" " * (MAX_HELD + 1), "B"], True),
        ({}, ["x" * 2**20, "y"], False),
        ({}, ["A", event({}, "stop")], False),
        ({"max_tokens": 2}, ["A", "B"], False),
        ({"n": 2}, [ROLE], True),
        ({"n": 2}, [ROLE, "A"], False),
    ],
)
def test_a_stream_can_move_only_from_a_clean_place_in_its_answer(fields, deltas, movable):
    assert fed(stream_of(**fields), *deltas).movable == movable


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
    assert (stream.complete, stream.progress()) == (False, Progress("A", 1))


def test_a_bad_request_that_shows_only_in_the_stream_is_the_clients_error():
    with pytest.raises(RequestError, match="too long"):
        stream_of().feed(b'{"error": {"message": "too long", "code": 400}}')


@pytest.mark.parametrize("running", [True, False], ids=["as vLLM counts", "as llama.cpp counts"])
def test_usage_does_not_count_replayed_tokens_as_prompt(running):
    first = [event(text, usage=running and (10, n)) for n, text in enumerate(["A", "B", " "], 1)]
    stream = fed(stream_of(**USAGE), ROLE, *first)
    stream.switch_upstream()
    second = [event(ROLE, id="second"), event({**ROLE, "content": " C"}, "stop", id="second")]
    fed(stream, *second, closing(12, 1), b"[DONE]").close()

    *events, last = sent(stream)
    assert text_of(events) == "AB C"
    assert last == {"id": "first", "choices": [], "usage": counts(10, 3)}
    assert {(each["id"], "usage" in each) for each in events} == {("first", False)}
    assert sum("role" in each["choices"][0]["delta"] for each in events) == 1


def test_the_count_of_reasoning_tokens_survives_a_move():
    def counted(delta, completion, reasoning, finish=None):
        details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
        fields = {**json.loads(event(delta, finish)), "usage": counts(10, completion) | details}
        return json.dumps(fields).encode()

    stream = fed(stream_of(**USAGE), counted({"reasoning": "Hm"}, 7, 7), counted("A", 8, 7))
    stream.switch_upstream()
    fed(stream, counted("B", 1, 0, "stop"), b"[DONE]").close()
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
        progress = stream.progress() or Progress("", 0)
        assert progress.text == progress.text.rstrip() == "".join(tokens[: progress.tokens])
        stream.switch_upstream()
        fed(stream, ROLE)
        own, stopped = "", False
        for token in tokens[progress.tokens :][:steps]:
            own += token
            if stopped := "END" in own:
                break
            fed(stream, token)
        if stopped or steps is None:
            fed(stream, event({}, "stop"), b"[DONE]").close()
            break
    *events, last = sent(stream)
    count = last["usage"]["completion_tokens"]
    assert text_of(events) == "".join(tokens[:count])
    assert text_of(events) == (whole[: whole.index("END") + 2] if "END" in whole else whole)


@given(
    st.lists(st.sampled_from(["a", " b", "\n", " ", "\u3000", "日", "E", '"', CALL]), max_size=8),
    st.sampled_from([{}, {"stop": "END"}, {"n": 2}]),
    st.sampled_from([None, {}, {"completion_tokens_details": {"reasoning_tokens": 3}}]),
)
def test_the_fast_path_for_vllms_spelling_changes_nothing(deltas, fields, counted):
    def outcome(**spelling):
        stream = fed(stream_of(**fields, **USAGE), "A")
        stream.switch_upstream()
        steps = []
        for number, delta in enumerate(["B", *deltas], 1):
            data = json.loads(event(delta, id="second"))
            if counted is not None:
                data["usage"] = {
                    "prompt_tokens": 5,
                    "total_tokens": 9,
                    "completion_tokens": 2 * number,
                    **counted,
                }
            stream.feed(json.dumps(data, ensure_ascii=False, **spelling).encode())
            steps.append((sent(stream), stream.progress(), stream.movable))
        return bool(stream._segment.fast_path), steps, stream.tokens()

    assert outcome(separators=",:") == (True, *outcome()[1:])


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
    stream.switch_upstream()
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
    assert stream.progress().tokens == 2000
    assert held < 2000 * 20
