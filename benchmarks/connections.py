"""Whether clients with no key can fill the gateway's memory or descriptors with connections.

    python -m benchmarks.connections

The real command runs on a real control plane, with one simulated engine and a hard limit on its
descriptors. Each crowd meets a new gateway, and stays connected while a client with a key asks for
a completion and a kubelet asks for /healthz.
"""

import argparse
import asyncio
import math
import re
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import psutil
from yarl import URL

from benchmarks.common import Figure, report
from gpupoold.sandbox import objects
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.sandbox.daemon import ANY_PORT, Daemon
from gpupoold.sandbox.kubelets import default_engine
from gpupoold.telemetry.logs import configure_logs

KEY = "sk-benchmark"
COMPLETION = {"model": "sandbox/chat", "prompt": "Once", "max_tokens": 1}
MEMORY_TARGET = 512  # MiB: half of the chart's limit
PROBE_TIMEOUT = 1000  # ms: a kubelet's default


def unfinished(lines: int) -> bytes:
    fields = (b"X-%d: %b\r\n" % (line, b"a" * 8000) for line in range(lines))
    return b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + b"".join(fields)


# The server that each crowd connects to, its size, and what each of its connections sends.
CROWDS = {
    "560 with 1 MB of headers": ("gateway", 560, unfinished(125)),
    "1,100 with 64 kB of headers": ("gateway", 1100, unfinished(8)),
    "1,100 silent": ("gateway", 1100, b""),
    "1,100 silent on the probes' port": ("probes", 1100, b""),
}


async def connect(url: URL, data: bytes, connections: ExitStack) -> None:
    with suppress(OSError, TimeoutError):
        async with asyncio.timeout(20):
            _, writer = await asyncio.open_connection(url.host, url.port)
            connections.callback(lambda: writer.transport.abort())  # a writer closes when dropped
            writer.write(data)
            await writer.drain()


async def answer_time(method: str, url: str, **options) -> float:
    """In ms, on a new connection. NaN unless the answer is a 200 within 5 s."""
    began = time.monotonic()
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(5), aiohttp.request(method, url, **options) as response:
            await response.read()
            if response.status == 200:
                return 1000 * (time.monotonic() - began)
    return math.nan


async def measure(name: str, gateway: Daemon, descriptors: int) -> list[Figure]:
    server, size, data = CROWDS[name]
    await gateway.start()
    while not await gateway.metric("gpupoold_gateway_replicas"):  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    psutil.Process(gateway.pid).rlimit(psutil.RLIMIT_NOFILE, (descriptors, descriptors))
    urls, key = gateway.urls, {"Authorization": f"Bearer {KEY}"}
    with ExitStack() as connections:
        await asyncio.gather(*(connect(URL(urls[server]), data, connections) for _ in range(size)))
        client, probe = await asyncio.gather(
            answer_time("POST", f"{urls['gateway']}/v1/completions", json=COMPLETION, headers=key),
            answer_time("GET", f"{urls['probes']}/healthz"),
        )
        await asyncio.sleep(2)  # for the gateway to read what the kernel still holds
        memory = peak_memory(gateway.pid)
    await gateway.kill()
    return [
        Figure(f"{name}: peak memory", memory, "MiB", at_most=MEMORY_TARGET),
        Figure(f"{name}: a client is served in", client, "ms", at_most=5000),
        Figure(f"{name}: /healthz is served in", probe, "ms", at_most=PROBE_TIMEOUT),
    ]


def peak_memory(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


async def main(descriptors: int, keys: str) -> bool:
    figures = [Figure("Descriptors", descriptors)]
    async with ControlPlane(await find_binaries()) as plane, Cluster.on(plane, speed=20) as cluster:
        cluster.kubelets.engines = default_engine
        await cluster.install()
        await cluster.create(objects.node("a", 1), objects.pool(), objects.workload("chat", 1))
        kubeconfig = "--kubeconfig", plane.kubeconfig_for("gpupoold")
        await cluster.daemon("run", *kubeconfig, "--no-leader-elect").start()
        flags = *kubeconfig, "--listen", ANY_PORT, "--api-keys-file", keys
        for name in CROWDS:
            figures += await measure(name, cluster.daemon("gateway", *flags), descriptors)
    return report("connections", figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--descriptors", type=int, default=1024, help="the gateway's limit")
    arguments = parser.parse_args()
    files = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1]
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (files, files))
    configure_logs("error")
    with tempfile.NamedTemporaryFile("w") as key_file:
        print(KEY, file=key_file, flush=True)
        sys.exit(not asyncio.run(main(arguments.descriptors, key_file.name)))
