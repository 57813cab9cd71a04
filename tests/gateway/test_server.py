"""Routing, limits, errors and metrics."""

import asyncio
import gzip
import json
import socket
from contextlib import AsyncExitStack

import aiohttp
import openai
import pytest
from aiohttp import web

from gpupoold.gateway.protocols.routes import PROTOCOLS
from gpupoold.gateway.proxy.attempt import FALLBACK_HEADER
from tests.gateway.rig import CHAT, MODEL, TOOLS, Rig, uncut
from tests.support import eventually

IN_FLIGHT = "gpupoold_gateway_requests_in_flight"


async def post(rig, data, route="chat/completions", **options):
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{rig.url}/{route}", data=data, **options) as response,
    ):
        return response.status, await response.json()


async def test_requests_go_to_the_ready_replica_of_their_model_with_the_least_work(rig):
    engines = [await rig.engine(steps=0) for _ in range(3)]
    other, unready, draining = [await rig.engine(model=m) for m in ("other", MODEL, MODEL)]
    rig.change(unready, ready=False)
    rig.drain(draining)
    long = rig.stream(messages=[{"role": "user", "content": "x" * 200_000}])
    await eventually(lambda: any(engine.held for engine in engines))
    short = [rig.stream() for _ in range(6)]

    await eventually(lambda: sorted(engine.held for engine in engines), [1, 3, 3])

    assert other.taken == unready.taken == draining.taken == 0
    for engine in engines:
        engine.allow()
    await asyncio.gather(long, *short)
    assert [model.id async for model in rig.client.models.list()] == ["other", MODEL]
    assert (await rig.client.models.retrieve(MODEL)).id == MODEL
    assert rig.metric("gpupoold_gateway_time_to_first_token_seconds_count", model=MODEL) == 7


async def test_the_clients_own_stream_reader_puts_a_moved_tool_call_together(rig):
    first = await rig.engine(steps=3)

    async def call():
        async with rig.client.chat.completions.stream(**CHAT, tools=TOOLS) as stream:
            async for event in stream:
                if event.type == "content.delta" and event.delta:
                    begun.set()
            return (await stream.get_final_completion()).choices[0]

    begun = asyncio.Event()
    calling = asyncio.create_task(call())
    await begun.wait()
    await rig.engine()
    rig.drain(first)

    choice = await calling
    assert (choice.message.role, choice.finish_reason) == ("assistant", "tool_calls")
    assert json.loads(choice.message.tool_calls[0].function.arguments)["text"]
    await rig.counted(continued=1)


async def test_a_model_with_no_replica_is_503_and_an_unknown_one_404(start):
    rig = await start(replicaWait="50ms", models={"listed": {}})
    rig.remove(await rig.engine())
    rig.gateway.router.catalog.workload_changed(None, ["declared"])
    for model in (MODEL, "listed", "declared"):
        with pytest.raises(openai.InternalServerError) as refusal:
            await rig.stream(model=model)
        assert (refusal.value.status_code, refusal.value.code) == (503, "no_replica")
        assert refusal.value.response.headers["Retry-After"] == "5"
    rig.gateway.router.catalog.workload_changed(["declared"], None)
    for model in ("declared", "made-up"):
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            await rig.client.chat.completions.create(**{**CHAT, "model": model})
    await rig.counted(refused=5)
    assert rig.metric("gpupoold_gateway_unavailable_total") == 3
    assert rig.metric("gpupoold_gateway_unavailable_total", model=MODEL, code="no_replica") == 1
    labels = {sample.labels["model"] for sample in rig.samples("gpupoold_gateway_requests_total")}
    assert labels == {MODEL, "listed", "declared", "unknown"}


async def test_requests_wait_for_a_replica_up_to_a_stated_number(start):
    rig = await start(maxWaiting=2)
    waiting = [rig.stream(), rig.stream()]
    await eventually(lambda: rig.metric(IN_FLIGHT), 2)
    with pytest.raises(openai.InternalServerError, match="limit of 2 requests waiting"):
        await rig.stream()
    await rig.engine()
    assert [(await each).text for each in waiting] == [(await uncut()).text] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"maxRequests": 1}, "1 requests in flight"), ({"maxBufferedSize": "1Mi"}, "1048576 bytes")],
)
async def test_a_full_gateway_refuses_and_then_recovers(start, settings, message):
    rig = await start(**settings)
    engine = await rig.engine(steps=0)
    large = {"messages": [{"role": "user", "content": "x" * 600_000}]}
    first = rig.stream(**large)
    await eventually(lambda: engine.held)
    with pytest.raises(openai.InternalServerError, match=message):
        await rig.stream(**large)
    engine.allow()
    await first
    await eventually(lambda: rig.metric(IN_FLIGHT), 0)
    assert (await rig.stream(**large)).text == first.text


