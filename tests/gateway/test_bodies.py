"""Large and odd bodies, from clients and from engines: where they are decoded, and what is held."""

import asyncio
import gc
import io
import json
import re
import socket
import tracemalloc
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from gpupoold.gateway.protocols import base, chunks
from tests.gateway.rig import CHAT, MODEL, uncut
from tests.support import eventually

STREAM = {**CHAT, "stream": True}
MIB = 1 << 20


def frame(text="", finish=None, **fields):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return b"data: %b\n\n" % json.dumps({"id": "a", "choices": [choice], **fields}).encode()


END = frame(finish="stop") + b"data: [DONE]\n\n"


def counted(text, prompt, completion):
    """Its counts let the gateway verify a continuation."""
    return frame(text, usage={"prompt_tokens": prompt, "completion_tokens": completion})


async def scripted(rig, *steps, status=200):
    """A replica that sends each step that is bytes, and waits for each that is an event."""

    async def handle(request):
        if request.path == "/health":
            return web.Response()
        await request.release()
        response = web.StreamResponse(status=status)
        with suppress(ConnectionError):
            await response.prepare(request)
            for step in steps:
                await (response.write(step) if isinstance(step, bytes) else step.wait())
        return response

    rig.lend(handle, await rig.server(handle))
    return handle


async def post(rig, body, route="chat/completions"):
    async def data():
        yield body if isinstance(body, bytes) else json.dumps(body).encode()

    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{rig.url}/{route}", data=data()) as response,
    ):
        return response.status, await response.read()


def padded(item, count, body=STREAM):
    return json.dumps(body).encode()[:-1] + b',"x":[%b]}' % b",".join([item] * count)


@pytest.fixture
def decoded_here(monkeypatch):
    """The size of each body that this process decodes. A worker's process is not patched."""
    sizes = []
    for module in (base, chunks):

        def decode(*arguments, real=module._decode):
            sizes.append(len(arguments[-1]))
            return real(*arguments)

        monkeypatch.setattr(module, "_decode", decode)
    return sizes


async def test_a_large_request_is_checked_and_moved_without_being_decoded_here(rig, decoded_here):
    large = {"extra_body": {"x": [[1, 2]] * 10_000}}
    first = await rig.engine(steps=8)
    reading = await rig.held_stream(first, **large)
    await rig.engine()
    rig.drain(first)
    assert (await reading).summary == (await uncut()).summary

    parts = [{"type": "text", "text": "a"}] * 10_000 + [{"image_url": "http://images.invalid"}]
    status, said = await post(rig, {**CHAT, "messages": [{"content": parts}]})
    assert (status, json.loads(said)["error"]["code"]) == (400, "remote_media")
    assert max(decoded_here) < 1000


async def test_a_large_reply_is_passed_on_and_counted_without_being_decoded_here(rig, decoded_here):
    reply = json.dumps({"data": [0.123456] * 200_000, "usage": {"prompt_tokens": 7}}).encode()
    await scripted(rig, reply)
    assert await post(rig, {"model": MODEL, "input": "a"}, "embeddings") == (200, reply)
    await eventually(lambda: rig.metric("gpupoold_gateway_tokens_total", kind="prompt"), 7)
    assert max(decoded_here) < 1000


async def test_a_large_event_keeps_its_place_without_being_decoded_here(rig, decoded_here):
    await scripted(rig, frame("a") + frame("b", logprobs=[0.5] * 100_000) + frame("c") + END)
    reading = await rig.stream()
    assert (reading.text, len(reading.chunks[1]["logprobs"])) == ("abc", 100_000)
    assert max(decoded_here) < 1000


