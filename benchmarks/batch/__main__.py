"""Measures the batch service.

    python -m benchmarks.batch AzureLLMInferenceTrace_conv.csv {busy,steady,bursts,faults}

The API server, the scheduler, the operator, the gateway and the batch service are real. Kubelets
and engines are simulated (see engine.py). The trace gives the sizes and the arrivals of requests.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.batch.arm import Arm, body_of
from benchmarks.batch.engine import MAX_RUNNING, BatchingEngine
from benchmarks.common import Figure, percentile, report
from benchmarks.gateway_reclaims import read_trace
from gpupoold.gateway.settings import Settings
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.engine_flags import engine_options
from gpupoold.telemetry.logs import configure_logs
from tests.support import eventually, tenant
from tests.support.cluster import Testbed
from tests.support.lifecycle import new_plane

DEFAULT_LIMIT = Settings().batch_limit
LIMITS = (0, DEFAULT_LIMIT, 16, 32, 64, 1_000_000)
RATE = 4  # interactive requests a second, for one engine
BURST, SILENCE = 20, 40  # seconds
LINES, RECLAIMS, KILLS = 50_000, 60, 10


def sizes_of(trace, count):
    """From the other end of the trace than the interactive requests."""
    sizes = [(each.prompt_tokens, each.tokens) for each in read_trace(trace, 10**6, 1)][::-1]
    return sizes[:count]


async def busy(cluster, session, trace, seconds):
    """The same lines from a client that keeps every engine's queue full, and as a batch."""
    figures = []
    for name, engines, sizes in (
        ("chats", 4, sizes_of(trace, 10_000)),
        ("labels", 2, [(200, 2)] * 40_000),
    ):
        arm = await Arm(cluster, session, name, engines).start()
        lines = enumerate(sizes)

        async def drive(pod, arm=arm, lines=lines):
            url = f"http://{pod['status']['podIP']}:8000/v1/completions"
            for number, size in lines:
                async with session.post(url, json=body_of(arm.model, number, *size)) as reply:
                    assert (await reply.json())["choices"]

        began = time.monotonic()
        await asyncio.gather(*map(drive, arm.pods * (MAX_RUNNING + MAX_RUNNING // 4)))
        direct, file = time.monotonic() - began, await arm.upload(sizes)
        began = time.monotonic()
        await arm.submit(file)
        assert (await arm.ended())["request_counts"]["completed"] == len(sizes)
        took = time.monotonic() - began
        figures += [
            Figure(f"{name}: lines a second, direct", len(sizes) / direct),
            Figure(f"{name}: lines a second, as a batch", len(sizes) / took),
            Figure(f"{name}: as busy", 100 * direct / took, "%", at_least=95),
            Figure(f"{name}: the service's peak memory", arm.peak_memory(), "MB", at_most=200),
        ]
        await arm.stop()
    return figures


async def first_token_and_pace(arm, request, due):
    await asyncio.sleep(due - time.monotonic())
    body = body_of(arm.model, request.at, request.prompt_tokens, request.tokens)
    began = time.monotonic()
    async with arm.session.post(f"{arm.url}/completions", json={**body, "stream": True}) as reply:
        reply.raise_for_status()
        await reply.content.readline()
        first = time.monotonic()
        assert (await reply.read()).endswith(b"[DONE]\n\n")
    return 1000 * (first - began), 1000 * (time.monotonic() - first) / request.tokens


async def beside_interactive(cluster, session, trace, seconds, limits, arrival):
    """Each arm has one engine, and gets the same requests 50 ms after the one before it."""
    requests = read_trace(trace, int(RATE * seconds), seconds)
    arms = {"no batch": await Arm(cluster, session, "none", 1).start()}
    for limit in limits:
        arm = await Arm(cluster, session, f"limit{limit}", 1).start(batchLimit=limit)
        arms[f"batchLimit {limit}"] = arm
    files = {arm: await arm.upload(sizes_of(trace, 20_000)) for arm in [*arms.values()][1:]}
    began = time.monotonic() + 1

    async def submit():
        await asyncio.sleep(3)
        for arm, file in files.items():
            await arm.submit(file)

    runs = (
        asyncio.gather(
            *(first_token_and_pace(arm, r, began + place / 20 + arrival(r.at)) for r in requests)
        )
        for place, arm in enumerate(arms.values())
    )
    _, *times = await asyncio.gather(submit(), *runs)
    took, figures = time.monotonic() - began, []
    alone = percentile((first for first, _ in times[0]), 99)
    for (name, arm), measured in zip(arms.items(), times, strict=True):
        firsts, paces = zip(*measured, strict=True)
        figures += [
            Figure(f"{name}: first token, p50", percentile(firsts, 50), "ms"),
            Figure(f"{name}: first token, p99", percentile(firsts, 99), "ms"),
            Figure(f"{name}: each later token, p50", percentile(paces, 50), "ms"),
        ]
        if arm in files:
            target = 10 if name == f"batchLimit {DEFAULT_LIMIT}" else None
            above = 100 * (percentile(firsts, 99) / alone - 1)
            done = (await arm.batch())["request_counts"]["completed"]
            figures += [
                Figure(f"{name}: p99 above that with no batch", above, "%", at_most=target),
                Figure(f"{name}: lines a second", done / took),
            ]
    return figures


async def steady(cluster, session, trace, seconds):
    return await beside_interactive(cluster, session, trace, seconds, LIMITS, lambda at: at)


async def bursts(cluster, session, trace, seconds):
    """Batch work fills the engine in each silence, so every burst begins on a full one."""

    def arrival(at):
        return at + at // BURST * SILENCE

    talking = seconds * BURST / (BURST + SILENCE)
    limits = 0, DEFAULT_LIMIT, LIMITS[-1]
    return await beside_interactive(cluster, session, trace, talking, limits, arrival)


async def reclaim(arm, number):
    """Returns how long the tenant waited, which in two cases of three may not preempt."""
    name = arm.nodes[number % len(arm.nodes)]
    await arm.cluster.lent(1, node=name)
    await eventually(lambda: serving_on(arm, name))
    job = tenant(f"job-{number}", 1, preempts=number % 3 == 0, nodeSelector={HOSTNAME: name})
    began = time.monotonic()
    await arm.cluster.running(await arm.cluster.create(job))
    waited = time.monotonic() - began
    await arm.cluster.delete(job, 0)
    return waited


async def serving_on(arm, name):
    [pod] = await arm.cluster.borrowers(node=name)
    return arm.cluster.kubelets[pod["metadata"]["name"]].engine.in_flight


async def faults(cluster, session, trace, seconds):
    arm = await Arm(cluster, session, "faults", 8).start()
    await arm.submit(file := await arm.upload([(1000, 16)] * LINES))
    events = ["reclaim"] * RECLAIMS + ["kill"] * (KILLS - 1)
    random.Random(0).shuffle(events)
    peaks, waits, began = [], [], time.monotonic()
    for number, event in enumerate(["kill", *events]):  # the first comes during the validation
        due = 0.9 * LINES * number / len(events)
        batch = await arm.until(lambda each, due=due: each["request_counts"]["completed"] >= due)
        assert batch["status"] != "completed", "it ended before its faults"
        if event == "kill":
            peaks.append(arm.peak_memory())
            await arm.service.restart()
        else:
            waits.append(await reclaim(arm, number))
    batch = await arm.ended()
    took, seen, wrong = time.monotonic() - began, Counter(), 0
    async with session.get(f"{arm.url}/files/{batch['output_file_id']}/content") as reply:
        async for text in reply.content:
            seen[name := (line := json.loads(text))["custom_id"]] += 1
            wrong += line["response"]["body"]["choices"][0]["text"].split()[0] != name
    name = "gpupoold_gateway_batch_requests_total"
    answered = await arm.gateway.metric(name, outcome="completed")
    return [
        Figure("the file", file["bytes"] / 1e6, "MB"),
        Figure("reclaims", len(waits), at_least=RECLAIMS),
        Figure("kills", len(peaks), at_least=KILLS),
        Figure("lost", sum(f"line-{n}" not in seen for n in range(LINES)), at_most=0),
        Figure("doubled", seen.total() - len(seen), at_most=0),
        Figure("with another line's answer", wrong, at_most=0),
        Figure("in the error file", batch["request_counts"]["failed"], at_most=0),
        Figure("the service's peak memory", max(*peaks, arm.peak_memory()), "MB", at_most=200),
        Figure("answered a second time after a kill", answered - LINES),
        Figure("a tenant's wait, p50", percentile(waits, 50), "s"),
        Figure("a tenant's wait, worst", max(waits), "s"),
        Figure("the whole batch", took, "s"),
    ]


PARTS = {each.__name__: each for each in (busy, steady, bursts, faults)}
HOSTNAME = "kubernetes.io/hostname"


def new_engine(pod):
    return BatchingEngine(engine_options(pod.spec.containers[0], pod.metadata.annotations)["model"])


async def main(options):
    plane = await new_plane(await find_binaries())
    unlimited = aiohttp.TCPConnector(limit=0)
    try:
        async with (
            Testbed.on(plane, speed=20) as cluster,
            aiohttp.ClientSession(connector=unlimited, timeout=aiohttp.ClientTimeout()) as session,
        ):
            cluster.kubelets.engines = new_engine
            await cluster.operator()
            figures = await PARTS[options.part](cluster, session, options.trace, options.seconds)
            cluster.check()
    finally:
        plane.close()
    return report(f"batch_{options.part}", figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--seconds", type=float, default=480, help="of steady and bursts")
    configure_logs("warning")
    raise SystemExit(not uvloop.run(main(parser.parse_args())))
