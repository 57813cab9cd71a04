"""python -m benchmarks.burst [RUNS]

How many borrowers a burst of tenants costs, and who drains them.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter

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
MIXES = {"none may preempt": 0, "half may preempt": 0.5, "all may preempt": 1}


async def burst(share, seed):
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
        await cluster.create(*(objects.node(f"gpu-{index}") for index in range(NODES)))
        await cluster.create(objects.pool(), objects.workload("chat", 8 * NODES))
        operator = cluster.daemon("run", "--kubeconfig", plane.kubeconfig_for("gpupoold"))
        operator.spawn()
        await until(lambda: running(names.DEFAULT_NAMESPACE, 8 * NODES), interval=1)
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
        target = sum(SIZES) if mix == "none may preempt" else None
        yield Figure(f"{mix}: drains for {sum(SIZES)} GPUs, fewest", min(drains))
        yield Figure(f"{mix}: most", max(drains), at_most=target)
        yield Figure(f"{mix}: by gpupoold, most", max(run.get("gpupoold", 0) for run in runs))
        yield Figure(f"{mix}: until all run, longest", max(run["seconds"] for run in runs), "s")


async def measure(runs):
    configure_logs("error")
    return {mix: [await burst(share, seed) for seed in range(runs)] for mix, share in MIXES.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The drains that a burst of 300 tenants costs.")
    parser.add_argument("runs", type=int, nargs="?", default=3)
    results = uvloop.run(measure(parser.parse_args().runs))
    sys.exit(not report("burst", figures(results), results))