async def test_bad_requests_are_refused_in_openais_format(start):
    rig = await start(maxBodySize="1Mi")
    await rig.engine()
    large = json.dumps({**CHAT, "user": "x" * 2**20}).encode()

    async def chunked():
        yield large

    zipped = {"headers": {"Content-Encoding": "gzip"}}
    image = [{"type": "image_url", "image_url": {"url": "http://images.invalid/a.png"}}]
    media = {**CHAT, "messages": [{"role": "user", "content": image}]}
    replies = [
        await post(rig, chunked()),
        await post(rig, gzip.compress(large), **zipped),
        await post(rig, b"not gzip", **zipped),
        await post(rig, b"{"),
        await post(rig, json.dumps(media)),
        await post(rig, b"{}", "images/generations"),
        await post(rig, json.dumps({**CHAT, "max_tokens": 10**6})),
    ]
    assert [(status, body["error"]["code"]) for status, body in replies] == [
        (413, "request_too_large"),
        (413, "request_too_large"),
        (400, "invalid_request"),
        (400, "invalid_json"),
        (400, "remote_media"),
        (404, "unknown_url"),
        (400, "invalid_request"),
    ]
    assert all(set(body["error"]) == {"message", "type", "param", "code"} for _, body in replies)
    assert all(f"POST {each.path}, " in replies[-2][1]["error"]["message"] for each in PROTOCOLS)
    assert replies[-1][1]["error"]["message"].startswith("max_tokens must be from 1 to")


@pytest.mark.parametrize(
    ("status", "said", "answer", "message"),
    [
        (404, '{"detail":"Not Found"}', 400, "model does not serve /v1/embeddings"),
        (501, '{"error":{"message":"No embeddings here","code":501}}', 400, "No embeddings here"),
        (404, '{"error":{"message":"Another model","code":404}}', 503, "No replica"),
    ],
)
async def test_a_route_that_the_model_does_not_serve_is_the_clients_error(
    start, status, said, answer, message
):
    async def refusing(request):
        return web.Response(status=status, text=said)

    rig = await start(replicaWait="0s")
    rig.lend(refusing, await rig.server(refusing))
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        await rig.client.embeddings.create(model=MODEL, input="one")
    assert refusal.value.status_code == answer


async def test_a_body_that_is_too_large_or_never_comes_is_refused_unread(start):
    rig = await start(clientTimeout="100ms")
    for length, status in ((2**30, b"413"), (10, b"408")):
        reader, writer = await asyncio.open_connection(rig.address.host, rig.address.port)
        writer.write(
            b"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length
        )
        assert status in await reader.readline()
        writer.close()


async def test_a_client_that_hangs_up_cancels_the_work(rig):
    engine = await rig.engine(steps=5)
    reading = await rig.held_stream(engine)
    whole = asyncio.create_task(rig.client.chat.completions.create(**CHAT))
    await eventually(lambda: engine.held, 2)
    reading.hang_up()
    whole.cancel()
    await eventually(lambda: engine.in_flight, 0)
    await rig.counted(cancelled=2)


class Flood:
    """An upstream that sends as fast as it is read, for ever."""

    def __init__(self):
        self.connection = None
        self.dropped = asyncio.Event()

    async def handle(self, request):
        if request.path == "/health":
            return web.Response()
        self.connection = request.protocol
        response = web.StreamResponse()
        await response.prepare(request)
        event = {"choices": [{"delta": {"content": "x"}}], "padding": "x" * 50_000}
        try:
            for _ in range(4000):  # 200 MB, far more than the sockets on the way can hold
                await response.write(b"data: %b\n\n" % json.dumps(event).encode())
                await asyncio.sleep(0)
            pytest.fail("the gateway took all of it")
        finally:
            self.dropped.set()


