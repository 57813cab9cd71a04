"""Plays a trace's jobs against a fresh sandbox, and records the life of every pod."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import attrs

from benchmarks.replay.judge import NEVER, Judge, Life, Rooms
from benchmarks.replay.traces import NODE_GPUS, Job, Trace
from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.priority_classes import BESIDE_TENANT
from gpupoold.api.records import Borrower, Tenant
from gpupoold.kube.client import ApiError, path_of
from gpupoold.kube.informer import Informer
from gpupoold.objects.pods import Pod, read_pod
from gpupoold.sandbox import devices, objects
from gpupoold.sandbox.cluster import NAMESPACE, Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from tests.support.audit import audit_log

# Alibaba's largest 8-GPU machine, the only kind that all of its pods fit on.
NODE = (NODE_GPUS, 128_000, 768 * 1024)
AGAIN = "-again"  # ends the name of a pod that replaces an evicted one
KUBELET_SPEED = 20
STARTUP = 280  # seconds of the trace from a borrower's binding until it is ready
STRANDED_AFTER = 5.0  # real seconds behind borrowers; a drain takes under 0.1 here


@attrs.frozen
class Arm:
    lending: bool
    preempts: bool = True
    packs: bool = True  # or else the scheduler has its default scores
    beside_tenant: bool = True  # those PriorityClasses are installed
    reserve: int = 0
    lends_last_nodes: bool = False  # the pool says, falsely, that the scheduler takes no sample
    dra: bool = False  # GPUs are devices, and pods have claims

    def __str__(self) -> str:
        parts = {
            "packing" if self.packs else "default scores": True,
            "never-preempting": not self.preempts,
            "lending" if self.lending else "no lending": True,
            "one priority": not self.beside_tenant,
            f"reserveGPUs {self.reserve}": self.reserve,
            "last nodes too": self.lends_last_nodes,
            "claims": self.dra,
        }
        return ", ".join(part for part, holds in parts.items() if holds)

    def scheduler(self) -> dict[str, object]:
        """No score counts devices, so with claims it packs by CPU."""
        return most_allocated("cpu" if self.dra else NVIDIA_GPU) if self.packs else {}

    def made(self, *manifests: dict) -> Iterable[dict]:
        return devices.with_claims(*manifests) if self.dra else manifests


@attrs.frozen
class Outcome:
    judge: Judge
    stopped: float  # when the recording ended, a quiet while after the trace
    speed: float  # seconds of the trace that passed in a real one
    operator_log: list[dict]


class _Recorder:
    def __init__(self) -> None:
        self.lives: dict[str, Life] = {}
        self.bound: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self.changed = time.monotonic()

    def saw(self, old: Borrower | Tenant | None, new: Borrower | Tenant | None) -> None:
        now = self.changed = time.monotonic()
        pod = new or old
        asked, borrower = pod.shape.requests, isinstance(pod, Borrower)
        if not (life := self.lives.get(pod.name)):
            claimed = sum(int(each.name.rpartition("-")[2]) for each in pod.shape.claims)
            gpus = pod.gpus if borrower else claimed or asked[NVIDIA_GPU]
            size = gpus, asked["cpu"], asked["memory"] >> 20
            life = self.lives[pod.name] = Life(pod.name, borrower, size, now)
        steps = {
            "bound": pod.bound if borrower else pod.node,
            "ready": borrower and pod.ready,
            "deleting": pod.deleting if borrower else pod.terminating,
            # The scheduler counts a pod's room as free once it has ended.
            "gone": new is None or (borrower and pod.failed),
        }
        for step, reached in steps.items():
            if reached:
                setattr(life, step, min(getattr(life, step), now))
        if steps["bound"]:
            life.node = pod.node
            self.bound[pod.name].set()
        if not borrower and pod.waiting and pod.waiting.nominated:
            life.nominations.setdefault(pod.waiting.nominated, now)

    async def quiet(self) -> None:
        await asyncio.sleep(1)
        while (left := self.changed + 1 - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)


def most_allocated(resource: str) -> dict[str, object]:
    """A scheduler configuration that packs pods, as GPU clusters commonly do."""
    strategy = {"type": "MostAllocated", "resources": [{"name": resource, "weight": 1}]}
    return {
        "profiles": [
            {
                "plugins": {"score": {"disabled": [{"name": "NodeResourcesBalancedAllocation"}]}},
                "pluginConfig": [
                    {"name": "NodeResourcesFit", "args": {"scoringStrategy": strategy}}
                ],
            }
        ]
    }


async def play(binaries: Path, arm: Arm, trace: Trace, seconds: float) -> Outcome:
    recorder, speed = _Recorder(), trace.span / seconds
    nodes = {f"node-{number + 1}": NODE for number in range(trace.nodes)}
    async with (
        ControlPlane(binaries, scheduler=arm.scheduler(), dra=arm.dra) as plane,
        Cluster.on(plane, speed=KUBELET_SPEED) as cluster,
        asyncio.TaskGroup() as tasks,
    ):
        cluster.kubelets.start_time = STARTUP / speed
        watch = Informer(
            cluster.client,
            path_of("v1", "pods"),
            Pod,
            lambda p: read_pod(p, NAMESPACE),
            recorder.saw,
        )
        watching = tasks.create_task(watch.run())
        await _set_the_scene(cluster, arm, trace, nodes)
        await recorder.quiet()
        start = time.monotonic()

        running = [
            tasks.create_task(_run(cluster, recorder, arm, job, start, speed, start + seconds))
            for job in trace.jobs
        ]
        # Nothing comes or goes after the end, so only a drain can help a tenant that still waits.
        await asyncio.wait(running, timeout=seconds + STRANDED_AFTER + 1)
        await asyncio.sleep(start + seconds - time.monotonic())
        stopped = time.monotonic()
        for task in (*running, watching):
            task.cancel()
        deletes = audit_log(plane).writes(verb="delete", resource="pods", code=200)
        for delete in reversed(deletes):
            if life := recorder.lives.get(delete.name):
                life.drained_by = delete.user
        for daemon in cluster.daemons:
            if not daemon.running:
                raise daemon.failure("has exited")
        log = [line for daemon in cluster.daemons for line in daemon.lines()]
    judge = Judge(nodes, recorder.lives.values(), start, start + seconds)
    return Outcome(judge, stopped, speed, log)


async def _run(
    cluster: Cluster, seen: _Recorder, arm: Arm, job: Job, start: float, speed: float, end: float
) -> None:
    """As a Job's controller does, it replaces a pod that is evicted."""
    names = _pod_names(job)
    if job.arrives >= 0:
        await asyncio.sleep(start + job.arrives / speed - time.monotonic())
        await cluster.create(*(_pod(name, job, arm) for name in names))
    for name in names:
        await seen.bound[name].wait()
    ends = time.monotonic() + job.lasts / speed
    while (left := min(ends, end) - time.monotonic()) > 0:
        for index, name in enumerate(names):
            if (life := seen.lives.get(name)) and life.deleting < NEVER:
                names[index] += AGAIN
                await cluster.create(_pod(names[index], job, arm))
        await asyncio.sleep(min(left, 0.25))
    for name in names if ends < end else ():
        with suppress(ApiError):  # evicted just now
            await cluster.delete(_pod(name, job, arm))


