"""Whether one crowd of connections can fill a daemon's memory or descriptors.

    python -m benchmarks.connections

The real commands run on a real control plane, with one simulated engine and a hard limit on their
descriptors. Each crowd meets a new process, and stays connected while a client with a key makes a
request and a kubelet asks for /healthz.
"""

import argparse
import asyncio
import json
import math
import re
import ssl
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import attrs
import psutil
import trustme
from yarl import URL

from benchmarks.common import Figure, report
from gpupoold.api.sync import MAX_REPORT_BYTES
from gpupoold.sandbox import objects
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.sandbox.daemon import ANY_PORT, Daemon
from gpupoold.sandbox.kubelets import default_engine
from gpupoold.telemetry.logs import configure_logs

KEY, ODD_KEY = "sk-of-the-benchmark", "sk-of-the-odd-cluster"
COMPLETION = {"model": "sandbox/chat", "prompt": "Once", "max_tokens": 1}
MEMORY_TARGET = 512  # MiB: half of the chart's limit
PROBE_TIMEOUT = 1000  # ms: a kubelet's default
CLIENT_TIMEOUT = 3000  # ms: the least that an operator gives a sync


def unfinished(lines: int) -> bytes:
    fields = (b"X-%d: %b\r\n" % (line, b"a" * 8000) for line in range(lines))
    return b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + b"".join(fields)


def costliest_sync() -> bytes:
    items = b",".join([b'{"name":""}'] * (MAX_REPORT_BYTES // 12 - 10))
    body = b'{"cluster":"odd","pools":[],"workloads":[%b]}' % items
    head = f"Host: x\r\nAuthorization: Bearer {ODD_KEY}\r\nContent-Length: {len(body)}"
    return f"POST /v1/sync HTTP/1.1\r\n{head}\r\n\r\n".encode() + body


# How many connections each crowd has, and what each sends. None is not even a TLS handshake.
CROWDS = {
    "560 with 1 MB of headers": (560, unfinished(125)),
    "1,100 with 64 kB of headers": (1100, unfinished(8)),
    "1,100 silent": (1100, None),
}
ODD_CLUSTER = {"40 syncs of 8 MiB": (40, costliest_sync())}
SERVERS = ("gateway", "hub", "hub with TLS", "operator")


@attrs.frozen
class Target:
    daemon: Daemon
    url: URL  # of a request that it serves
    body: object = None
    tls: ssl.SSLContext | None = None

    async def connect(self, data: bytes | None, connections: ExitStack):
        tls = None if data is None else self.tls
        reader, writer = await asyncio.open_connection(self.url.host, self.url.port, ssl=tls)
        connections.callback(lambda: writer.transport.abort())  # a writer closes when dropped
        writer.write(data or b"")
        await writer.drain()
        return reader

    async def answer_time(self, url: URL | str, body: object, patience: float) -> float:
        """In ms, on a new connection. NaN unless the answer is a 200."""
        began, key = time.monotonic(), {"Authorization": f"Bearer {KEY}"}
        method, tls = "POST" if body else "GET", self.tls or True
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(patience), aiohttp.ClientSession(headers=key) as session:
                response = await session.request(method, url, json=body, ssl=tls)
                await response.read()
                if response.status == 200:
                    return 1000 * (time.monotonic() - began)
        return math.nan


@asynccontextmanager
async def running(server: str, cluster: Cluster, descriptors: int) -> AsyncIterator[Target]:
    """The gateway needs a cluster that has been through `prepare`."""
    kubeconfig = "--kubeconfig", cluster.plane.kubeconfig_for("gpupoold")
    with tempfile.TemporaryDirectory() as folder:
        keys, pem, tls = Path(folder, ".keys"), Path(folder, ".pem"), None
        if server == "operator":
            flags = ["run", *kubeconfig, "--dry-run"]
            name, path, body = "probes", "/metrics", None
        elif server == "gateway":
            keys.write_text(KEY)  # noqa: ASYNC240
            flags = ["gateway", *kubeconfig, "--listen", ANY_PORT, "--api-keys-file", keys]
            name, path, body = "gateway", "/v1/completions", COMPLETION
        else:
            clusters = {"a": {"tokens": [KEY]}, "odd": {"tokens": [ODD_KEY]}}
            section = {"clusters": clusters, "workloads": {}}
            Path(folder, "hub.yaml").write_text(json.dumps({"hub": section}))  # noqa: ASYNC240
            flags = ["hub", "--config-dir", folder, "--listen", ANY_PORT]
            name, path, body = "sync", "/v1/sync", {"cluster": "a", "pools": []}
        if server == "hub with TLS":
            ca, tls = trustme.CA(), ssl.create_default_context()
            ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
            ca.configure_trust(tls)
            flags += ["--tls-cert-file", pem, "--tls-key-file", pem]
        daemon = cluster.daemon(*map(str, flags))
        await daemon.start()
        while server == "gateway" and not await daemon.metric("gpupoold_gateway_replicas"):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        psutil.Process(daemon.pid).rlimit(psutil.RLIMIT_NOFILE, (descriptors, descriptors))
        url = URL(daemon.urls[name] + path).with_scheme("https" if tls else "http")
        try:
            yield Target(daemon, url, body, tls)
        finally:
            await daemon.kill()


async def prepare(cluster: Cluster) -> None:
    cluster.kubelets.engines = default_engine
    await cluster.create(objects.node("a", 1), objects.pool(), objects.workload("chat", 1))
    kubeconfig = cluster.plane.kubeconfig_for("gpupoold")
    await cluster.daemon("run", "--kubeconfig", kubeconfig, "--no-leader-elect").start()


async def measure(
    target: Target, size: int, data: bytes | None, patience: float = 5
) -> tuple[float, float]:
    """The ms in which a client and /healthz are served beside the crowd."""

    async def join() -> None:
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(20):
                await target.connect(data, connections)

    with ExitStack() as connections:
        await asyncio.gather(*(join() for _ in range(size)))
        return await asyncio.gather(
            target.answer_time(target.url, target.body, patience),
            target.answer_time(target.daemon.urls["probes"] + "/healthz", None, patience),
        )


def peak_memory(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


async def main(descriptors: int) -> bool:
    figures = [Figure("Descriptors", descriptors)]
    async with ControlPlane(await find_binaries()) as plane, Cluster.on(plane, speed=20) as cluster:
        await cluster.install()
        await prepare(cluster)
        for server in SERVERS:
            for crowd, (size, data) in (CROWDS | (ODD_CLUSTER if "hub" in server else {})).items():
                async with running(server, cluster, descriptors) as target:
                    client, probe = await measure(target, size, data)
                    await asyncio.sleep(2)  # for it to read what the kernel still holds
                    memory = peak_memory(target.daemon.pid)
                name = f"{server}, {crowd}"
                figures += [
                    Figure(f"{name}: peak memory", memory, "MiB", at_most=MEMORY_TARGET),
                    Figure(f"{name}: a client is served in", client, "ms", at_most=CLIENT_TIMEOUT),
                    Figure(f"{name}: /healthz is served in", probe, "ms", at_most=PROBE_TIMEOUT),
                ]
    return report("connections", figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--descriptors", type=int, default=1024, help="each daemon's limit")
    arguments = parser.parse_args()
    files = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1]
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (files, files))
    configure_logs("error")
    sys.exit(not asyncio.run(main(arguments.descriptors)))
