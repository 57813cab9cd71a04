"""Requests to the translated APIs, the replies that they translate, and forms."""

import json
import pickle
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from gpupoold.gateway.errors import RequestError, UpstreamError
from gpupoold.gateway.protocols.form import read_form
from gpupoold.gateway.protocols.media import has_remote_media
from gpupoold.gateway.protocols.transcriptions import Transcriptions
from gpupoold.gateway.protocols.translated.messages import CountTokens, Messages
from gpupoold.gateway.protocols.translated.responses import Responses
from tests.support.fuzz import damaged, edited, encoded

TEXT = {"type": "text", "text": "Hi"}
IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,a"}}
DOCUMENT = {"type": "document", "source": {"type": "content", "content": [TEXT]}}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE, DOCUMENT]}
MESSAGE = {
    "model": "m",
    "stream": True,
    "max_tokens": 9,
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
        {"role": "user", "content": [RESULT, TEXT]},
        {"role": "assistant", "content": "So"},
    ],
    "tools": [{"name": "f", "input_schema": {}, "input_examples": [{}]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
    "stop_sequences": ["END"],
}
CUSTOM = {"type": "custom", "name": "f", "format": {"definition": "start: /a/"}}
RESPONSE = {
    "model": "m",
    "stream": True,
    "instructions": "Be brief",
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,a"}]},
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Done"},
        {"role": "assistant", "content": "So", "status": "incomplete"},
    ],
    "tools": [CUSTOM, {"type": "namespace", "name": "n", "tools": [CUSTOM]}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [CUSTOM]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}},
    "include": ["reasoning.encrypted_content"],
    "max_output_tokens": 9,
}
APIS = [(Messages(), MESSAGE), (Responses(), RESPONSE), (CountTokens(), MESSAGE)]

CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": '{"input":"a"}'}}
DELTAS = [{"reasoning": "Hm"}, {"content": "A\n\n"}, {"tool_calls": [CALL, CALL | {"index": 1}]}]
USAGE = {"prompt_tokens": 5, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
ENDING = {"finish_reason": "stop", "stop_reason": "END"}
EVENTS = [{"choices": [{"delta": delta}], "usage": USAGE} for delta in DELTAS]
EVENTS.append({"choices": [{"delta": {}, **ENDING}]})
REPLY = {"choices": [{"message": DELTAS[0] | DELTAS[1] | DELTAS[2], **ENDING}], "count": 1}
FINAL = {"message_stop", "error", "response.completed", "response.incomplete", "response.failed"}

FORM_TYPE = "multipart/form-data; boundary=b"
PARTS = ('model"\r\n\r\nm', 'stream"\r\n\r\ntrue', 'response_format"\r\n\r\ndiarized_json')
PARTS += ('file"; filename="a.wav"\r\nContent-Type: audio/wav\r\n\r\nsound',)
FORM = "".join(f'--b\r\nContent-Disposition: form-data; name="{each}\r\n' for each in PARTS)
FORM = f"{FORM}--b--\r\n".encode()
TRANSCRIPT = {"text": "Hi", "duration": 1.5, "usage": {"seconds": 2}, "segments": [{"text": "Hi"}]}


def translation_of(api, body):
    return api.parse(json.dumps(body).encode()).translation


@given(st.data(), st.sampled_from(APIS))
def test_a_translated_request_is_refused_or_is_one_for_chat(data, example):
    api, body = example
    try:
        request = pickle.loads(pickle.dumps(api.parse(data.draw(encoded(body)))))
    except RequestError as refusal:
        assert refusal.status == 400
    else:
        messages = json.loads(b"".join(request.body.pieces({})))["messages"]
        assert {each["role"] for each in messages} <= {"system", "user", "assistant", "tool"}
        assert not has_remote_media(messages, is_content=False)


@given(st.sampled_from(APIS[:2]), st.lists(damaged(EVENTS), max_size=6))
def test_a_translated_stream_has_its_blocks_in_order_and_ends_once(example, chunks):
    answer = translation_of(*example)
    frames = [*(json.dumps(chunk).encode() for chunk in chunks), b"[DONE]"]
    out = b"".join(answer.events(b"data: %b\n\n" % frame) for frame in frames)
    events = [json.loads(line[6:]) for line in out.split(b"\n") if line.startswith(b"data: ")]
    assert events[0]["type"] in ("message_start", "response.created")
    assert [event for event in events if event["type"] in FINAL] == events[-1:]
    places = [event[key] for event in events for key in ("index", "output_index") if key in event]
    assert places == sorted(places)


@given(st.sampled_from(APIS), encoded(REPLY))
def test_a_translated_reply_is_json_or_a_failure(example, reply):
    with suppress(UpstreamError, RequestError):
        assert json.loads(translation_of(*example).reply(reply)).keys() & {"usage", "input_tokens"}


@given(edited([FORM]), st.just(FORM_TYPE.encode()) | edited([FORM_TYPE.encode()]))
def test_an_engine_finds_in_a_form_only_the_model_that_was_checked(form, content_type):
    try:
        request = Transcriptions().parse(form, False, content_type.decode(errors="surrogateescape"))
    except RequestError as refusal:
        assert refusal.status == 400
    else:
        parts = read_form(b"".join(request.body.pieces({})), request.content_type)
        assert [part.data.decode() for part in parts if part.name == "model"] == [request.model]
        assert all(part.name != "stream" for part in parts)


@given(encoded(TRANSCRIPT))
def test_a_transcript_is_counted_and_ends_its_events_or_is_a_failure(reply):
    translation = Transcriptions().parse(FORM, content_type=FORM_TYPE).translation
    with suppress(UpstreamError, RequestError):
        tokens = sum(Transcriptions.read_reply(reply))
        events = [json.loads(each[6:]) for each in translation.reply(reply).split(b"\n\n")[:-1]]
        assert events[-1]["usage"]["total_tokens"] == tokens >= 0