async def _set_the_scene(cluster: Cluster, arm: Arm, trace: Trace, nodes: Rooms) -> None:
    await cluster.install()
    if arm.dra:
        await cluster.create(*devices.installation())
    if any(job.urgent for job in trace.jobs):
        await cluster.create(objects.priority_class("urgent", 1000))
    for each in () if arm.beside_tenant else BESIDE_TENANT.values():
        await cluster.delete(objects.priority_class(each.name, each.value))
    room = {"cpu": f"{NODE[1]}m", "memory": f"{NODE[2]}Mi"}
    await cluster.create(*arm.made(*(objects.node(n, NODE[0], allocatable=room) for n in nodes)))
    for job in trace.jobs:
        if job.arrives < 0:
            await cluster.create(*(_pod(name, job, arm) for name in _pod_names(job)))
    if arm.lending:
        kubeconfig = cluster.plane.kubeconfig_for("gpupoold")
        operator = cluster.daemon("run", "--kubeconfig", kubeconfig, "--no-leader-elect")
        pool = objects.pool(
            capacity={"reserveGPUs": arm.reserve},
            preemption={"minCandidateNodesPercentage": 100} if arm.lends_last_nodes else {},
        )
        await asyncio.gather(
            operator.start(),
            cluster.create(*arm.made(pool), objects.workload(replicas=NODE[0] * len(nodes))),
        )
        async with asyncio.timeout(300):
            while not _is_settled(await cluster.status(pool)):  # noqa: ASYNC110
                await asyncio.sleep(0.1)


def _is_settled(pool: dict) -> bool:
    return "limit" in pool and pool["workloads"] == pool["limit"]


def _pod_names(job: Job) -> list[str]:
    return [f"{job.name}.{index}" for index in range(job.pods)]


def _pod(name: str, job: Job, arm: Arm) -> dict:
    requests = {"cpu": f"{job.cpu}m", "memory": f"{job.memory}Mi"}
    urgent = {"priorityClassName": "urgent"} if job.urgent else {}
    (pod,) = arm.made(
        objects.tenant(name, job.gpus, preempts=arm.preempts, requests=requests, **urgent)
    )
    return pod
