"""Replies of chat that the sandbox's engine never gives."""

import json

import pytest

from gpupoold.gateway.errors import RequestError, UpstreamError
from gpupoold.gateway.protocols.translated.messages_reply import MessageReply, TokenCount
from gpupoold.gateway.protocols.translated.responses_reply import ResponseReply
from gpupoold.gateway.protocols.translated.responses_tools import Tool

TOOLS = {"patch": Tool("patch", custom=True), "n__f": Tool("f", "n")}


def response():
    return ResponseReply({"model": "m"}, TOOLS)


def call(index, arguments, name=None, call_id=None):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": call_id, "function": function}]}


def translated(answer, *chunks):
    frames = (f"data: {data}\n\n".encode() for data in (*map(json.dumps, chunks), "[DONE]"))
    out = b"".join(map(answer.events, frames)).decode()
    events = [each.split("\n") for each in out.split("\n\n")]
    return [json.loads(data.removeprefix("data: ")) for _, data in events[:-1]]


def streamed(answer, *deltas, finish="tool_calls"):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}]
    return translated(answer, *({"choices": [choice]} for choice in choices))


def whole(answer, message, finish="tool_calls", **more):
    reply = {"choices": [{"message": message, "finish_reason": finish}], **more}
    return json.loads(answer.reply(json.dumps(reply).encode()))


@pytest.mark.parametrize(
    "deltas",
    [
        [call(0, '{"a":1}', "f", "x"), call(1, "{", "g", "y"), call(1, "}")],
        [call(0, '{"a"', "f", "x"), call(1, "{", "g", "y"), call(0, ":1}"), call(1, "}")],
        [call(0, '{"a":1}', "f", "x"), call(0, "{", "g", "y"), call(0, "}")],
        [call(0, '{"a":1}', "f", "x"), call(1, "{}", "g", "y"), call(0, "\n")],
    ],
)
def test_calls_come_one_after_another_however_the_engine_mingles_them(deltas):
    events = [e for e in streamed(MessageReply("m"), *deltas) if "index" in e]
    assert [e["index"] for e in events] == sorted(e["index"] for e in events)
    started = [e["content_block"] for e in events if e["type"] == "content_block_start"]
    assert [(block["id"], block["name"]) for block in started] == [("x", "f"), ("y", "g")]
    inputs = [
        "".join(e["delta"]["partial_json"] for e in events if e["index"] == at and "delta" in e)
        for at in (0, 1)
    ]
    assert inputs == ['{"a":1}', "{}"]


def test_events_that_come_together_leave_as_one():
    out = MessageReply("m").events(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n' * 3)
    assert (out.count(b"text_delta"), out.count(b'"text":"aaa"')) == (1, 1)


def test_a_custom_tool_gets_its_text_and_a_namespace_its_name():
    deltas = call(0, '{"input":"+', "patch", "x"), call(0, '1\\n"}'), call(1, "", "n__f", "y")
    events = streamed(response(), *deltas)
    patch, function = events[-1]["response"]["output"]
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "+1\n")
    assert [e["delta"] for e in events if "delta" in e] == ["+1\n"]
    assert [function[key] for key in ("namespace", "name", "arguments")] == ["n", "f", "{}"]


def test_a_call_that_the_api_cannot_hold_is_an_error_unless_a_limit_cut_it():
    broken = call(0, '{"input":', "patch", "x")
    assert streamed(MessageReply("m"), broken)[-1]["error"]["type"] == "api_error"
    assert streamed(response(), broken)[-1]["type"] == "response.failed"
    for answer in (MessageReply("m"), response()):
        with pytest.raises(RequestError, match="invalid_tool_call"):
            whole(answer, broken)
    assert whole(MessageReply("m"), broken, "length")["stop_reason"] == "max_tokens"
    assert whole(response(), broken, "length")["output"][0]["status"] == "incomplete"


def test_a_named_tool_is_a_use_of_it_though_chat_says_stop():
    assert whole(MessageReply("m"), call(0, "{}", "f"), "stop")["stop_reason"] == "tool_use"


@pytest.mark.parametrize("field", ["stop_reason", "matched_stop"])
@pytest.mark.parametrize(
    ("delta", "reason"),
    [
        ({"content": "A"}, "stop_sequence"),
        (call(0, '{"a":', "f"), "stop_sequence"),
        (call(0, "", "f"), "stop_sequence"),
        (call(0, "{}", "f"), "tool_use"),
    ],
)
def test_a_stop_string_is_the_reason_unless_a_whole_call_came_before_it(field, delta, reason):
    choice = {"delta": delta, "finish_reason": "stop", field: "END"}
    assert (
        translated(MessageReply("m"), {"choices": [choice]})[-2]["delta"]["stop_reason"] == reason
    )


def test_an_engine_that_cannot_count_messages_is_not_taken_for_a_broken_one():
    with pytest.raises(RequestError, match="cannot count"):
        TokenCount().reply(b'{"tokens":[]}')


def test_cached_tokens_are_counted_as_each_api_counts_them():
    usage = {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 8}}
    ours = whole(MessageReply("m"), {"content": "A"}, usage=usage)["usage"]
    assert (ours["input_tokens"], ours["cache_read_input_tokens"]) == (2, 8)
    ours = whole(response(), {"content": "A"}, usage=usage)["usage"]
    assert (ours["input_tokens"], ours["input_tokens_details"]["cached_tokens"]) == (10, 8)


def test_a_held_stream_is_kept_alive_and_gets_the_gateways_error():
    error = {"error": {"message": "None", "type": "server_error", "code": "no_replica"}}
    message, other, comment = MessageReply("m"), response(), b": keep-alive\n\n"
    assert message.events(comment) == b'event: ping\ndata: {"type":"ping"}\n\n'
    assert other.events(comment) == comment
    assert translated(message, error)[-1]["error"] == {
        "type": "overloaded_error",
        "message": "None",
    }
    assert translated(other, error)[-1]["response"]["error"]["message"] == "None"


def test_an_unreadable_reply_is_retried_and_an_unreadable_event_ends_the_stream():
    answer = MessageReply("m")
    with pytest.raises(UpstreamError):
        answer.reply(b'{"choices":[]}')
    events = streamed(answer, {"content": "A"}, {"tool_calls": 7}, {"content": "B"})
    assert [event["type"] for event in events[-2:]] == ["content_block_delta", "error"]
