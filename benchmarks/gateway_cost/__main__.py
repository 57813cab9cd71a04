"""What the gateway and vllm-router add to direct calls: time to the first token, and CPU.

    python -m benchmarks.gateway_cost

It needs the `router` extra. The proxies are pinned to one core and take turns, in several runs.
Engines and clients have the other cores. The engines replay streams recorded from real vLLM.
"""

import argparse
import asyncio
import os
from collections import defaultdict
from contextlib import suppress
from operator import truediv
from statistics import median

import psutil
import uvloop

from benchmarks.common import Figure, percentile, plot, report
from benchmarks.gateway_cost.load import TOKENS_PER_SECOND, Client, Engine, Script
from benchmarks.gateway_cost.proxies import Route, start_gateway, start_router
from benchmarks.gateway_cost.recordings import TOKENS
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.settings.address import Address
from gpupoold.telemetry.logs import configure_logs

DIRECT, GATEWAY, ROUTER = "Direct", "Gateway", "vllm-router"
CASES = {
    "plain": ("plain", False),
    "reasoning": ("reasoning", False),
    "new fields": ("plain", True),
}
# Its default, which routes by prefix as the gateway does, and its cheapest, which does not.
POLICIES = {ROUTER: "cache_aware", "vllm-router, round robin": "round_robin"}
TARGETS = {"Added to the first token, p50": 0.5, **{f"CPU for a token, {c}": 1 for c in CASES}}
CORES = sorted(os.sched_getaffinity(0))
_RAMP = 4  # seconds in which the streams start

# Each measurement's value in each run, by its name and unit and then by route.
Runs = dict[tuple[str, str], dict[str, list[float]]]


async def first_tokens(
    routes: dict[str, Route], requests: int, runs: Runs
) -> dict[str, list[float]]:
    """One request at a time, by each route in turn. Returns the times, less the prefill."""
    Engine.script = Script("plain")
    clients = {name: await Client.to(route.addresses[0], []) for name, route in routes.items()}
    times: dict[str, list[float]] = {name: [] for name in routes}
    before = {name: route.cpu() for name, route in routes.items()}
    for _ in range(requests):
        for name, client in clients.items():
            client.delays.clear()
            there = await client.stream(0)
            times[name].append(1000 * (there + client.delays[1]))
            await asyncio.sleep(0.002)  # for the proxy to finish with it
    for name, route in routes.items():
        clients[name].transport.close()
        if route.process:
            for percent in (50, 99):
                added = percentile(times[name], percent) - percentile(times[DIRECT], percent)
                runs[f"Added to the first token, p{percent}", "ms"][name].append(added)
            cpu = (route.cpu() - before[name]) / requests
            runs["CPU for a request of two tokens", "µs"][name].append(1e6 * cpu)
    return times


async def many_streams(route: Route, streams: int, seconds: float) -> tuple[float, list[float]]:
    """Each client starts its next stream when one ends. Returns the CPU, and each event's delay."""
    delays: list[float] = []

    async def keep_streaming(number: int) -> None:
        await asyncio.sleep(_RAMP * number / streams)
        client = await Client.to(route.addresses[number % len(route.addresses)], delays)
        try:
            await client.stream(1 + number * 7 % TOKENS)  # so that they end at all times
            while True:
                await client.stream()
        finally:
            client.transport.close()

    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(keep_streaming(n)) for n in range(streams)]
        await asyncio.sleep(_RAMP)
        with suppress(TimeoutError):  # until the proxy has caught up with their start, if it can
            async with asyncio.timeout(_RAMP):
                while True:
                    delays.clear()
                    await asyncio.sleep(0.5)
                    if len(delays) > 0.49 * streams * TOKENS_PER_SECOND and max(delays) < 0.2:
                        break
        cpu = route.cpu()
        delays.clear()
        await asyncio.sleep(seconds)
        measured = [1000 * each for each in delays]
        cpu = route.cpu() - cpu
        for client in clients:
            client.cancel()
    await asyncio.sleep(0.5)  # for the proxy to end them
    return cpu, measured


