"""Real vLLM's events must stay on the fast path, or every token costs several times as much."""

import json

import pytest

from benchmarks.gateway_cost import recordings
from gpupoold.gateway.protocols import fast_path
from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.protocols.chunks import read_event
from gpupoold.gateway.protocols.stream import ResumableStream


def new_stream(**fields):
    stream = ResumableStream(
        ChatCompletions().parse(json.dumps(recordings.REQUEST | fields).encode())
    )
    stream.switch_upstream()
    return stream


def relayed(stream, events):
    """What the client gets, and the numbers of the events that had to be decoded."""
    out, decoded = b"", []
    for number, data in enumerate(events):
        if (frame := stream.relay(data)) is None:
            decoded.append(number)
            stream.feed(data)
        out += frame or stream.take()
    return out, decoded


def test_the_recordings_answer_what_the_gateway_asks_for():
    asked = json.loads(b"".join(new_stream().request.upstream_body(None, None, True)))
    assert asked == recordings.REQUEST | recordings.ASKERS["gateway"]


@pytest.mark.parametrize("fields", [{}, {"stop": ["\n\nUser:"]}, {"return_token_ids": True}])
@pytest.mark.parametrize("new_fields", [False, True])
@pytest.mark.parametrize("kind", recordings.KINDS)
def test_only_the_first_and_last_events_of_vllm_are_decoded(kind, new_fields, fields):
    events = recordings.events(kind, "gateway")[:-3]
    events = recordings.with_new_fields([*events, b""])[:-1] if new_fields else events
    fast, slow = new_stream(**fields), new_stream(**fields)
    out, decoded = relayed(fast, events)
    for data in events:
        slow.feed(data, read_event(data))
    # A parser may keep a token's text back, and such an event is held until the next.
    silent = [at for at, data in enumerate(events) if b'"delta":{}' in data]
    assert decoded == sorted([0, 1, *silent, *(at + 1 for at in silent)]) and len(silent) < 3
    assert (out, fast.progress()) == (slow.take(), slow.progress())


def test_a_stream_uses_what_an_earlier_one_has_learned(monkeypatch):
    events = recordings.events("plain", "gateway")[:4]
    relayed(new_stream(), events)
    monkeypatch.delattr(fast_path, "_learn")
    others = [data.replace(b"chatcmpl-", b"chatcmpl-other") for data in events]
    out, decoded = relayed(new_stream(), others)
    assert decoded == [0, 1] and out.count(b"chatcmpl-other") == 4
