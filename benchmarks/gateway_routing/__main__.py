"""How much of each prompt the engines have cached, through the gateway and through vllm-router.

    python -m benchmarks.gateway_routing mooncake_conversation_trace.jsonl

The trace is Moonshot AI's, from https://github.com/kvcache-ai/Mooncake (FAST'25). It needs the
`router` extra. The proxies are real, and the gateways find their replicas on a real control plane.
Requests start and end in the order of their times, each after the one before has taken effect.
So each proxy sees the load that it would in real time, however fast or busy this machine is.

What is possible is what one cache would hit, if it were as large as all the replicas' together.

vllm-router runs with its defaults. Those let one replica get 64 requests ahead before another is
used, and a common system prompt leads every chat to that one. So the chats also go through it
tuned to 8, as a user would who saw that.
"""

import argparse
import asyncio
import os
import random
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Sized
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import chain, product
from pathlib import Path

import aiohttp
import msgspec
import uvloop
from aiohttp import web

from benchmarks.common import Figure, report
from benchmarks.gateway_cost.proxies import start_router
from benchmarks.gateway_routing.engines import Fleet
from benchmarks.gateway_routing.traffic import Case, Request, chats, mooncake
from gpupoold.net.serving import serving
from gpupoold.sandbox import objects
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.sandbox.daemon import ANY_PORT
from gpupoold.settings.address import Address
from gpupoold.telemetry.logs import configure_logs

MODEL = "sandbox/chat"
_PORT = 8000
_TUNED = ("--balance-abs-threshold", "8")
_TIMEOUT = 60  # seconds for one step of a replay


async def replay(requests: list[Request], urls: list[str], fleet: Fleet) -> None:
    """Each request goes to any of `urls`, as through a Service."""

    async def send(request: Request, url: str) -> None:
        body = msgspec.json.encode({"model": MODEL, "stream": True, **request.body})
        async with session.post(f"{url}/v1/{request.route}", data=body) as reply:
            assert b"[DONE]" in (text := await reply.read()), text

    steps = [(each.at, n) for n, each in enumerate(requests)]
    steps += [(each.at + each.seconds, n) for n, each in enumerate(requests)]
    numbers, running = random.Random(0), {}
    connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
    async with (
        aiohttp.ClientSession(connector=connector, headers=headers) as session,
        asyncio.TaskGroup() as tasks,
    ):
        for _, number in sorted(steps):
            request = requests[number]
            async with asyncio.timeout(_TIMEOUT):
                if number in running:
                    answer, client = running.pop(number)
                    answer.set_result(request.answer)
                    await client
                else:
                    client = tasks.create_task(send(request, numbers.choice(urls)))
                    host, body, answer = await fleet.arrivals.get()
                    fleet.serve(host, body, request.answer)
                    running[number] = answer, client


@asynccontextmanager
async def gateways(
    cluster: Cluster, source: Path | None, count: int, engines: Sized
) -> AsyncIterator[list[str]]:
    env = {"PYTHONPATH": str(source), "PYTHONSAFEPATH": "1"} if source else {}
    flags = "--kubeconfig", cluster.plane.kubeconfig_for("gpupoold"), "--listen", ANY_PORT
    daemons = [cluster.daemon("gateway", *flags, env=env) for _ in range(count)]
    await asyncio.gather(*(each.start() for each in daemons))
    for each in daemons:
        while await each.metric("gpupoold_gateway_replicas") < len(engines):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    yield [each.urls["gateway"] for each in daemons]
    await asyncio.gather(*(each.kill() for each in daemons))


@asynccontextmanager
async def routers(
    cluster: Cluster, core: int, flags: tuple[str, ...], count: int, engines: list[Address]
) -> AsyncIterator[list[str]]:
    start = partial(start_router, cluster, engines, "cache_aware", core, *flags)
    routes = [await start() for _ in range(count)]
    yield [f"http://{each.addresses[0]}" for each in routes]
    for each in routes:
        each.process.send_signal(signal.SIGKILL)


