"""Plays a day's jobs against a fresh sandbox, and records the life of every pod."""

import asyncio
import time
from collections import defaultdict
from pathlib import Path

import attrs

from benchmarks.replay_judge import Judge, Life
from benchmarks.replay_trace import DAY, Job
from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Borrower, Tenant
from gpupoold.kube.client import path_of
from gpupoold.kube.informer import Informer
from gpupoold.objects.pods import Pod, read_pod
from gpupoold.sandbox import objects
from gpupoold.sandbox.cluster import NAMESPACE, Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from tests.support.audit import audit_log

# The trace's largest 8-GPU machine, the only kind that all of its pods fit on.
NODE = (8, 128_000, 768 * 1024)
NODES = {f"node-{number}": NODE for number in range(1, 10)}
GPUS = NODE[0] * len(NODES)
KUBELET_SPEED = 20
STRANDED_AFTER = 5.0  # real seconds behind borrowers; a drain takes under 0.1 here


@attrs.frozen
class Arm:
    lending: bool
    preempts: bool

    def __str__(self) -> str:
        tenants = "ordinary" if self.preempts else "never-preempting"
        return f"{tenants}, {'lending' if self.lending else 'no lending'}"


@attrs.frozen
class Outcome:
    judge: Judge
    stopped: float  # when the recording ended, a quiet while after the day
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
        size = asked[NVIDIA_GPU], asked["cpu"], asked["memory"] >> 20
        life = self.lives.setdefault(pod.name, Life(pod.name, borrower, size, now))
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


async def play(binaries: Path, arm: Arm, jobs: list[Job], seconds: float) -> Outcome:
    recorder = _Recorder()
    async with (
        ControlPlane(binaries, scheduler=most_allocated(NVIDIA_GPU)) as plane,
        Cluster.on(plane, speed=KUBELET_SPEED) as cluster,
        asyncio.TaskGroup() as tasks,
    ):
        watch = Informer(
            cluster.client,
            path_of("v1", "pods"),
            Pod,
            lambda p: read_pod(p, NAMESPACE),
            recorder.saw,
        )
        watching = tasks.create_task(watch.run())
        await _set_the_scene(cluster, arm, jobs)
        await recorder.quiet()
        start = time.monotonic()

        async def run(job: Job) -> None:
            pod = _pod(job, arm)
            if job.arrives >= 0:
                await asyncio.sleep(start + job.arrives * seconds / DAY - time.monotonic())
                await cluster.create(pod)
            await recorder.bound[job.name].wait()
            ends = time.monotonic() + job.lasts * seconds / DAY
            if ends < start + seconds:
                await asyncio.sleep(ends - time.monotonic())
                await cluster.delete(pod)

        running = [tasks.create_task(run(job)) for job in jobs]
        # Nothing comes or goes after the day, so only a drain can help a tenant that still waits.
        await asyncio.wait(running, timeout=seconds + STRANDED_AFTER + 1)
        await asyncio.sleep(start + seconds - time.monotonic())
        stopped = time.monotonic()
        for task in (*running, watching):
            task.cancel()
        deletes = audit_log(plane).writes(verb="delete", resource="pods", code=200)
        for delete in reversed(deletes):
            recorder.lives[delete.name].drained_by = delete.user
        for daemon in cluster.daemons:
            if not daemon.running:
                raise daemon.failure("has exited")
        log = [line for daemon in cluster.daemons for line in daemon.lines()]
    return Outcome(Judge(NODES, recorder.lives.values(), start, start + seconds), stopped, log)


async def _set_the_scene(cluster: Cluster, arm: Arm, jobs: list[Job]) -> None:
    await cluster.install()
    room = {"cpu": f"{NODE[1]}m", "memory": f"{NODE[2]}Mi"}
    await cluster.create(*(objects.node(name, NODE[0], allocatable=room) for name in NODES))
    for job in jobs:
        if job.arrives < 0:
            await cluster.create(_pod(job, arm))
    if arm.lending:
        kubeconfig = cluster.plane.kubeconfig_for("gpupoold")
        operator = cluster.daemon("run", "--kubeconfig", kubeconfig, "--no-leader-elect")
        await asyncio.gather(
            operator.start(),
            cluster.create(objects.pool(), objects.workload(replicas=GPUS)),
        )
        async with asyncio.timeout(60):
            while not (await cluster.status(objects.workload())).get("readyReplicas"):  # noqa: ASYNC110
                await asyncio.sleep(0.1)


def _pod(job: Job, arm: Arm) -> dict:
    requests = {"cpu": f"{job.cpu}m", "memory": f"{job.memory}Mi"}
    return objects.tenant(job.name, job.gpus, preempts=arm.preempts, requests=requests)
