"""The small cluster of `demo` and `sandbox`, with the real operator and gateway at work."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import attrs

from gpupoold.engines.vllm import VLLM
from gpupoold.sandbox import devices, objects
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.sandbox.daemon import ANY_PORT, Daemon
from gpupoold.sandbox.kubelets import default_engine
from gpupoold.settings.errors import UserError

GPUS_PER_NODE = 8
GPUS_PER_REPLICA = 2
NODES = ("gpu-1", "gpu-2", "gpu-3")
COOLDOWN = 3
POOL = objects.pool(
    "night-shift",
    nodeSelector={"kubernetes.io/os": None, "nvidia.com/gpu.product": "H100"},
    preemption={"cooldown": f"{COOLDOWN}s"},
)
WORKLOAD = objects.workload("chat", replicas=12, gpus=GPUS_PER_REPLICA)
MODEL = WORKLOAD["spec"]["model"]
FIRST_TENANT = objects.tenant("pretrain", 6, nodeSelector={"kubernetes.io/hostname": NODES[0]})
SECOND_TENANT = objects.tenant("finetune", GPUS_PER_NODE)


@attrs.frozen
class DemoCluster:
    cluster: Cluster
    operator: Daemon
    gateway: Daemon

    @property
    def chat_url(self) -> str:
        return f"{self.gateway.urls['gateway']}/v1/chat/completions"

    def check(self) -> None:
        """Raises if a program has exited, since nothing more would then happen."""
        self.cluster.check()
        for program in (*self.cluster.plane.servers, self.operator, self.gateway):
            if not program.running:
                raise program.failure("has exited")


@asynccontextmanager
async def running(binaries: Path, *, dra: bool = False) -> AsyncIterator[DemoCluster]:
    """Starts it with its nodes, its first tenant and its pool, but no workload yet."""
    _check_engine_port()
    async with ControlPlane(binaries, dra=dra) as plane, Cluster.on(plane) as cluster:
        cluster.kubelets.engines = default_engine
        await cluster.install()
        identity = "--kubeconfig", plane.kubeconfig_for("gpupoold")
        port = plane.processes.reserve_port("127.0.0.1")
        metrics = f"127.0.0.1:{port}"
        operator = cluster.daemon(
            "run", *identity, "--no-leader-elect", "--gateway-metrics", metrics
        )
        gateway = cluster.daemon(
            "gateway", *identity, "--listen", ANY_PORT, "--http-address", metrics
        )
        scene = [*(objects.node(name, GPUS_PER_NODE) for name in NODES), FIRST_TENANT, POOL]
        if dra:
            scene = [*devices.installation(), *devices.with_claims(*scene)]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(operator.start())
            tasks.create_task(gateway.start())
            tasks.create_task(cluster.create(*scene))
        yield DemoCluster(cluster, operator, gateway)


def _check_engine_port() -> None:
    """Binding this unused address fails only if a server has the port on every address."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.255.255.254", VLLM.port))
        except OSError as error:
            raise UserError(
                f"simulated engines need port {VLLM.port} on 127.0.0.0/8: {error.strerror}; "
                f"stop whatever listens on 0.0.0.0:{VLLM.port}"
            ) from None
