"""Stands in for the coscheduling plugin and for Kueue, as far as the operator can see them.

Neither preempts, and both take borrowers' GPUs as used. They read the cluster from the witness.
"""

import asyncio
import itertools
import time
from collections import Counter
from functools import partial

from benchmarks.faults import tenants
from benchmarks.faults.layout import HOSTNAME, ZONE
from benchmarks.faults.owner import Owner, insist
from benchmarks.faults.tenants import COSCHEDULING, JOB, QUOTAS
from benchmarks.faults.witness import Witness
from benchmarks.faults.world import Pod, World
from gpupoold.sandbox import objects
from gpupoold.sandbox.cluster import Cluster
from tests.support import kueue_objects as kueue
from tests.support.scheduler_objects import condition
from tests.support.schedulers import bind, crd, restate

_CYCLE = 0.2
_REQUEUE = 10  # Kueue looks again at the jobs that it has turned down in batches, this far apart
_KUEUES_KINDS = ("Workload", "LocalQueue", "ClusterQueue", "ResourceFlavor", "Topology")


def installation() -> list[dict]:
    """Their CRDs, one flavor for all nodes, and a queue for each quota."""
    group, version = kueue.API.split("/")
    return [
        crd("scheduling.x-k8s.io", "PodGroup", "v1alpha1"),
        *(crd(group, kind, version) for kind in _KUEUES_KINDS),
        kueue.topology(levels=(ZONE, HOSTNAME)),
        kueue.kueue_flavor("h100", {"kubernetes.io/os": "linux"}),
        *(each for name, gpus in QUOTAS.items() for each in kueue.queue({"h100": gpus}, name)),
    ]


class Schedulers:
    def __init__(self, cluster: Cluster, witness: Witness, owner: Owner) -> None:
        self._owner = owner
        self._cluster = cluster
        self._witness = witness
        self._admitted: list[Pod] = []

    async def run(self) -> None:
        next_batch = 0.0
        while True:
            if requeue := time.monotonic() > next_batch:
                next_batch = time.monotonic() + _REQUEUE
            for job in self._witness.world.jobs.values():
                if job.scheduler == COSCHEDULING:
                    await self._schedule(job)
                elif job.queued and (requeue or not job.unschedulable):
                    await self._admit(job)
            await self._end_failed_jobs()
            await self._collect_orphans()
            await asyncio.sleep(_CYCLE)

    async def _end_failed_jobs(self) -> None:
        """An admitted job that has lost a pod does not replace it, and gives up its Workload."""
        pods = Counter(pod.job for pod in self._witness.world.tenants)
        for job in [job for job in self._admitted if pods[job.name] < job.count]:
            self._admitted.remove(job)
            await insist(partial(self._cluster.delete, _judged(job, fits=True)), 404)

    async def _collect_orphans(self) -> None:
        """As the garbage collector would. A ReplicaSet can make a pod just after it is deleted."""
        world = self._witness.world
        for pod in world.waiting:
            if pod.scheduler == COSCHEDULING and pod.job not in world.jobs:
                await insist(partial(self._cluster.delete, objects.tenant(pod.name)), 404)

    async def _schedule(self, gang: Pod) -> None:
        """Binds all of its pods that wait, or none."""
        world = self._witness.world
        members = [pod for pod in world.pods.values() if pod.job == gang.name and not pod.deleting]
        waiting = [pod for pod in members if not pod.node]
        nodes = _free_slots(world, gang, len(waiting)) if len(members) >= gang.count else []
        for pod, node in zip(waiting, nodes, strict=False):
            await insist(partial(bind, self._cluster, objects.tenant(pod.name), node), 404, 409)
        verdict = {"conditions": [condition("PodScheduled", "False", "Unschedulable")]}
        for pod in waiting:
            if not (nodes or pod.unschedulable):
                patch = partial(self._cluster.patch, objects.tenant(pod.name), status=verdict)
                await insist(patch, 404)
        await self._witness.catch_up()

    async def _admit(self, job: Pod) -> None:
        """Its pods are pinned to the nodes that it was admitted to, for kube-scheduler to bind."""
        nodes = _free_slots(self._witness.world, job, job.count)
        await insist(partial(restate, self._cluster, _judged(job, fits=bool(nodes))), 404)
        notes = {
            "kueue.x-k8s.io/workload": job.name,
            "kueue.x-k8s.io/podset-required-topology": job.shares,
        }
        labels = {JOB: job.name, "kueue.x-k8s.io/podset": "main"}
        for index, node in enumerate(nodes):
            fields = {"labels": labels, "annotations": notes, "nodeSelector": {HOSTNAME: node}}
            pod = objects.tenant(f"{job.name}-{index}", job.gpus, **fields)
            await self._owner.create(pod)
        if nodes:
            self._admitted.append(job)
        await self._witness.catch_up()


def _free_slots(world: World, job: Pod, count: int) -> list[str]:
    """A node for each of `count` pods, or none at all."""
    for domain in world.domains(job):
        slots = (node for node in domain for _ in range(world.slots(job, node, world.free)))
        if len(nodes := list(itertools.islice(slots, count))) == count:
            return nodes
    return []


def _judged(job: Pod, *, fits: bool) -> dict:
    """Its Workload with Kueue's verdict. Only the numbers in the message are not its own."""
    (workload,) = tenants.queued(job.name, job.gpus, "", job.count)
    if fits:
        return kueue.admitted(workload, ready=False)
    says = kueue.OVER_MAXIMUM if job.hopeless else kueue.NO_ROOM
    return kueue.queued(job.name, *workload["spec"]["podSets"], says=says)
