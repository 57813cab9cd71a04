"""The real gateway and the real vllm-router, in front of the same engines and on the same core."""

import asyncio
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import attrs
import psutil

from benchmarks.gateway_cost.load import KEY
from gpupoold.sandbox import objects
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.daemon import ANY_PORT
from gpupoold.sandbox.processes import Program
from gpupoold.settings.address import Address

REPLICAS = 8
_LOOPBACK = "127.0.0.1"
# Every limit is counted, and none is reached.
_TEAMS = """
gateway:
  teams:
    benchmark: {requestsPerMinute: 1000000, tokensPerMinute: 1000000000, maxRequests: 10000}
"""


@attrs.frozen
class Route:
    addresses: list[Address]
    process: psutil.Process | None = None

    def _tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)] if self.process else []

    def cpu(self) -> float:
        """Seconds, in the kernel too. This is Linux's clock for a process, which has no ticks."""
        return sum(time.clock_gettime(~each.pid << 3 | 2) for each in self._tree())

    def memory(self) -> float:
        return sum(each.memory_info().rss for each in self._tree()) / 2**20


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """A process that starts here has one core from the start, and sizes its threads to that."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [core])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


async def start_gateway(cluster: Cluster, core: int) -> Route:
    """It finds its borrowers on a real control plane, checks a key and logs each request."""
    await cluster.install()
    await cluster.create(
        objects.node("a", REPLICAS), objects.pool(), objects.workload("chat", REPLICAS)
    )
    folder = cluster.plane.processes.folder / "gateway"
    folder.mkdir()
    (folder / "teams.yaml").write_text(_TEAMS)
    (folder / "keys").write_text(f"benchmark:{KEY}\n")
    kubeconfig = "--kubeconfig", cluster.plane.kubeconfig_for("gpupoold")
    files = "--config-dir", folder, "--api-keys-file", folder / "keys"
    operator = cluster.daemon("run", *kubeconfig, "--no-leader-elect")
    gateway = cluster.daemon("gateway", *kubeconfig, *files, "--listen", ANY_PORT)
    with on_core(core):
        gateway.spawn()
    await asyncio.gather(operator.start(), gateway.ready())
    while await gateway.metric("gpupoold_gateway_replicas") < REPLICAS:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    await operator.kill()
    address = Address.parse(gateway.urls["gateway"].removeprefix("http://"))
    return Route([address], psutil.Process(gateway.pid))


class _Router(Program):
    address: Address

    async def ready(self) -> None:
        async with aiohttp.ClientSession() as session:
            while self.running:
                with suppress(aiohttp.ClientError):
                    async with session.get(f"http://{self.address}/health") as reply:
                        if reply.ok:
                            return
                await asyncio.sleep(0.2)
        raise self.failure("has exited")


async def start_router(
    cluster: Cluster, engines: list[Address], policy: str, core: int, *flags: str
) -> Route:
    """It logs nothing, and checks no key."""
    group = cluster.plane.processes
    address = Address(_LOOPBACK, group.reserve_port(_LOOPBACK))
    command = [
        str(Path(sys.executable).with_name("vllm-router")),
        *("--host", _LOOPBACK, "--port", str(address.port), "--log-level", "error"),
        *("--prometheus-host", _LOOPBACK, "--prometheus-port", str(group.reserve_port(_LOOPBACK))),
        *("--worker-startup-check-interval", "1", "--policy", policy, *flags),
        *("--worker-urls", *(f"http://{each}" for each in engines)),
    ]
    router = _Router(group, f"vllm-router-{policy}", command)
    router.address = address
    with on_core(core):
        router.spawn()
    await router.ready()
    return Route([address], psutil.Process(router.pid))
