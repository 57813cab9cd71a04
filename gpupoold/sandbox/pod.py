"""The life of one pod on a simulated kubelet."""

import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from gpupoold.api import Json, names
from gpupoold.kube.client import ApiError, path_of
from gpupoold.kube.wire import Meta, Wire
from gpupoold.sandbox.admission import rejection, requests_of
from gpupoold.sandbox.container import Behaviour, Container
from gpupoold.sandbox.engine import SimulatedEngine
from gpupoold.sandbox.objects import BEHAVIOUR
from gpupoold.sandbox.processes import exit_code
from gpupoold.sandbox.variables import environment
from gpupoold.settings.units import format_time

if TYPE_CHECKING:
    from gpupoold.sandbox.kubelets import Kubelets

T = TypeVar("T")

_BACK_OFF = 10.0  # before a container that has exited is started again
_OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory"


class _Spec(Wire):
    containers: list[Json]
    node_name: str
    restart_policy: str = "Always"
    termination_grace_period_seconds: int = 30
    active_deadline_seconds: int | None = None


class _Status(Wire):
    phase: str = ""
    conditions: list[Json] = []


class BoundPod(Wire):
    metadata: Meta
    spec: _Spec
    status: _Status


class SimulatedPod:
    """Only its first container is simulated. `behaviour` may be changed while it runs."""

    def __init__(self, kubelets: "Kubelets", pod: BoundPod, ip: str) -> None:
        self.name = pod.metadata.name
        self.ip = ip
        self.container: Container | None = None
        self._kubelets = kubelets
        self._pod = pod
        self._spec = pod.spec.containers[0]
        self._path = path_of("v1", "pods", pod.metadata.namespace, self.name)
        asked = environment(self._spec, ip).get(BEHAVIOUR)
        self.behaviour = next((each for each in Behaviour if each == asked), Behaviour.NORMAL)
        self._requests = requests_of(pod.spec.containers)
        self._admitted = kubelets.admitted[pod.spec.node_name]
        self._started = time.time()
        self._restarts = 0
        self._last_state: Json = {}
        self._grace: int | None = None  # the first grace period is final
        self._expired = False
        self._gone = False
        self._deleted = asyncio.Event()
        self._changed = asyncio.Event()
        self.observe(pod)

    @property
    def alive(self) -> bool:
        """Whether the process runs. It can outlive its object."""
        return self.container is not None and self.container.exit_code is None

    @property
    def engine(self) -> SimulatedEngine | None:
        return self.container.engine if self.container else None

    def exit(self, code: int = 0, message: str = "") -> None:
        """Ends the process as if by itself, so that the restart policy applies."""
        assert self.container, f"{self.name} has not started"
        self.container.exit(code, message)

    async def set_ready(self, ready: bool) -> None:
        await self._report("Running", {"running": {"startedAt": format_time(self._started)}}, ready)

    def observe(self, pod: BoundPod | None) -> None:
        """Takes each new state of the object, and None once it has gone."""
        self._pod = pod or self._pod
        if pod is None:  # even if its process runs on
            self._gone = True
            self._release()
        if pod is None or pod.metadata.deletion_timestamp:
            self._deleted.set()
            if self._grace is None:
                self._grace = self._pod.metadata.deletion_grace_period_seconds
        self._changed.set()

    async def run(self) -> None:
        if self.behaviour is Behaviour.UNATTENDED:
            return
        if self._pod.status.phase not in ("Succeeded", "Failed") and await self._admit():
            async with asyncio.TaskGroup() as tasks:
                await self._run_until_stopped(tasks)
            self._release()
            await self._report_end()
        await self._deleted.wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._pod.metadata.uid}}
        await self._insist(lambda: self._kubelets.client.delete(self._path, options))

    async def _admit(self) -> bool:
        """Takes its room on the node, or fails for good. A node admits its pods in turn."""
        name = self._pod.spec.node_name
        async with self._kubelets.admitting[name]:
            path = path_of("v1", "nodes", "", name)
            node = await self._insist(lambda: self._kubelets.client.get(path))
            used = sum(self._admitted.values(), Counter[str]())
            rejected = rejection(self._requests, used, node) if node else {}
            if not (rejected or self._gone):
                self._admitted[self._pod.metadata.uid] = self._requests
        if rejected:
            status = {"phase": "Failed", "startTime": format_time(self._started), **rejected}
            await self._insist(lambda: self._patch_status(status, []))
        return not rejected

    def _release(self) -> None:
        self._admitted.pop(self._pod.metadata.uid, None)

    async def _run_until_stopped(self, tasks: asyncio.TaskGroup) -> None:
        restarting = tasks.create_task(self._keep_running(tasks))
        restarting.add_done_callback(lambda _: self._changed.set())
        while self._grace is None and not restarting.done():
            limit = self._pod.spec.active_deadline_seconds
            self._changed.clear()
            try:
                async with asyncio.timeout(limit and self._started + limit - time.time()):
                    await self._changed.wait()
            except TimeoutError:
                self._expired = True
                self._grace = self._pod.spec.termination_grace_period_seconds
        restarting.cancel()
        if self.container:
            if self.alive:
                await self.container.stop(self._grace or 0, self.behaviour, self._pre_stop)
            await self.container.tear_down()

    async def _keep_running(self, tasks: asyncio.TaskGroup) -> None:
        await asyncio.sleep(self._kubelets.start_time)
        while True:
            container = await self._start_container()
            process = tasks.create_task(container.run())
            if self.behaviour is Behaviour.CRASHES:
                container.exit(1, _OUT_OF_MEMORY)
            elif (
                self.behaviour is Behaviour.NORMAL
                and names.PREFETCH in self._pod.metadata.annotations
            ):
                container.exit(0)  # there is nothing to download
            if self.alive:
                await self.set_ready(self.behaviour is not Behaviour.NEVER_READY)
            await asyncio.wait([process])  # unlike awaiting it, leaves it running if we end
            policy = self._pod.spec.restart_policy
            if policy == "Never" or (policy == "OnFailure" and container.exit_code == 0):
                return
            self._last_state = _terminated(container)
            await self._report("Running", {"waiting": {"reason": "CrashLoopBackOff"}})
            await asyncio.sleep(_BACK_OFF / self._kubelets.speed)
            self._restarts += 1

    async def _start_container(self) -> Container:
        ports = {each.get("name"): each["containerPort"] for each in self._spec.get("ports", ())}
        engines, engine = self._kubelets.engines, None
        if engines and "http" in ports and names.MODEL in self._pod.metadata.annotations:
            engine = engines(self._pod)
            try:
                await engine.start(self.ip, ports["http"])
            except asyncio.CancelledError:
                await engine.kill()
                raise
        self.container = Container(self._kubelets.speed, engine)
        return self.container

    async def _pre_stop(self) -> None:
        hook = self._spec.get("lifecycle", {}).get("preStop", {})
        if "sleep" in hook:
            await asyncio.sleep(hook["sleep"]["seconds"])
        elif "exec" in hook and self.engine:  # no other pod's command is run on this machine
            processes = self._kubelets.processes
            path = os.pathsep.join((str(Path(sys.executable).parent), os.defpath))
            env = {**environment(self._spec, self.ip), "PATH": path}
            with suppress(OSError):  # a hook that fails does not hold up SIGTERM
                child = processes.spawn(
                    hook["exec"]["command"], processes.folder / "hooks.log", env
                )
                try:
                    await exit_code(child)
                finally:
                    child.kill()

    async def _report_end(self) -> None:
        container = self.container
        state = _terminated(container) if container else {"waiting": {}}
        if self._expired:
            message = "Pod was active on the node longer than the specified deadline"
            await self._report("Failed", state, reason="DeadlineExceeded", message=message)
        else:
            succeeded = container and container.exit_code == 0
            await self._report("Succeeded" if succeeded else "Failed", state)

    async def _report(self, phase: str, state: Json, ready: bool = False, **more: str) -> None:
        containers = [
            {
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "state": state,
                "lastState": self._last_state,
                "restartCount": self._restarts,
                "ready": ready,
                "started": "running" in state,
            }
            for container in self._pod.spec.containers
        ]
        status = {
            "phase": phase,
            "startTime": format_time(self._started),
            "podIP": self.ip,
            "podIPs": [{"ip": self.ip}],
            "containerStatuses": containers,
            **more,
        }
        own = [
            {"type": kind, "status": str(ready), "lastTransitionTime": format_time(time.time())}
            for kind in ("ContainersReady", "Ready")
        ]
        await self._insist(lambda: self._patch_status(status, own))

    async def _patch_status(self, status: Json, own: list[Json]) -> None:
        """The scheduler writes conditions too, and a merge patch replaces the whole list."""
        client, pod = self._kubelets.client, self._pod
        kinds = {condition["type"] for condition in own}
        while pod.metadata.uid == self._pod.metadata.uid:
            others = [each for each in pod.status.conditions if each["type"] not in kinds]
            patch = {
                "metadata": {"resourceVersion": pod.metadata.resource_version},
                "status": {**status, "conditions": others + own},
            }
            try:
                await client.patch(f"{self._path}/status", patch)
                return
            except ApiError as error:
                if error.status != 409:
                    raise
            pod = msgspec.convert(await client.get(self._path), BoundPod)

    async def _insist(self, request: Callable[[], Awaitable[T]]) -> T | None:
        """Retries until the API server is back, or the object has gone."""
        while True:
            try:
                async with self._kubelets.calling:
                    return await request()
            except ApiError as error:
                if error.status in (404, 409):
                    return None
                if error.status in (400, 422):
                    raise
            await asyncio.sleep(0.2)


def _terminated(container: Container) -> Json:
    reason = "Error" if container.exit_code else "Completed"
    cause = {"exitCode": container.exit_code, "reason": reason, "message": container.message}
    return {"terminated": cause}