def figures(title: str, fleet: Fleet, has_targets: bool) -> Iterator[Figure]:
    least, most = (90, 1.3) if has_targets else (None, None)
    for at, suffix in enumerate(("", ", with unlimited caches")):
        hits = sum(caches[at].hits for caches in fleet.caches.values())
        cached = 100 * hits * fleet.block / fleet.tokens.total()
        yield Figure(f"{title}: prompt tokens cached{suffix}", cached, "%")
        share = 100 * hits / fleet.as_one[at].hits
        yield Figure(f"{title}: of the possible hits{suffix}", share, "%", at_least=least)
    for name, counts in (("requests", fleet.requests), ("prompt tokens", fleet.tokens)):
        busiest = max(counts.values()) * len(fleet.caches) / counts.total()
        yield Figure(f"{title}: busiest replica's {name}", busiest, "x the mean", at_most=most)


def export(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "gpupoold"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


async def lend(cluster: Cluster, replicas: int) -> list[str]:
    await cluster.install()
    await cluster.create(
        objects.node("a", replicas), objects.pool(), objects.workload("chat", replicas)
    )
    kubeconfig = cluster.plane.kubeconfig_for("gpupoold")
    operator = cluster.daemon("run", "--kubeconfig", kubeconfig, "--no-leader-elect")
    await operator.start()
    async with gateways(cluster, None, 1, range(replicas)):  # which waits until all are ready
        await operator.kill()
    return [pod.ip for pod in cluster.kubelets.pods.values()]


async def measure(case: Case, engines: list[Address], proxies, cache_tokens: int) -> Fleet:
    fleet = Fleet([each.host for each in engines], case.block, cache_tokens)
    app = web.Application(client_max_size=1 << 24)
    app.router.add_route("*", "/{path:.*}", fleet.handle)
    async with AsyncExitStack() as stack:
        for each in engines:
            await stack.enter_async_context(serving(app, each, "engine", shutdown_timeout=0.1))
        await replay(case.requests, await stack.enter_async_context(proxies), fleet)
    return fleet


async def main(options: argparse.Namespace) -> bool:
    cases = chats(options.chats, options.users), mooncake(options.trace, options.requests)

    async def run(name: str, start, port: int, cases, counts) -> list[Figure]:
        rows: list[Figure] = []
        for case, count in product(cases, counts):
            title = f"{case.name}, {count} x {name}"
            engines = [Address(host, port) for host in hosts]
            fleet = await measure(case, engines, start(count, engines), options.cache_tokens)
            found = list(figures(title, fleet, has_targets=name == "gateway"))
            print(title, *(f"{each.value:.3g}" for each in found), file=sys.stderr)
            rows += found
        return rows

    async def ours() -> list[Figure]:
        rows = await run("gateway", partial(gateways, cluster, None), _PORT, cases, options.proxies)
        if options.commit:
            source = export(options.commit, plane.processes.folder / "source")
            start = partial(gateways, cluster, source)
            rows += await run(options.commit[:8], start, _PORT, cases, [1])
        return rows

    async with ControlPlane(await find_binaries()) as plane, Cluster.on(plane) as cluster:
        hosts, cores = await lend(cluster, options.replicas), os.sched_getaffinity(0)
        runs = [ours()]
        if not options.alone:  # the trace takes it minutes, so it runs meanwhile
            plain = partial(routers, cluster, max(cores), ())
            tuned = partial(routers, cluster, min(cores), _TUNED)
            runs.append(run("vllm-router", plain, _PORT + 1, cases, [1]))
            runs.append(run("tuned vllm-router", tuned, _PORT + 2, cases[:1], options.proxies))
        return report("gateway_routing", list(chain(*await asyncio.gather(*runs))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--requests", type=int, help="of the trace (default: all)")
    parser.add_argument("--chats", type=int, default=300)
    parser.add_argument("--users", type=int, default=100, help="who chat at once")
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--cache-tokens", type=int, default=1_000_000, help="of each replica")
    parser.add_argument("--proxies", type=int, nargs="+", default=[1, 3], help="side by side")
    parser.add_argument("--alone", action="store_true", help="leaves out vllm-router")
    parser.add_argument("--commit", help="measures the gateway of this commit too")
    configure_logs("error")
    sys.exit(not uvloop.run(main(parser.parse_args())))
