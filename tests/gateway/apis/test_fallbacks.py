"""Each API, while its model has only fallbacks."""

import aiohttp
import pytest
from aiohttp import web

from tests.gateway.apis.clients import ASKED, MESSAGE, RESPONSE, post, tone
from tests.gateway.rig import MODEL

REQUESTS = {
    "/v1/responses": RESPONSE,
    "/v1/messages": MESSAGE,
    "/v1/messages/count_tokens": {"model": MODEL, "messages": ASKED},
    "/v1/rerank": {"model": MODEL, "query": "night", "documents": ["day"]},
    "/v1/score": {"model": MODEL, "queries": "night", "documents": ["day"]},
    "/tokenize": {"model": MODEL, "prompt": "night"},
    "/v1/audio/transcriptions": None,
}


def ask(rig, path):
    if body := REQUESTS[path]:
        return post(rig.address, path, body)
    form = aiohttp.FormData({"model": MODEL})
    form.add_field("file", tone(1), filename="tone.wav")
    return post(rig.address, path, data=form)


def falling_back_to(*urls):
    return {MODEL: {"fallbacks": [{"url": url, "model": "theirs"} for url in urls]}}


async def test_another_gateway_serves_every_route_under_its_own_name_for_the_model(start):
    other = await start()
    await other.engine(model="theirs")
    rig = await start(models=falling_back_to(other.url))
    for path in REQUESTS:
        assert (await ask(rig, path))[0] == 200, path
    await other.counted(completed=len(REQUESTS))


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/v1/rerank"])
async def test_a_fallback_that_lacks_a_route_stays_the_first_for_chat(start, path):
    async def only_chat(request):
        if request.path != "/v1/chat/completions":
            return web.Response(status=404)
        choice = {"message": {"content": "First"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})

    other = await start()
    await other.engine(model="theirs")
    provider = f"http://127.0.0.1:{await other.server(only_chat)}/v1"
    rig = await start(models=falling_back_to(provider, other.url))
    assert (await ask(rig, path))[0] == 200
    assert (await ask(rig, "/v1/messages"))[1]["content"][0]["text"] == "First"
