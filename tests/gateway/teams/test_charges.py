"""What a team pays for each API, and for requests that take a detour."""

import aiohttp
import pytest
from aiohttp import web

from tests.gateway.apis.clients import ASKED, MESSAGE, RESPONSE, post, tone
from tests.gateway.rig import CHAT, MODEL, PLAIN, TOOLS, Leashed, uncut
from tests.gateway.teams.callers import IN_FLIGHT
from tests.support import eventually

TOKENS = "gpupoold_gateway_team_tokens_total"
TEAMS = {"default": {"tokensPerMinute": 10**6}}
USAGE = {"stream_options": {"include_usage": True}}
GENERATED = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": PLAIN,
    "/v1/responses": RESPONSE,
    "/v1/messages": MESSAGE,
}
POOLED = {
    "/v1/embeddings": {"model": MODEL, "input": ["cats purr", "the night"]},
    "/v1/rerank": {"model": MODEL, "query": "the night", "documents": ["cats purr"]},
    "/v1/score": {"model": MODEL, "queries": "the night", "documents": ["cats purr"]},
}


async def charged(rig):
    await eventually(lambda: rig.metric(IN_FLIGHT), 0)
    return rig.metric(TOKENS)


async def test_each_api_is_charged_its_usage_whether_streamed_or_not(start):
    rig, owed = await start(teams=TEAMS), 0
    await rig.engine()
    for path, body in (GENERATED | POOLED).items():
        usage = (await post(rig.address, path, body))[1]["usage"]
        tokens = usage.get("total_tokens") or usage["input_tokens"] + usage["output_tokens"]
        assert await charged(rig) == (owed := owed + tokens), path
        if path in GENERATED:
            url = f"http://{rig.address}{path}"
            async with aiohttp.request("POST", url, json=body | {"stream": True}) as response:
                assert await response.read() and "x-ratelimit-limit-tokens" in response.headers
            assert await charged(rig) == (owed := owed + tokens), path
    create = rig.client.audio.transcriptions.create
    *_, done = [e async for e in await create(model=MODEL, file=("a.wav", tone(1)), stream=True)]
    assert await charged(rig) == owed + done.usage.total_tokens


@pytest.mark.parametrize("path", ["/tokenize", "/v1/messages/count_tokens"])
async def test_counting_tokens_takes_none(start, path):
    rig = await start(teams={"default": {"tokensPerMinute": 100}})
    await rig.engine()
    url, body = f"http://{rig.address}{path}", {"model": MODEL, "messages": ASKED * 20}
    async with aiohttp.request("POST", url, json=body) as response:
        assert (response.status, response.headers["x-ratelimit-remaining-tokens"]) == (200, "100")
    assert await charged(rig) == 0


@pytest.mark.parametrize("fields", [{}, {"n": 3}, {"tools": TOOLS}])
async def test_a_stream_that_moved_or_was_held_back_is_charged_once(start, fields):
    rig = await start(teams=TEAMS, models={MODEL: {"holdBack": True}})
    reading = await rig.held_stream(first := await rig.engine(steps=12), **fields)
    await rig.engine()
    rig.drain(first)
    await reading
    await rig.counted(continued=1)
    [usage] = (await uncut(CHAT, fields | USAGE)).usages
    assert await charged(rig) == usage["total_tokens"]


async def test_a_fallbacks_stream_is_charged_though_no_usage_was_asked(start):
    port = await (engine := Leashed()).start("127.0.0.1", 0)
    fallbacks = [{"url": f"http://127.0.0.1:{port}/v1"}]
    rig = await start(teams=TEAMS, models={MODEL: {"fallbacks": fallbacks}})
    await rig.stream()
    await engine.kill()
    [usage] = (await uncut(CHAT, USAGE)).usages
    assert await charged(rig) == usage["total_tokens"]


@pytest.mark.parametrize(("status", "least", "most"), [(200, 1000, 1100), (400, 0, 0)])
async def test_a_reply_with_no_usage_is_charged_by_size_unless_an_error(start, status, least, most):
    async def rank(_):
        return web.json_response([{"score": 0.5, "index": 0}], status=status)

    rig = await start(teams=TEAMS)
    rig.lend("sglang", await rig.server(rank))
    await post(rig.address, "/v1/rerank", POOLED["/v1/rerank"] | {"query": "x" * 4000})
    assert least <= await charged(rig) <= most
