"""The routes whose replies are never streamed from the engine."""

import asyncio

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.gateway.apis.clients import ASKED, post, tone
from tests.gateway.rig import MODEL
from tests.support import eventually

DOCUMENTS = ["cats purr", "the night is quiet"]
REQUESTS = {
    "/v1/rerank": {"model": MODEL, "query": "the night", "documents": DOCUMENTS},
    "/v1/score": {"model": MODEL, "queries": "the night", "documents": DOCUMENTS},
    "/tokenize": {"model": MODEL, "messages": ASKED},
}
SOUND = {"model": MODEL, "file": ("tone.wav", tone(2))}


@pytest.mark.parametrize("path", REQUESTS)
async def test_a_reply_is_the_engines_own_after_another_has_failed(rig, path):
    async def fail(_):
        rig.change(engine, ready=True)
        return web.Response(status=500)

    engine = await rig.engine()
    rig.change(engine, ready=False)
    rig.lend("broken", await rig.server(fail))
    status, reply = await post(rig.address, path, REQUESTS[path])
    _, own = await post(f"127.0.0.1:{engine.port}", path, REQUESTS[path])
    passing = {"id": None, "created": None}
    assert (status, reply | passing) == (200, own | passing)
    await rig.counted(retried=1)
    tokens = 0 if path == "/tokenize" else own["usage"]["prompt_tokens"]
    assert rig.metric("gpupoold_gateway_tokens_total") == tokens


async def test_sglangs_list_of_ranks_is_passed_on(rig):
    async def rank(_):
        return web.json_response([{"score": 0.5, "index": 0}])

    rig.lend("sglang", await rig.server(rank))
    reply = await post(rig.address, "/v1/rerank", REQUESTS["/v1/rerank"])
    assert reply == (200, [{"score": 0.5, "index": 0}])


async def test_a_transcription_starts_again_when_its_replica_drains(rig):
    create = rig.client.audio.transcriptions.create
    first = await rig.engine(steps=0)
    transcribing = asyncio.create_task(create(**SOUND))
    await eventually(lambda: first.held)
    await rig.engine()
    rig.drain(first)
    transcript = await transcribing
    await rig.counted(retried=1)
    written = -(-len(transcript.text.encode()) // 4)
    assert rig.metric("gpupoold_gateway_tokens_total") == 200 + written

    assert await create(**SOUND, response_format="text") == transcript.text + "\n"
    assert (await create(**SOUND, response_format="verbose_json")).duration == 2
    delta, done = [event async for event in await create(**SOUND, stream=True)]
    assert (delta.delta, done.text, done.usage.input_tokens) == (*[transcript.text] * 2, 200)
    with pytest.raises(openai.BadRequestError, match="unsupported audio"):
        await create(model=MODEL, file=("tone.wav", b"not a sound"))


async def test_the_engine_gets_every_part_of_a_form_and_its_own_name_for_the_model(rig):
    async def transcribe(request):
        form = await request.post()
        seen.extend((k, v if isinstance(v, str) else v.file.read()) for k, v in form.items())
        return web.json_response({"text": "Hello", "usage": {"type": "tokens", "input_tokens": 7}})

    seen, sound = [], b"\r\n--x--\r\n" + bytes(range(256)) * 4000
    rig.lend("whisper", await rig.server(transcribe))
    rig.change("whisper", served_names={MODEL: "own"})
    form = aiohttp.FormData([("model", "first"), ("prompt", "Café\r\n"), ("model", MODEL)])
    form.add_fields(("timestamp_granularities[]", "word"), ("timestamp_granularities[]", "segment"))
    form.add_field("file", sound, filename='a "é".wav')
    assert (await post(rig.address, "/v1/audio/transcriptions", data=form))[0] == 200
    assert seen == [
        ("model", "own"),
        ("response_format", "json"),
        ("prompt", "Café\r\n"),
        ("timestamp_granularities[]", "word"),
        ("timestamp_granularities[]", "segment"),
        ("file", sound),
    ]
    await eventually(lambda: rig.metric("gpupoold_gateway_tokens_total"), 7 + 2)