@pytest.mark.parametrize("padding", [0, MIB], ids=["in the loop", "in the worker"])
async def test_the_deepest_body_that_is_accepted_can_move(rig, padding):
    def nested(depth):
        return padded(b"[" * depth + b"]" * depth, 1, STREAM | {"user": "x" * padding})

    first = await scripted(rig, frame("a") + END)
    depth = 0
    for step in (1 << power for power in range(14, -1, -1)):
        status, _ = await post(rig, nested(depth + step))
        assert status in (200, 400)
        depth += step if status == 200 else 0
    assert depth > 900

    rig.remove(first)
    second = await scripted(rig, counted("a", 5, 1), asyncio.Event())
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{rig.url}/chat/completions", data=io.BytesIO(nested(depth))) as response,
    ):
        await scripted(rig, counted("b", 6, 1) + END)
        rig.drain(second)
        assert re.findall(r'"content": ?"(\w)"', await response.text()) == ["a", "b"]


async def test_a_body_that_is_too_deep_only_for_the_engine_is_the_clients_fault(rig):
    await rig.engine()
    for depth in range(900, 1010, 5):
        body = padded(b"[" * depth + b"]" * depth, 1, CHAT | {"user": "x" * (MIB // 4)})
        assert (await post(rig, body))[0] in (200, 400)


async def test_a_body_counts_at_the_size_that_encoding_it_again_gives(start):
    rig = await start(maxBufferedSize="1Mi")
    await rig.engine()
    assert (await post(rig, padded(b"1234", 100_000)))[0] == 200
    status, said = await post(rig, padded(b"1e15", 100_000))
    assert (status, json.loads(said)["error"]["code"]) == (503, "overloaded")


async def test_an_endless_line_ends_its_stream_when_there_is_no_room_for_it(start):
    rig = await start(maxBufferedSize="1Mi")
    await scripted(rig, frame("a"), b"data: " + b"x" * 2 * MIB, asyncio.Event())
    reading = await rig.stream()
    assert (reading.text, reading.endings()) == ("a", [("length", "preempted")])


@pytest.mark.parametrize(("room", "ending"), [("1Mi", "preempted"), ("4Mi", None)])
async def test_with_no_room_for_its_text_a_stream_goes_on_but_cannot_move(start, room, ending):
    rig = await start(maxBufferedSize=room)
    *gates, cut = (asyncio.Event() for _ in range(11))
    steps = [(gate, counted("x" * 20_000, 5, number)) for number, gate in enumerate(gates, 1)]
    await scripted(rig, *(step for pair in steps for step in pair), cut)
    reading = rig.stream(user="x" * 900_000)
    for number, gate in enumerate(gates, 1):
        gate.set()
        await eventually(lambda: len(reading.chunks), number)
    await scripted(rig, counted("", 15, 0) + END)
    cut.set()
    assert len((await reading).text) == 200_000
    assert reading.endings()[0][1] == ending


async def test_bodies_that_fill_the_limit_do_not_end_an_ordinary_stream(start):
    rig = await start(maxBufferedSize=str(MIB))
    engine = await rig.engine(steps=3)
    reading = await rig.held_stream(engine)
    for size in range(MIB, 0, -50):  # the largest that fits
        filler = asyncio.create_task(post(rig, {**CHAT, "user": "x" * size}))
        await eventually(lambda filler=filler: filler.done() or engine.held == 2)
        if not filler.done():
            break
    engine.allow()
    assert (await reading).summary == (await uncut()).summary
    assert (await filler)[0] == 200


async def test_a_client_that_stops_reading_is_dropped_when_there_is_no_room(start):
    rig = await start(maxBufferedSize="1Mi", clientTimeout="1h")
    await scripted(rig, *[frame(" x", padding="x" * 1000) * 50] * 2000, asyncio.Event())
    body = json.dumps({**STREAM, "n": 2, "user": "x" * 900_000}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection((rig.address.host, rig.address.port)) as client:
        await asyncio.to_thread(client.sendall, head % len(body) + body)
        await eventually(lambda: rig.metric("gpupoold_gateway_requests_total"), 1)


async def test_a_reply_that_failed_is_not_counted_against_the_next(start):
    rig = await start(maxBufferedSize="2Mi")
    reply = json.dumps({"data": "x" * MIB}).encode()
    for said in (reply[:-1], reply[:-1], reply):
        await scripted(rig, said)
    assert await post(rig, CHAT) == (200, reply)


@pytest.mark.parametrize("pieces", [1, 7])
async def test_an_engines_long_error_is_read_the_same_however_it_arrives(rig, pieces):
    said = json.dumps({"error": {"message": "Too long: " + "x" * 70_000, "code": "c"}}).encode()
    size = len(said) // pieces
    await scripted(rig, *(said[at : at + size] for at in range(0, len(said), size)), status=400)
    status, body = await post(rig, CHAT)
    error = json.loads(body)["error"]
    assert (status, error["code"]) == (400, "invalid_request")
    assert error["message"] == ("Too long: " + "x" * 2000)[:2000]


@pytest.mark.parametrize("body", [CHAT, STREAM], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "said",
    [
        b"",
        b'{"choices":[{"text":"a"}],"usage":{"prompt_tokens":1%b}}' % (b"0" * 400),
        b'{"choices":[{"text":"a"}],"x":%b}' % (b"[" * 5000 + b"]" * 5000),
        b'{"choices":[{"text":"a"}],"x":"\xff"}',
    ],
    ids=["nothing", "a huge count", "deep", "not UTF-8"],
)
async def test_an_unreadable_reply_is_the_engines_failure(rig, body, said):
    for _ in range(3):
        await scripted(rig, b"data: %b\n\n" % said if body is STREAM else said)
    assert (await post(rig, body))[0] == 502
    await rig.counted(failed=1)


async def test_a_fallback_whose_host_cannot_be_looked_up_is_only_unreachable(start):
    fallback = {"url": f"http://{'a' * 64}..invalid/v1"}  # no query can be made of this name
    rig = await start(replicaWait="0s", models={MODEL: {"fallbacks": [fallback]}})
    assert (await post(rig, CHAT))[0] == 503


async def test_no_refusal_quotes_the_model(start):
    rig = await start(replicaWait="0s")
    replies = [await post(rig, {**CHAT, "model": "sk-secret"})]
    await rig.engine()
    replies.append(await post(rig, {**CHAT, "model": "sk-secret"}))
    assert [(status, b"secret" in said) for status, said in replies] == [(503, False), (404, False)]


@pytest.mark.parametrize(
    "end", ["too large", "invalid", "unknown", "refused", "failed", "moved", "hung up"]
)
async def test_a_body_is_freed_with_its_request_and_not_by_the_garbage_collector(start, end):
    rig = await start(maxBodySize="3Mi")
    fields = {"invalid": {"n": "x"}, "unknown": {"model": "other"}}.get(end, {})
    body = padded(b'"%b"' % (b"x" * MIB), 4 if end == "too large" else 2, STREAM | fields)
    begun = [counted("a", 5, 1), asyncio.Event()]
    steps = [b"data: x" + b"x" * MIB + b"\n\n"] if end == "failed" else begun
    engines = [
        await scripted(
            rig, *[] if end == "refused" else steps, status=400 if end == "refused" else 200
        )
        for _ in range(3 if end == "failed" else 1)
    ]
    head = b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)
    if end == "too large":
        head = (
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        head += b"%x\r\n" % len(body)
    request, loop = head + body, asyncio.get_running_loop()

    gc.disable()
    tracemalloc.start()
    try:
        with socket.create_connection((rig.address.host, rig.address.port)) as client:
            client.setblocking(False)
            with suppress(ConnectionError):
                await loop.sock_sendall(client, request)
                await loop.sock_recv(client, 1)
            if end == "moved":
                await scripted(rig, counted("", 6, 0) + END)
                rig.drain(engines[0])
                await rig.counted(continued=1)
        await eventually(lambda: rig.metric("gpupoold_gateway_requests_total"), 1)
        await eventually(lambda: tracemalloc.get_traced_memory()[0] < MIB, timeout=5)
    finally:
        tracemalloc.stop()
        gc.enable()
