"""Request ids, the log line, CORS and the health route."""

import json
import re

import aiohttp
import pytest
from aiohttp import web
from structlog.testing import capture_logs

from gpupoold.gateway.service import Gateway
from gpupoold.gateway.settings import Settings
from tests.gateway.rig import ANY_PORT, CHAT, MODEL
from tests.support import eventually

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACED = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "tracestate": "a=b"}
PAGE = "https://chat.example.com"


async def send(rig, path="/v1/chat/completions", method="POST", body=CHAT, **headers):
    url = f"http://{rig.address}{path}"
    async with aiohttp.request(method, url, json=body, headers=headers) as response:
        await response.read()
        return response


def recording(seen):
    async def handle(request):
        if request.method == "POST":
            seen.append(request.headers)
        return web.json_response({"choices": []})

    return handle


async def test_a_replica_gets_the_id_and_the_trace_and_a_fallback_neither(start):
    far, near = [], []
    url = f"http://127.0.0.1:{await (await start()).server(recording(far))}/v1"
    rig = await start(models={MODEL: {"fallbacks": [{"url": url}]}})
    given = {"X-Request-Id": "job-1", **TRACED}
    await send(rig, **given)
    assert not any(name in far[0] for name in given)

    rig.lend("near", await rig.server(recording(near)))
    replies = [await send(rig), await send(rig, **given), await send(rig, **given)]
    ids = [reply.headers["X-Request-Id"] for reply in replies]
    assert ids == [near[0]["X-Request-Id"], "job-1", "job-1"]
    assert len({each["X-Request-Id"] for each in near}) == 3
    assert near[1]["X-Request-Id"].startswith("job-1-")
    assert {name: near[1][name] for name in TRACED} == TRACED

    for odd in ("x" * 129, 'a"b', "a b", "é", f"00-{'0' * 32}-00f067aa0ba902b7-01" * 3):
        reply = await send(rig, **dict.fromkeys(given, odd))
        assert re.fullmatch("[0-9a-f]{32}", reply.headers["Request-Id"])
        assert not any(name in near[-1] for name in TRACED)


async def test_each_request_has_one_line_with_none_of_the_clients_text(start, tmp_path):
    (keys := tmp_path / "keys").write_text("research:sk-secret")
    rig = await start(keys_file=keys)
    rig.client = await rig.client_with("sk-secret")
    first, key = await rig.engine(steps=8), {"x-api-key": "sk-secret"}
    with capture_logs() as lines:
        reading = await rig.held_stream(
            first, extra_headers=TRACED, stream_options={"include_usage": True}
        )
        await rig.engine()
        rig.drain(first)
        [usage] = (await reading).usages
        await eventually(lambda: any(line["event"] == "request" for line in lines))
        unknown = await send(rig, body={**CHAT, "model": "my secret"}, **key)
        await send(rig, Authorization="Bearer my-secret")
        await send(rig, "/my-secret")
        await send(rig, "/health", "GET")
    moved, *others = [line for line in lines if line["event"] == "request"]
    assert (
        moved.items()
        >= {
            "team": "research",
            "model": MODEL,
            "status": 200,
            "outcome": "continued",
            "moves": 1,
            "trace_id": TRACE,
            "prompt_tokens": usage["prompt_tokens"],
            "completion_tokens": usage["completion_tokens"],
        }.items()
    )
    assert [(line["status"], line["code"]) for line in others] == [
        (404, "model_not_found"),
        (401, "invalid_api_key"),
        (404, "unknown_url"),
    ]
    assert others[0]["request_id"] == unknown.headers["X-Request-Id"]
    assert not re.search("secret|night", json.dumps(lines))


@pytest.mark.parametrize(
    ("origins", "origin", "allowed"),
    [([PAGE], PAGE, PAGE), ([PAGE], f"{PAGE}.invalid", None), (["*"], PAGE, "*"), ([], PAGE, None)],
)
async def test_only_listed_origins_may_read_replies_and_errors(
    start, keyed, origins, origin, allowed
):
    rig = await start(keys_file=keyed, corsOrigins=origins)
    await rig.engine()
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    key = {"x-api-key": "k", "Authorization": "Bearer left-over"}
    replies = [
        await send(rig, method="OPTIONS", body=None, Origin=origin, **asked),
        await send(rig, body={**CHAT, "stream": True}, Origin=origin, **key),
        await send(rig, "/v1/models", "GET", None, Origin=origin, **key),
        await send(rig, Origin=origin),
    ]
    assert [reply.status for reply in replies] == [204 if origins else 405, 200, 200, 401]
    assert {reply.headers.get("Access-Control-Allow-Origin") for reply in replies} == {allowed}
    names = replies[0].headers.get("Access-Control-Allow-Headers")
    assert names == (allowed and "authorization,x-stainless-os")


@pytest.fixture
def keyed(tmp_path):
    (path := tmp_path / "keys").write_text("k")
    return path


async def test_the_health_route_needs_no_key_and_no_model_but_a_list_of_borrowers(keyed):
    listed = False
    async with Gateway(Settings(), keyed).serving(ANY_PORT, synced=lambda: listed) as address:
        for listed, answer in ((False, (503, "starting\n")), (True, (200, "ok\n"))):  # noqa: B007
            async with aiohttp.request("GET", f"http://{address}/health") as response:
                assert (response.status, await response.text()) == answer
