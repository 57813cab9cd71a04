"""How long the worst bodies pause another stream, and how much memory they take.

    python -m benchmarks.gateway_bodies [PART OF A NAME ...]

The real command, with its default limits, finds two borrowers on a real control plane. Their
engines are scripted. A process of its own sends one token after another through the gateway, and
times each: on the clock, and in the CPU time of the gateway's event loop, to which the machine's
other work adds nothing. Each case has a fresh gateway.
"""

import argparse
import asyncio
import gzip
import json
import multiprocessing
import socket
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import attrs
import psutil
import uvloop
from aiohttp import web

from benchmarks.common import Figure, report
from gpupoold.net.serving import serving
from gpupoold.sandbox import objects
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.sandbox.daemon import ANY_PORT
from gpupoold.settings.address import Address
from gpupoold.telemetry.logs import configure_logs

MIB = 1 << 20
CHART_LIMIT = 1024  # MiB
TOKEN = b'data: {"id":"a","choices":[{"index":0,"delta":{"content":"x"}}]}\n\n'
END = b'data: {"id":"a","choices":[{"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
Engine = Callable[[web.Request, int], Awaitable[web.StreamResponse]]  # told which attempt it is


def chunked(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def post(route: str, body: bytes, headers: bytes = b"") -> bytes:
    headers = headers if b"chunked" in headers else headers + b"Content-Length: %d\r\n" % len(body)
    head = b"POST /v1/%b HTTP/1.1\r\nHost: x\r\nConnection: close\r\n" % route.encode()
    return head + headers + b"\r\n" + body


def times(item: bytes, count: int) -> bytes:
    return (item + b",") * (count - 1) + item


def keys(count: int) -> bytes:
    return b",".join(b'"%x":0' % number for number in range(count))


def chat(messages: bytes = b'{"content":"Hi"}', more: bytes = b'"stream":true') -> bytes:
    body = b'{"model":"sandbox/chat","messages":[%b],%b}' % (messages, more)
    return post("chat/completions", body)


def padded(item: bytes, count: int) -> bytes:
    return chat(more=b'"stream":true,"x":[%b]' % times(item, count))


def embeddings(items: bytes) -> bytes:
    return post("embeddings", b'{"model":"sandbox/chat","input":[%b]}' % items)


def gzipped(size: int) -> bytes:
    body = b'{"model":"sandbox/chat","input":"%b"}' % (b"x" * size)
    return post("embeddings", gzip.compress(body), b"Content-Encoding: gzip\r\n")


def in_tiny_chunks(size: int) -> bytes:
    body = chunked(b'{"model":"sandbox/chat","input":"') + chunked(b"xx") * (size // 2)
    body += chunked(b'"}') + chunked(b"")
    return post("embeddings", body, b"Transfer-Encoding: chunked\r\n")


async def send(http: web.Request, *parts: bytes, then_wait: float = 0, **head: Any):
    response = web.StreamResponse(**head)
    with suppress(ConnectionError):
        await response.prepare(http)
        for part in parts:
            for at in range(0, len(part), MIB // 4):
                await response.write(memoryview(part)[at : at + MIB // 4])
        await asyncio.sleep(then_wait)
    return response


def says(*parts: bytes, **options: Any) -> Engine:
    return lambda http, _: send(http, *parts, **options)


def event(fields: bytes) -> Engine:
    return says(b"data: {%b}\n\n" % fields, END)


async def breaks_twice(http: web.Request, attempt: int) -> web.StreamResponse:
    """So that one request is first sent again, and then continued."""
    counts = b'"usage":{"prompt_tokens":%d,"completion_tokens":1},"choices"' % attempt
    token = TOKEN.replace(b'"choices"', counts)  # by which a continuation is verified
    return await send(http, *((), (token,), (token, END))[attempt])


async def is_slow(http: web.Request, _: int) -> web.StreamResponse:
    await asyncio.sleep(20)
    return await send(http, TOKEN, END)


def in_turn(*engines: Engine) -> Engine:
    """The last one takes all further requests."""
    return lambda http, attempt: engines[min(attempt, len(engines) - 1)](http, attempt)


@attrs.frozen
class Case:
    request: bytes
    engine: Engine = breaks_twice
    clients: int = 1
    statuses: str = "200"  # those that a client may get
    reads_after: float = 0  # seconds
    first: tuple[bytes, ...] = ()  # requests that go first, one after another


@attrs.frozen
class Result:
    pause: float  # ms
    cpu: float  # ms of the event loop's, in any one pause
    memory: float  # MiB: the sum of each process's peak
    statuses: dict[str, int]
    wrong: int  # statuses that the case does not allow


USAGE = b'"usage":{"prompt_tokens":1,"completion_tokens":1}'
LOGPROB = b'{"token":"a","logprob":-0.123456,"bytes":[97]}'
WHOLE = says(b"{%b}" % USAGE)
NESTED = b'{"a":' * 200 + b"0" + b"}" * 200
ENDLESS_LINE = says(TOKEN, b"data: ", b"x" * (4 * MIB - 100), then_wait=8)
GZIP = {"Content-Encoding": "gzip"}
PAUSES: dict[str, Callable[[], Case]] = {
    "1,000 lists of 1,900 token ids": lambda: Case(
        embeddings(times(b"[%b]" % times(b"12345", 1900), 1000)), WHOLE
    ),
    "990,000 messages": lambda: Case(chat(times(b'{"content":""}', 990_000))),
    "660,000 content parts": lambda: Case(
        chat(b'{"content":[%b]}' % times(b'{"type":"","text":""}', 660_000))
    ),
    "1.5 million keys": lambda: Case(chat(more=b'"stream":true,' + keys(1_500_000))),
    "2 million nested objects": lambda: Case(padded(NESTED, 9900)),
    "Lists nested 950 deep": lambda: Case(padded(b"[" * 950 + b"]" * 950, 1)),
    "Lists nested 978 deep": lambda: Case(padded(b"[" * 978 + b"]" * 978, 1), statuses="200 400"),
    "Lists nested a million deep": lambda: Case(padded(b"[" * 10**6, 1), statuses="400"),
    "A number of 15 million digits": lambda: Case(padded(b"9" * 15 * MIB, 1), statuses="400"),
    "One key 1.9 million times": lambda: Case(chat(more=times(b'"n":1', 1_900_000)), WHOLE),
    "NaN after 1.9 million values": lambda: Case(
        padded(times(b"0.5", 1_900_000) + b",NaN", 1), statuses="400"
    ),
    "A lone surrogate after 15 MiB": lambda: Case(
        padded(b'"%b\\ud800"' % (b"x" * 15 * MIB), 1), statuses="400"
    ),
    "A chat with a stray list of a million prompts": lambda: Case(
        chat(more=b'"stream":true,"prompt":[%b]' % times(b'"a"', 10**6))
    ),
    "2.7 million escapes": lambda: Case(chat(b'{"content":"%b"}' % (b"\\u0001" * 2_700_000))),
    "3,800 numbers of 4,300 digits": lambda: Case(padded(b"9" * 4300, 3800)),
    "500 bodies of 7,000 lists at once": lambda: Case(padded(b"[]", 7000), says(TOKEN, END), 500),
    "200 prompts of 1 MB at once": lambda: Case(
        chat(b'{"content":"%b"}' % (b"word " * 200_000)), says(TOKEN, END), 200
    ),
    "12 bodies that unzip to 15 MiB": lambda: Case(gzipped(15 * MIB), WHOLE, 12),
    "4 bodies that unzip to 500 MiB": lambda: Case(gzipped(500 * MIB), WHOLE, 4, "413"),
    "4 bodies in chunks of 2 bytes": lambda: Case(in_tiny_chunks(4 * MIB), WHOLE, 4),
    "A reply of 8 million floats": lambda: Case(
        embeddings(b'"a"'), says(b'{"data":[%b],%b}' % (times(b"-0.0123456789", 8 << 20), USAGE))
    ),
    "A reply of 5 million choices": lambda: Case(
        chat(more=b'"n":1'), says(b'{"choices":[%b]}' % times(b"{}", 5_000_000))
    ),
    "A reply that unzips to 500 MiB": lambda: Case(
        embeddings(b'"a"'), says(gzip.compress(b" " * 500 * MIB), headers=GZIP), statuses="503"
    ),
    "20 errors of 15 MiB": lambda: Case(
        chat(), says(b'{"message":"%b"}' % (b"x" * 15 * MIB), status=400), 20, "400"
    ),
    "20 events of 80,000 logprobs": lambda: Case(
        chat(), event(b'"choices":[{"logprobs":[%b]}],%b' % (times(LOGPROB, 80_000), USAGE)), 20
    ),
    "An event of a million choices": lambda: Case(
        chat(), event(b'"choices":[%b]' % times(b"{}", 1_000_000)), statuses="502"
    ),
    "An event of a million tool calls": lambda: Case(
        chat(), event(b'"choices":[{"delta":{"tool_calls":[%b]}}]' % times(b"[]", 1_000_000))
    ),
    "20 streams of 20,000 events at once": lambda: Case(
        chat(), says(b'data:{"choices":[{}],"usage":{}}\n\n' * 20_000, END), 20
    ),
}
MEMORY: dict[str, Callable[[], Case]] = {
    "300 streams with an endless line": lambda: Case(chat(), ENDLESS_LINE, 300, "200 503"),
    "26 bodies of 9 MiB of 1e15": lambda: Case(
        padded(b"1e15", 9 * MIB // 5), is_slow, 26, "200 503"
    ),
    "26 bodies of 2 million nested objects": lambda: Case(
        padded(NESTED, 9900), says(TOKEN, END), 26, "200 503"
    ),
    "150 answers of a million emoji": lambda: Case(
        chat(),
        says(*[TOKEN.replace(b'x"}', "😀".encode() * 2000 + b'"}')] * 500, then_wait=8),
        150,
        "200 503",
    ),
    "300 clients that leave 4 MB unread": lambda: Case(
        chat(),
        says(*[TOKEN.replace(b'"a"', b'"a","b":"%b"' % (b"x" * 4_000_000))] * 3),
        300,
        "200 503 none",
        reads_after=10,
    ),
    "The largest of each process": lambda: Case(
        chat(),
        in_turn(
            says(TOKEN, END),
            says(TOKEN, b'data: {"choices":[%b]}\n\n' % times(b"{}", 1_390_000)),
            says(END),
            ENDLESS_LINE,
        ),
        300,
        "200 503",
        first=(padded(NESTED, 9900), chat()),
    ),
}
CASES = PAUSES | MEMORY


def watch(listener: socket.socket, gateway: Address, pid: int, pipe: Connection) -> None:
    """Plays both ends of the other stream until told to stop, and then sends back the peaks."""

    def cpu() -> float:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e6

    client = socket.create_connection((gateway.host, gateway.port))
    client.sendall(chat().replace(b"sandbox/chat", b"other/stream"))
    engine = listener.accept()[0]
    engine.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    engine.recv(MIB)
    engine.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunked(TOKEN))
    client.recv(MIB)
    pipe.send("ready")
    pause = busy = 0.0
    while not pipe.poll(0.002):
        began, used = time.monotonic(), cpu()
        engine.sendall(chunked(TOKEN))
        assert client.recv(MIB)
        pause, busy = max(pause, 1000 * (time.monotonic() - began)), max(busy, cpu() - used)
    pipe.send((pause, busy))


def peak_memory(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


async def call(gateway: Address, request: bytes, reads_after: float = 0) -> str:
    reader, writer = await asyncio.open_connection(gateway.host, gateway.port)
    status = "none"
    with suppress(ConnectionError):
        writer.write(request)
        status = (await reader.readline())[9:12].decode() or status
        await asyncio.sleep(reads_after)
        while await reader.read(MIB):
            pass
    writer.transport.abort()
    return status


async def measure(cluster: Cluster, flags: list[object], listener: socket.socket, case: Case):
    attempts = 0

    async def engine(http: web.Request) -> web.StreamResponse:
        nonlocal attempts
        if http.method == "GET":
            return web.Response()
        await http.release()
        attempts += 1
        return await case.engine(http, attempts - 1)

    async with AsyncExitStack() as stack:
        for pod in cluster.kubelets.pods.values():
            app = web.Application()
            app.router.add_route("*", "/{path:.*}", engine)
            options = {"handler_cancellation": True, "shutdown_timeout": 0.1}
            await stack.enter_async_context(serving(app, Address(pod.ip, 8000), "it", **options))
        gateway = cluster.daemon("gateway", *flags)
        await gateway.start()
        stack.push_async_callback(gateway.kill)
        while await gateway.metric("gpupoold_gateway_replicas") < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        address = Address.parse(gateway.urls["gateway"].removeprefix("http://"))
        ours, theirs = multiprocessing.Pipe()
        start = partial(multiprocessing.get_context("spawn").Process, daemon=True)
        start(target=watch, args=(listener, address, gateway.pid, theirs)).start()
        await asyncio.to_thread(ours.recv)
        statuses = [await call(address, request) for request in case.first]
        calls = (call(address, case.request, case.reads_after) for _ in range(case.clients))
        statuses += await asyncio.gather(*calls)
        ours.send("stop")
        pause, busy = await asyncio.to_thread(ours.recv)
        process = psutil.Process(gateway.pid)
        assert "Traceback" not in gateway.output, gateway.output
        memory = sum(map(peak_memory, [process, *process.children()]))
        wrong = sum(status not in case.statuses.split() for status in statuses)
        return Result(pause, busy, memory, dict(Counter(statuses)), wrong)


async def run(binaries: Path, names: Iterable[str]) -> dict[str, Result]:
    results = {}
    async with ControlPlane(binaries) as plane, Cluster.on(plane) as cluster:
        await cluster.install()
        await cluster.create(objects.node("a", 2), objects.pool(), objects.workload("chat", 2))
        kubeconfig = plane.kubeconfig_for("gpupoold")
        operator = cluster.daemon("run", "--kubeconfig", kubeconfig, "--no-leader-elect")
        await operator.start()
        while len(cluster.kubelets.pods) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        await operator.kill()

        with socket.create_server(("127.0.0.1", 0)) as listener:
            other = {"fallbacks": [{"url": f"http://127.0.0.1:{listener.getsockname()[1]}/v1"}]}
            (folder := operator.log.with_name("settings")).mkdir()
            overlay = {"gateway": {"models": {"other/stream": other}}}
            (folder / "gateway.yaml").write_text(json.dumps(overlay))
            flags = ["--kubeconfig", kubeconfig, "--listen", ANY_PORT, "--config-dir", folder]
            for name in names:
                results[name] = it = await measure(cluster, flags, listener, CASES[name]())
                took = f"{it.pause:.0f} ms, {it.cpu:.0f} of CPU, {it.memory:.0f} MiB"
                print(f"{name}: {took}, {it.statuses}", flush=True)
    return results


async def main(parts: list[str]) -> bool:
    names = [name for name in CASES if not parts or any(part in name for part in parts)]
    results = await run(await find_binaries(), names)
    each = results.values()
    figures = [
        *(Figure(f"{n}: longest pause", it.pause, "ms", at_most=100) for n, it in results.items()),
        *(Figure(f"{n}: memory", results[n].memory, "MiB") for n in names if n in MEMORY),
        Figure("The event loop's CPU in any pause", max(it.cpu for it in each), "ms", at_most=100),
        Figure("Memory in any case", max(it.memory for it in each), "MiB", at_most=CHART_LIMIT),
        Figure("Wrong statuses", sum(it.wrong for it in each), at_most=0),
    ]
    return report("gateway_bodies", figures, {n: attrs.asdict(it) for n, it in results.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    files = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1]
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (files, files))
    configure_logs("error")
    sys.exit(not uvloop.run(main(arguments.names)))
