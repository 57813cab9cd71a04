"""A populated cluster with the operator lending in it, and the loads that are put on it."""

import asyncio
import compileall
import itertools
import random
import time
from collections.abc import Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp
import attrs
import psutil

import gpupoold
from benchmarks.scale import population
from gpupoold.sandbox import devices, objects
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.sandbox.daemon import Daemon
from gpupoold.telemetry.logs import configure_logs

WORKLOADS = 10
KUBELET_SPEED = 20  # or tenants that come one at a time would give few samples
_PROBE = partial(objects.tenant, preempts=False)


def cpu_seconds(program):
    return sum(psutil.Process(program.pid).cpu_times()[:2])


def memory_mib(program, field="VmHWM"):
    lines = Path(f"/proc/{program.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


async def until(probe, interval=0.25, timeout=900):
    async with asyncio.timeout(timeout):
        while not await probe():  # noqa: ASYNC110
            await asyncio.sleep(interval)


@attrs.define
class Rig:
    cluster: Cluster
    operator: Daemon
    nodes: int
    idle_nodes: int
    pool: dict
    start_cpu: dict  # seconds from start to ready, by program
    probe: Callable[[str], dict] = _PROBE
    _numbers: itertools.count = attrs.Factory(itertools.count)

    async def status(self):
        return await self.cluster.status(self.pool)

    async def reclaim(self):
        """Creates a tenant that only a drain by the operator can place."""
        name = f"probe-{next(self._numbers)}"
        return await self.cluster.create(self.probe(name))

    async def bound(self, pod):
        async def has_node():
            return (await self.cluster.get(pod))["spec"].get("nodeName")

        await until(has_node, 0.05)

    @asynccontextmanager
    async def churn(self, rate):
        """So many pod events a second: half from pods that come and go, half updates."""
        chance = random.Random(1)

        def update(slot):
            pod = population.tenant_at(chance.randrange(self.nodes), slot, self.idle_nodes)
            if self.pool["spec"].get("deviceClassName"):
                pod, *_ = population.with_claim(pod)
            pod["status"]["message"] = str(time.monotonic())
            return population.put(pod)

        def visitor():
            name = f"visitor-{next(self._numbers)}"
            return population.running_pod(chance.randrange(self.nodes), name)

        async def drive(session):
            due, guest = time.monotonic(), visitor()
            while True:
                leaving, guest = guest, visitor()
                # etcd refuses a transaction that writes one key twice.
                updates = map(update, chance.sample(range(population.PODS_A_NODE), 2))
                events = [*updates, population.put(guest), population.removal(leaving)]
                await population.commit(session, self.cluster.plane, events)
                due += len(events) / rate
                await asyncio.sleep(due - time.monotonic())

        async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
            driver = tasks.create_task(drive(session))
            yield
            driver.cancel()


@asynccontextmanager
async def rig(nodes, idle_nodes, dra=False):
    configure_logs("error")
    compileall.compile_dir(gpupoold.__path__[0], quiet=1)  # as in the image
    async with ControlPlane(await find_binaries(), dra=dra) as plane:
        # In a cluster they have cores of their own. Here they would keep the operator off its one.
        plane.apiserver.command[:0] = "nice", "-n", "5"
        plane.scheduler.command[:0] = "nice", "-n", "19"
        for each in plane.servers[3:]:
            await each.kill()
            each.command[:0] = "nice", "-n", "19"
        await population.populate(plane, nodes, idle_nodes, dra)
        for each in plane.servers[3:]:
            await each.start()
        await plane.scheduler.start()
        start_cpu = {"scheduler": cpu_seconds(plane.scheduler)}
        moving = f"!{population.STATIC}"
        async with Cluster.on(plane, speed=KUBELET_SPEED, label_selector=moving) as cluster:
            await cluster.install()
            pool = objects.pool()
            pool = await cluster.create(
                *(devices.device_class(), *devices.with_claims(pool)) if dra else [pool]
            )
            kubeconfig = plane.kubeconfig_for("gpupoold")
            operator = cluster.daemon("run", "--kubeconfig", kubeconfig, "--log-level", "debug")
            await operator.start()
            start_cpu["operator"] = cpu_seconds(operator)
            gpus = idle_nodes * population.GPUS_A_NODE
            await cluster.create(*(objects.workload(f"w{n}", gpus) for n in range(WORKLOADS)))

            async def all_ready():
                workloads = await cluster.items("gpupoold.dev/v1alpha1", "InferenceWorkload")
                return sum(w.get("status", {}).get("readyReplicas", 0) for w in workloads) == gpus

            await until(all_ready, 1)
            yield Rig(cluster, operator, nodes, idle_nodes, pool, start_cpu)
