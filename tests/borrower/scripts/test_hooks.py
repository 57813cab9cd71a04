"""The start-up probe and the preStop hook, run as the kubelet runs them."""

import asyncio
import socket
import sys
from subprocess import PIPE

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpupoold.borrower import scripts

LONG = 3600  # a script that waited this out would fail its test


@pytest.fixture
async def serve():
    servers = []

    async def serve(handler):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        servers.append(TestServer(app, host="127.0.0.1"))
        await servers[-1].start_server()
        return servers[-1].port

    yield serve
    for server in servers:
        await server.close()


async def run(script, port, seconds=LONG):
    _, *arguments = scripts.command(script, str(port), str(seconds))
    child = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env={"POD_IP": "127.0.0.1"}, stderr=PIPE
    )
    _, errors = await child.communicate()
    return child.returncode, errors.decode().strip()


def page(running, waiting):
    return (
        "# HELP vllm:num_requests_running 1\n"
        'vllm:num_requests_running{engine="0",model_name="a} 1"} 0.0\n'
        f'vllm:num_requests_running{{engine="1"}} {running}\n'
        f"vllm:num_requests_waiting {waiting} 1800000000000\n"
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 7.0\n'
    )


async def test_the_hook_waits_exactly_until_no_request_runs_or_waits(serve):
    pages = [page(2.0, 1), page(1.0, 0), page(0.0, 1), page(0.0, 0), "never asked for"]

    async def metrics(_):
        return web.Response(text=pages.pop(0))

    assert await run("await_idle", await serve(metrics)) == (0, "")
    assert pages == ["never asked for"]


async def test_the_hook_ends_by_itself_on_an_engine_that_stays_busy(serve):
    async def metrics(_):
        return web.Response(text=page(1.0, 0))

    assert await run("await_idle", await serve(metrics), 0.2) == (0, "")


@pytest.mark.parametrize("text", ["Not Found", "vllm:num_requests_running", page("many", 0)])
async def test_the_hook_does_not_wait_for_an_engine_that_reports_no_load(serve, text):
    async def metrics(_):
        return web.Response(text=text)

    assert await run("await_idle", await serve(metrics)) == (0, "")


async def test_an_engine_that_is_down_or_hung_fails_the_probe_and_does_not_hold_the_hook():
    with socket.socket() as engine:
        engine.bind(("127.0.0.1", 0))
        port = engine.getsockname()[1]
        assert await run("await_idle", port) == (0, "")
        code, why = await run("first_token", port)
        assert (code, why.partition(":")[0]) == (1, "the engine is not serving yet")
        engine.listen()
        assert await run("await_idle", port) == (0, "")
        assert await run("first_token", port, 0.2) == (1, "the engine did not answer in time")


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ({"/v1/completions": {"choices": [{"text": ","}]}}, (0, "")),
        ({"/v1/embeddings": {"data": [{"embedding": [0.5]}]}}, (0, "")),
        ({}, (1, "/v1/completions gave 500, /v1/embeddings gave 500")),
        (
            {"/v1/completions": {"choices": []}},
            (1, "/v1/completions gave nothing, /v1/embeddings gave 500"),
        ),
    ],
)
async def test_the_probe_passes_only_on_a_token_or_an_embedding(serve, replies, expected):
    async def engine(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "org/chat"}]})
        if request.path in replies and (await request.json())["model"] == "org/chat":
            return web.json_response(replies[request.path])
        return web.Response(status=500)

    assert await run("first_token", await serve(engine)) == expected


@pytest.mark.parametrize(
    "body",
    ["[]", '{"data": 1}', '{"data": [{"id": "a"}]}x', "[" * 5000],
    ids=lambda body: body[:12],
)
async def test_the_probe_fails_in_one_line_on_an_odd_reply(serve, body):
    async def engine(_):
        return web.Response(text=body)

    code, why = await run("first_token", await serve(engine))
    assert (code, why.partition(":")[0], why.count("\n")) == (1, "the engine is not serving yet", 0)
