"""The start-up probe and the preStop hook, run as the kubelet runs them."""

import asyncio
import io
import os
import socket
import subprocess
import sys
import wave
from contextlib import AsyncExitStack, contextmanager
from subprocess import PIPE

import aiohttp
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpupoold.borrower import scripts
from gpupoold.borrower.scripts import await_idle
from tests.support import eventually

LONG = 3600  # a script that waited this out would fail its test
GAUGES = "any:running", "any:waiting"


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
    _, *arguments = scripts.command(script, str(port), str(seconds), *GAUGES)
    child = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env={"POD_IP": "127.0.0.1"}, stderr=PIPE
    )
    _, errors = await child.communicate()
    return child.returncode, errors.decode().strip()


def page(running, waiting):
    return (
        "# HELP any:running 1\n"
        'any:running{engine="0",model_name="a} 1"} 0.0\n'
        f'any:running{{engine="1"}} {running}\n'
        f"any:waiting {waiting} 1800000000000\n"
        'any:waiting_by_reason{reason="capacity"} 7.0\n'
    )


class Engine:
    """Gives its `pages` in turn, and the last one for ever. It holds every POST until `go`."""

    def __init__(self, *pages):
        self.pages = list(pages)
        self.posts = []
        self.go = asyncio.Event()

    async def handle(self, request):
        if request.path == "/metrics":
            return web.Response(text=self.pages.pop(0) if self.pages[1:] else self.pages[0])
        if request.method == "POST":
            self.posts.append(request.path)
            await self.go.wait()
        return web.Response()


@pytest.fixture
async def connected(serve):
    """Starts an engine, and gives its port and a client that keeps an idle connection to it."""
    async with AsyncExitStack() as stack:

        async def connected(engine):
            port = await serve(engine.handle)
            connector = aiohttp.TCPConnector(keepalive_timeout=LONG)
            client = aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector)
            await (await (await stack.enter_async_context(client)).get("/health")).read()
            return port, client

        yield connected


async def test_the_hook_waits_exactly_until_no_request_runs_or_waits(connected):
    idle = page(0.0, 0)
    engine = Engine(page(2.0, 1), page(1.0, 0), page(0.0, 1), idle, idle, "never asked for")
    engine.go.set()
    port, _ = await connected(engine)
    assert await run("await_idle", port) == (0, "")
    assert engine.pages == ["never asked for"]


async def test_the_hook_reads_the_gauges_again_after_a_step_of_the_model(connected):
    idle = page(0.0, 0)
    engine = Engine(idle, page(1.0, 0), idle, idle, "never asked for")
    port, _ = await connected(engine)
    hook = asyncio.create_task(run("await_idle", port))
    await eventually(lambda: engine.posts, ["/v1/completions"])
    assert len(engine.pages) == 4
    engine.go.set()
    assert await hook == (0, "")
    assert engine.pages == ["never asked for"]


async def test_the_hook_stops_waiting_for_that_step_when_the_last_client_hangs_up(connected):
    engine = Engine(page(0.0, 0))
    port, client = await connected(engine)
    hook = asyncio.create_task(run("await_idle", port))
    await eventually(lambda: engine.posts)
    await client.close()
    assert await hook == (0, "")
    engine.go.set()


async def test_a_client_that_polls_during_every_step_does_not_hold_the_hook(connected):
    class Polled(Engine):
        async def handle(self, request):
            if request.method == "POST":
                await (await client.get("/health")).read()
            return await super().handle(request)

    engine = Polled(page(0.0, 0))
    engine.go.set()
    port, client = await connected(engine)
    assert await run("await_idle", port, 10) == (0, "")
    assert len(engine.posts) == 3


async def test_the_hook_asks_nothing_of_an_engine_with_no_client_whose_gauges_may_be_stale(serve):
    engine = Engine(page(1.0, 0), "never asked for")
    assert await run("await_idle", await serve(engine.handle)) == (0, "")
    assert (len(engine.pages), engine.posts) == (2, [])


async def test_the_hook_ends_by_itself_on_an_engine_that_stays_busy(connected):
    port, _ = await connected(Engine(page(1.0, 0)))
    assert await run("await_idle", port, 0.2) == (0, "")


async def test_with_no_gauges_the_hook_waits_until_no_client_is_connected(connected):
    engine = Engine("Not Found", "Not Found", "Not Found")
    port, client = await connected(engine)
    hook = asyncio.create_task(run("await_idle", port))
    await eventually(lambda: len(engine.pages), 1)
    await client.close()
    assert (await hook, engine.posts) == ((0, ""), [])


@pytest.mark.parametrize("text", ["any:running", page("many", 0)])
async def test_the_hook_does_not_wait_for_an_engine_whose_gauges_are_unreadable(connected, text):
    port, _ = await connected(Engine(text))
    assert await run("await_idle", port) == (0, "")


