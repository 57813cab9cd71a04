"""python -m benchmarks.scale.backlog [PODS]"""

import argparse
import asyncio
import sys
import time

import uvloop

from benchmarks.common import Figure, percentile, report
from benchmarks.scale import measures, population
from benchmarks.scale.rig import memory_mib, rig, until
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


async def write(it, operations):
    """Returns when the operator has heard of them all."""
    expected = await measures.pod_events(it) + len(operations)

    async def heard():
        return await measures.pod_events(it) >= expected

    await population.commit_all(it.cluster.plane, iter(operations))
    await until(heard)


async def measure(count):
    found = {}
    async with rig(NODES, idle_nodes=NODES) as it:
        for number, (name, obstacle) in enumerate(BACKLOGS.items()):
            pods = [pending_pod(f"sweep{number}", index, obstacle(index)) for index in range(count)]
            puts, began = list(map(population.put, pods)), time.monotonic()
            arrival = asyncio.create_task(write(it, puts))
            arriving = await measures.reclaim_while(it, lambda _, task=arrival: not task.done())
            await arrival
            seconds = time.monotonic() - began
            idle, _ = await measures.idle(it, 20)
            waiting = await measures.reclaim_while(it, lambda probes: len(probes) < PROBES)
            found[name] = {"arriving": arriving, "seconds": seconds, "idle": idle}
            found[name] |= {"waiting": waiting, "memory": memory_mib(it.operator)}
            await write(it, list(map(population.removal, pods)))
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