async def compare(routes: dict[str, Route], options: argparse.Namespace) -> None:
    runs: Runs = defaultdict(lambda: defaultdict(list))
    delays = {}
    await first_tokens(routes, 100, defaultdict(lambda: defaultdict(list)))  # to warm up
    for _ in range(options.runs):
        first = await first_tokens(routes, options.requests, runs)
        for case in options.cases:
            Engine.script = Script(*CASES[case])
            for name, route in routes.items():
                if case != options.cases[0] and not route.process:
                    continue
                cpu, times = await many_streams(route, options.streams, options.seconds)
                if route.process:
                    runs[f"CPU for a token, {case}", "µs"][name].append(1e6 * cpu / len(times))
                if case == options.cases[0]:
                    delays[name] = times
                    runs["Tokens delivered", "/s"][name].append(len(times) / options.seconds)
                    for percent in (50, 99):
                        delay = percentile(times, percent)
                        runs[f"A token's delay, p{percent}", "ms"][name].append(delay)

    os.sched_setaffinity(0, CORES)  # which the report names
    memory = [Figure(f"Memory: {name}", routes[name].memory(), "MiB") for name in (GATEWAY, ROUTER)]
    details = {title: values for (title, _), values in runs.items()}
    report("gateway_cost", [*figures(runs, options.streams), *memory], details)
    with plot("gateway_cost", columns=2) as (idle, busy):
        for name in routes:
            idle.ecdf(first[name], label=name)
            busy.ecdf(delays[name][::10], label=name)
        idle.set(xlabel="Time to first token, one request at a time (ms)", ylabel="Share")
        idle.set_xlim(0, 1.2 * max(percentile(each, 95) for each in first.values()))
        busy.set(xlabel=f"A token's delay among {options.streams:,} streams (ms)", xscale="log")
        busy.legend()


def figures(runs: Runs, streams: int) -> list[Figure]:
    """Each route's median run. Where there is a target, the gateway's ratio to its rivals too."""
    rows = []
    for (title, unit), values in runs.items():
        for name, each in values.items():
            least = 0.99 * streams * TOKENS_PER_SECOND if (unit, name) == ("/s", GATEWAY) else None
            rows.append(Figure(f"{title}: {name}", median(each), unit, at_least=least))
        for rival in POLICIES if title in TARGETS else ():
            ratios = list(map(truediv, values[GATEWAY], values[rival]))
            most = TARGETS[title] if rival == ROUTER else None
            rows.append(Figure(f"{title}: ratio to {rival}", median(ratios), at_most=most))
            rows.append(Figure(f"{title}: ratio to {rival}, worst run", max(ratios)))
    return rows


async def main(options: argparse.Namespace) -> None:
    async with (
        ControlPlane(await find_binaries()) as plane,
        Cluster.on(plane) as cluster,
        asyncio.TaskGroup() as group,
    ):
        gateway = await start_gateway(cluster, CORES[-1])
        direct = [Address(pod.ip, 8000) for pod in cluster.kubelets.pods.values()]
        engines = [
            group.create_task(Engine().run(each, n / len(direct))) for n, each in enumerate(direct)
        ]
        routes = {DIRECT: Route(direct), GATEWAY: gateway}
        for name, policy in POLICIES.items():
            routes[name] = await start_router(cluster, direct, policy, CORES[-1])
        os.sched_setaffinity(0, CORES[:-1] or CORES)
        await compare(routes, options)
        for engine in engines:
            engine.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--streams", type=int, default=500, help="too few to fill a core")
    parser.add_argument("--seconds", type=float, default=6, help="of each turn with many streams")
    parser.add_argument("--requests", type=int, default=500, help="for the time to first token")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    files = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1]
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (files, files))
    configure_logs("error")
    uvloop.run(main(arguments))