# Like vLLM, it has no handler for SIGTERM at first, and later waits for the child that it starts.
STARTING = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "input()"])
try:
    print(flush=True)
    input()
finally:
    child.wait()
"""
UNSHARE = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]


@contextmanager
def container(*arguments):
    """Runs Python as process 1 of a PID namespace. Gives it, and a way to run the hook there."""
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    command = ["env", "--default-signal", *UNSHARE, sys.executable, *arguments]
    with socket.socket() as unused, subprocess.Popen(command, stdin=PIPE, stdout=PIPE) as outer:
        unused.bind(("127.0.0.1", 0))
        outer.stdout.readline()
        (first,) = psutil.Process(outer.pid).children()
        enter = ["nsenter", f"-t{first.pid}", "-U", "-p", "-m", "--preserve-credentials"]
        _, *hook = scripts.command("await_idle", str(unused.getsockname()[1]), str(LONG))
        env = {"POD_IP": "127.0.0.1", "PATH": os.environ["PATH"]}
        yield outer, lambda *by: subprocess.run([*enter, *by, sys.executable, *hook], env=env)


def test_in_a_container_the_hook_ends_an_engine_that_does_not_listen_yet():
    with container("-c", STARTING) as (engine, hook):
        hook()
        assert engine.wait(60)


def test_the_caches_supervisor_takes_that_for_no_crash(tmp_path, monkeypatch):
    model = tmp_path / "model"
    (compiled := model / "compiled" / "card").mkdir(parents=True)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(compiled))
    _, *kept = scripts.command("keep_cache", str(model), "0", "0", sys.executable, "-c", STARTING)
    with container(*kept) as (engine, hook):
        hook()
        assert engine.wait(60)
    assert compiled.exists()


@pytest.mark.parametrize(
    "started_by",
    [("unshare", "--mount"), ("sh", "-c", '"$@"; exit', "sh")],
    ids=["another container of a pod that shares its processes", "the sandbox"],
)
def test_the_hook_signals_nothing_where_process_1_is_not_its_engine(started_by):
    with container("-c", "print(flush=True); input()") as (other, hook):
        assert hook(*started_by).returncode == 0
        other.communicate(b"\n")
        assert other.returncode == 0


def test_the_kernel_tells_who_awaits_a_reply():
    def waiting():
        return [waits for _, _, waits in engine.clients()]

    with socket.create_server(("127.0.0.1", 0)) as server:
        engine = await_idle.Engine(*server.getsockname(), ())
        assert waiting() == []
        with engine.connect() as client:
            assert waiting() == [False]
            client.sendall(b"request")
            with server.accept()[0] as accepted:
                accepted.recv(7)
                assert waiting() == [True] and engine.busy()
                assert not await_idle.Engine("127.0.0.2", engine.port, ()).clients()
                accepted.sendall(b"reply")
                assert waiting() == [False]
                while waiting() != [True]:  # until the kernel's clock has ticked
                    client.sendall(b"another request")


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
    ("replies", "why"),
    [
        ({"/v1/completions": {"choices": [{"text": ","}]}}, ""),
        ({"/v1/completions": 400, "/v1/embeddings": {"data": [{"embedding": [0.5]}]}}, ""),
        ({"/v1/rerank": {"results": [{"relevance_score": 0.5}]}}, ""),
        ({"/v1/rerank": [{"score": 0.5}]}, ""),
        ({"/classify": {"data": [{"probs": [0.5]}]}}, ""),
        ({"/pooling": {"data": [{"data": [[0.5]]}]}}, ""),
        ({}, "the engine has no route that runs its model"),
        (
            {"/v1/completions": {"choices": []}, "/v1/rerank": [], "/classify": 500},
            "/v1/completions gave nothing, /v1/rerank gave nothing, /classify gave 500",
        ),
    ],
)
async def test_the_probe_passes_only_on_the_models_output(serve, replies, why):
    async def engine(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "org/chat"}]})
        if isinstance(reply := replies.get(request.path, 404), int):
            return web.Response(status=reply)
        assert (await request.json())["model"] == "org/chat"
        return web.json_response(reply)

    assert await run("first_token", await serve(engine)) == (int(bool(why)), why)


async def test_the_probe_has_a_model_that_only_transcribes_hear_some_silence(serve):
    async def engine(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "org/speech"}]})
        if request.path != "/v1/audio/transcriptions":
            raise web.HTTPNotFound
        form = await request.post()
        with form["file"].file as file, wave.open(io.BytesIO(file.read())) as sound:
            heard.append((form["model"], sound.getnframes() / sound.getframerate()))
        return web.json_response({"text": ""})

    heard = []
    assert await run("first_token", await serve(engine)) == (0, "")
    assert heard == [("org/speech", 0.5)]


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
