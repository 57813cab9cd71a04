"""python -m benchmarks.burst [RUNS]

How many borrowers a burst of tenants costs, and who drains them.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from functools import partial

import uvloop

from benchmarks.common import Figure, report
from benchmarks.scale.rig import KUBELET_SPEED, until
from gpupoold.api import names
from gpupoold.sandbox import objects
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.telemetry.logs import configure_logs
from tests.support.audit import audit_log

NODES = 100
SIZES = [1] * 200 + [2] * 75 + [4] * 25
# The share of the tenants that may preempt.
SHARES = {"none may preempt": 0, "half may preempt": 0.5}
AGES = {"node by node": False, "scattered": True}


def nodes(gpus):
    return [objects.node(f"gpu-{index}", gpus) for index in range(NODES)]


async def burst(share, seed, *, scattered):
    rng = random.Random(seed)
    tenants = [
        objects.tenant(f"job-{index}", gpus, preempts=rng.random() < share)
        for index, gpus in enumerate(rng.sample(SIZES, len(SIZES)))
    ]
    async with (
        ControlPlane(await find_binaries()) as plane,
        Cluster.on(plane, speed=KUBELET_SPEED) as cluster,
    ):

        async def running(namespace, count):
            pods = await cluster.items("v1", "Pod", namespace, fieldSelector="status.phase=Running")
            return len(pods) >= count

        await cluster.install()
        await cluster.create(*nodes(1 if scattered else 8))
        await cluster.create(objects.pool(), objects.workload("chat", 8 * NODES))
        operator = cluster.daemon("run", "--kubeconfig", plane.kubeconfig_for("gpupoold"))
        operator.spawn()
        # Nodes that gain one GPU at a time end up with borrowers of every age.
        for gpus in range(1 if scattered else 8, 9):
            await asyncio.gather(*(cluster.patch(n, status=n["status"]) for n in nodes(gpus)))
            await until(partial(running, names.DEFAULT_NAMESPACE, gpus * NODES), interval=1)
        audit_log(plane).forget()
        began = time.monotonic()
        await asyncio.gather(*map(cluster.create, tenants))
        await until(lambda: running("default", len(tenants)), interval=1)
        seconds = time.monotonic() - began
        first = {}  # who was first to delete each borrower
        for write in audit_log(plane).writes(verb="delete", resource="pods"):
            if write.granted:
                first.setdefault(write.name, write.user)
        return {"seconds": seconds, **Counter(first.values())}


def figures(found):
    for mix, runs in found.items():
        drains = [run.get("gpupoold", 0) + run.get("scheduler", 0) for run in runs]
        yield Figure(f"{mix}: drains for {sum(SIZES)} GPUs, fewest", min(drains))
        yield Figure(f"{mix}: most", max(drains), at_most=sum(SIZES))
        yield Figure(f"{mix}: by gpupoold, most", max(run.get("gpupoold", 0) for run in runs))
        yield Figure(f"{mix}: until all run, longest", max(run["seconds"] for run in runs), "s")


async def measure(runs):
    configure_logs("error")
    return {
        f"{ages}, {who}": [await burst(share, seed, scattered=scattered) for seed in range(runs)]
        for ages, scattered in AGES.items()
        for who, share in SHARES.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The drains that a burst of 300 tenants costs.")
    parser.add_argument("runs", type=int, nargs="?", default=2)
    results = uvloop.run(measure(parser.parse_args().runs))
    sys.exit(not report("burst", figures(results), results))