async def unread_stream(rig, flood):
    rig.lend(flood, await rig.server(flood.handle))
    client = socket.create_connection((rig.address.host, rig.address.port))
    body = json.dumps({**CHAT, "stream": True}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    client.sendall(head % len(body) + body)
    return client


async def test_a_client_that_stops_reading_is_not_buffered_for_and_is_dropped(start):
    rig, flood = await start(clientTimeout="200ms"), Flood()
    with await unread_stream(rig, flood):
        await rig.counted(cancelled=1)
        await flood.dropped.wait()
    assert 0 < rig.metric("gpupoold_gateway_tokens_total", kind="completion") < 1000


async def test_a_client_that_stops_reading_does_not_hold_up_a_drain(rig):
    flood = Flood()
    with await unread_stream(rig, flood):
        await eventually(lambda: flood.connection and flood.connection.writing_paused)
        await rig.engine()
        rig.drain(flood)
        await flood.dropped.wait()


async def test_a_fallback_gets_its_own_key_and_model_and_nothing_of_the_clients(start, tmp_path):
    seen = []

    async def provider(request):
        seen.append((request.path_qs, request.headers, await request.json()))
        if request.path.startswith("/full"):
            return web.Response(status=429)
        choice = {"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}
        return web.Response(text=f"data: {json.dumps({'choices': [choice]})}\n\n")

    base = f"http://127.0.0.1:{await (await start()).server(provider)}"
    (key := tmp_path / "key").write_text("theirs\r\n")
    fallbacks = [
        {"url": f"{base}/full/v1"},
        {"url": f"{base}/v1/?version=2", "keyFile": str(key), "model": "their-name"},
    ]
    rig = await start(models={MODEL: {"fallbacks": fallbacks}})

    assert (await rig.stream(extra_headers={"Cookie": "mine"})).text == "Hi"

    (_, first, _), (path, headers, body) = seen
    assert "Authorization" not in first
    assert path == "/v1/chat/completions?version=2"
    assert (headers["Authorization"], headers.get("Cookie")) == ("Bearer theirs", None)
    assert (body["model"], body["stream_options"]) == ("their-name", {"include_usage": True})

    await rig.engine()
    assert (await rig.stream()).text == (await uncut()).text
    assert len(seen) == 2


@pytest.mark.parametrize("continues", [True, False])
async def test_a_stream_moves_to_a_fallback_only_if_that_can_continue_it(start, continues):
    far = await start()
    remote = await far.engine()
    rig = await start(models={MODEL: {"fallbacks": [{"url": far.url, "continues": continues}]}})
    last = await rig.engine(steps=8)
    usage = {"stream_options": {"include_usage": True}}
    reading = await rig.held_stream(last, **usage)

    rig.drain(last)
    if not continues:
        last.allow()

    assert (await reading).summary == (await uncut(CHAT, usage)).summary
    assert bool(remote.taken) == continues


async def test_gateways_that_fall_back_to_each_other_do_not_loop(start):
    async def back_to_the_first(request):
        looped.append(request)
        return web.Response(status=503)

    looped = []
    url = f"http://127.0.0.1:{await (await start()).server(back_to_the_first)}/v1"
    second = await start(models={MODEL: {"fallbacks": [{"url": url}]}})
    first = await start(replicaWait="0s", models={MODEL: {"fallbacks": [{"url": second.url}]}})

    with pytest.raises(openai.InternalServerError, match="No replica"):
        await first.stream()

    await second.counted(refused=1)
    assert not looped
    direct = second.stream()
    assert FALLBACK_HEADER in (await eventually(lambda: looped))[0].headers
    direct.hang_up()


async def test_what_outlasts_the_shutdown_timeout_ends_cleanly():
    async with AsyncExitStack() as others:
        async with AsyncExitStack() as own:
            rig = await Rig.start(own, others=others)
            engine = await rig.engine(steps=5)
            reading = await rig.held_stream(engine)
            whole = asyncio.create_task(rig.client.chat.completions.create(**CHAT))
            await eventually(lambda: engine.held, 2)
        assert (await reading).endings() == [("length", "preempted")]
        with pytest.raises(openai.InternalServerError, match="No replica"):
            await whole


async def test_a_stop_string_is_not_mistaken_for_the_gateways_own_mark(rig):
    async def stopped(_):
        choice = {"message": {"content": "It was "}, "finish_reason": "stop"}
        return web.json_response({"choices": [{**choice, "stop_reason": "preempted"}]})

    rig.lend(stopped, await rig.server(stopped))
    reply = await rig.client.chat.completions.create(**CHAT, stop=["preempted"])
    assert reply.choices[0].message.content == "It was "
