"""Each API, while its model has only fallbacks."""

import aiohttp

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
