"""python -m benchmarks.scale.backlog [PODS]"""

import argparse
import asyncio
import sys
import time

import uvloop

from benchmarks.common import Figure, percentile, report
from benchmarks.scale import measures, population
from benchmarks.scale.rig import memory_mib, rig
from gpupoold.sandbox import objects

NODES = 60
PROBES = 110
HOSTNAME = "kubernetes.io/hostname"


def _apart_from(labels):
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": HOSTNAME}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


# What keeps the pod with a given index off every node.
BACKLOGS = {
    "a selector that no node meets": lambda _: {
        "nodeSelector": {"rack": "none"},
        "affinity": _apart_from({"job-name": "sweep"}),
    },
    "another such selector for each": lambda index: {
        "nodeSelector": {"rack": f"none-{index}"},
        "affinity": _apart_from({"job-name": "sweep"}),
    },
    "only the anti-affinity": lambda _: {
        "affinity": _apart_from({"pod-template-hash": "5d8f7c9b64"})
    },
}


def pending_pod(job, index, spec):
    """As an Indexed Job makes it. kube-scheduler would put the other tenants behind it."""
    labels = {"job-name": "sweep", "batch.kubernetes.io/job-completion-index": str(index)}
    labels[population.STATIC] = "true"
    pod = objects.tenant(f"{job}-{index}", labels=labels, schedulerName="batch", priority=0, **spec)
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": job, "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    verdict = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return pod | {"status": {"phase": "Pending", "conditions": [verdict]}}


async def behind(it, pods):
    """Creates the pods as fast as etcd takes them, measures, and deletes them."""
    plane, began = it.cluster.plane, time.monotonic()
    writing = asyncio.create_task(population.commit_all(plane, map(population.put, pods)))
    arriving = await measures.reclaim_while(it, lambda _: not writing.done())
    await writing
    found = {"seconds": time.monotonic() - began}
    found["arriving"] = arriving + await measures.reclaim_while(it, lambda probes: not probes)
    found["idle"], _ = await measures.idle(it, 20)
    found["waiting"] = await measures.reclaim_while(it, lambda probes: len(probes) < PROBES)
    found["memory"] = memory_mib(it.operator)
    await population.commit_all(plane, map(population.removal, pods))
    await measures.idle(it, 1)
    return found


async def measure(count):
    found = {}
    async with rig(NODES, idle_nodes=NODES) as it:
        for number, (name, obstacle) in enumerate(BACKLOGS.items()):
            print(f"behind pods with {name}", file=sys.stderr)
            pods = [pending_pod(f"sweep{number}", i, obstacle(i)) for i in range(count)]
            found[name] = await behind(it, pods)
    return found


def figures(found):
    for name, each in found.items():
        delays, arriving = each["waiting"], each["arriving"]
        title = f"{name}: verdict to DELETE"
        yield Figure(f"{title}, {len(delays)} samples, p50", percentile(delays, 50), "ms")
        yield Figure(f"{title}, p99", percentile(delays, 99), "ms", at_most=100)
        yield Figure(f"{title}, slowest", max(delays), "ms")
        yield Figure(f"{title} as they arrive, slowest of {len(arriving)}", max(arriving), "ms")
        yield Figure(f"{name}: their arrival", each["seconds"], "s")
        yield Figure(f"{name}: idle CPU", each["idle"], "%", at_most=1)
        yield Figure(f"{name}: peak memory so far", each["memory"], "MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A tenant's drain behind pods that fit nowhere.")
    parser.add_argument("pods", type=int, nargs="?", default=10_000)
    results = uvloop.run(measure(parser.parse_args().pods))
    sys.exit(not report("backlog", figures(results), results))
