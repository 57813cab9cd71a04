"""Tokens that go straight from socket to socket reach the client as any others do."""

import asyncio
import json

import pytest

from gpupoold.gateway.protocols.stream import ResumableStream
from tests.gateway.rig import CHAT, uncut
from tests.support import eventually


@pytest.mark.parametrize("end", ["drain", "kill"])
async def test_a_stream_that_comes_token_by_token_is_intercepted_and_still_moves(
    rig, monkeypatch, end
):
    fed, feed = [], ResumableStream.feed
    monkeypatch.setattr(
        ResumableStream, "feed", lambda self, *args: (fed.append(args), feed(self, *args))
    )
    usage = {"stream_options": {"include_usage": True}}
    first = await rig.engine(steps=4)
    reading = await rig.held_stream(first, **usage)
    expected = await uncut(CHAT, usage)
    for tokens in range(4, 14):
        text = "".join(c["choices"][0]["delta"]["content"] for c in expected.chunks[: tokens + 1])
        first.allow(1)
        await eventually(lambda text=text: reading.text == text or text[-1].isspace())
        await eventually(lambda: not first.steps)
    assert len(fed) < len(reading.chunks) - 4

    await rig.engine()
    if end == "drain":
        rig.drain(first)
    else:
        await first.kill()
    assert (await reading).summary == expected.summary


async def test_a_client_of_http_1_0_gets_no_chunk_framing(rig):
    await rig.engine(tokens_per_second=500)
    body = json.dumps({**CHAT, "stream": True}).encode()
    reader, writer = await asyncio.open_connection(rig.address.host, rig.address.port)
    writer.write(b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body))
    writer.write(body)
    *frames, done, _ = (await reader.read()).partition(b"\r\n\r\n")[2].split(b"\n\n")
    writer.close()
    choices = [json.loads(frame.removeprefix(b"data: "))["choices"][0] for frame in frames]
    assert "".join(choice["delta"]["content"] for choice in choices) == (await uncut()).text
    assert done == b"data: [DONE]"
