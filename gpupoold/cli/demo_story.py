"""What happens in the demo. It tells only what it has seen the cluster do."""

import asyncio
import json
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from gpupoold.api.names import NVIDIA_GPU, DrainReason
from gpupoold.api.records import Borrower, Tenant
from gpupoold.cli.demo_screen import NodeView, Scene, Screen, Use
from gpupoold.kube.client import path_of
from gpupoold.kube.informer import Informer
from gpupoold.kube.wire import Object
from gpupoold.objects.pods import Pod, read_pod
from gpupoold.objects.resources import CustomObject, read_pool
from gpupoold.sandbox import demo_cluster as demo
from gpupoold.sandbox.cluster import NAMESPACE, collection_of
from gpupoold.settings.errors import UserError

_TIMEOUT = 120
_PAUSE = 1.5  # for a person to read a line before the picture moves on
_TOKENS = 350  # seven seconds of the simulated engine


async def tell(binaries: Path, screen: Screen) -> None:
    screen.say("Starting", "a real etcd, kube-apiserver and kube-scheduler, with simulated GPUs.")
    async with demo.running(binaries) as sandbox, asyncio.TaskGroup() as tasks:
        story = _Story(sandbox, screen)
        watches = [
            tasks.create_task(each.run()) for each in (story.pods, story.pools, story.reasons)
        ]
        await story.lend()
        await story.reclaim()
        await story.lend_again()
        await story.close()
        for watch in watches:
            watch.cancel()
    screen.say("Done.", "`gpupoold sandbox` leaves this cluster running for you to try.")


class _Event(Object):
    reason: str = ""


class _Stream:
    """One client's streamed answer."""

    def __init__(self) -> None:
        self.text = ""
        self.whole = False

    async def read(self, url: str) -> None:
        request = {
            "model": demo.MODEL,
            "messages": [{"role": "user", "content": "Tell me a long story."}],
            "stream": True,
            "ignore_eos": True,
            "max_tokens": _TOKENS,
        }
        async with aiohttp.ClientSession() as session, session.post(url, json=request) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line.removeprefix(b"data: ")).get("choices", ()):
                        self.text += choice["delta"].get("content") or ""
                self.whole |= line.startswith(b"data: [DONE]")


class _Story:
    def __init__(self, sandbox: demo.DemoCluster, screen: Screen) -> None:
        self._sandbox, self._cluster, self._screen = sandbox, sandbox.cluster, screen
        self._streams: list[_Stream] = []
        watch = partial(Informer[Any], sandbox.cluster.client, on_change=lambda *_: None)
        self.pods = watch(path_of("v1", "pods"), Pod, partial(read_pod, namespace=NAMESPACE))
        self.pools = watch(collection_of(demo.POOL), CustomObject, read_pool)
        self.reasons = watch(path_of("v1", "events", NAMESPACE), _Event, lambda event: event.reason)

    async def lend(self) -> None:
        await self._until("the first tenant", lambda: self._count(Use.TENANT) and self._phase())
        held, idle = self._count(Use.TENANT), self._count(Use.IDLE)
        await self._say("Idle.", f"A tenant (T) holds {held} GPUs, and {idle} do nothing.")
        await self._cluster.create(demo.WORKLOAD)
        await self._until("lending", lambda: self._count(Use.LENT) == idle)
        await self._say(
            "Lending.", f"{idle} GPUs (L) serve a model, in {len(self._borrowers())} borrowers."
        )

    async def reclaim(self) -> None:
        self._streams = streams = [_Stream() for _ in self._borrowers()]
        async with asyncio.TaskGroup() as tasks:
            reading = [tasks.create_task(each.read(self._sandbox.chat_url)) for each in streams]
            await self._until("the streams", lambda: all(each.text for each in streams))
            await self._say("Streaming.", f"{len(streams)} clients are in the middle of an answer.")
            await self._admit_tenant()
            await self._until("the answers", lambda: all(task.done() for task in reading))
        # All sent the same request, so every answer must equal those that were never moved.
        if not all(each.whole and each.text == streams[0].text for each in streams):
            raise UserError("the demo lost a stream in the reclaim; please report this")
        moved = await self._sandbox.gateway.metric(
            "gpupoold_gateway_requests_total", outcome="continued"
        )
        await self._say(
            "No stream was lost.",
            f"{moved:.0f} of {len(streams)} moved to another borrower in mid-answer, "
            "and read word for word like the rest.",
        )
        self._screen.save()
        self._streams = []

    async def _admit_tenant(self) -> None:
        name, held = demo.SECOND_TENANT["metadata"]["name"], self._count(Use.TENANT)
        self._screen.say(
            "A tenant arrives.", f"{name} needs all {demo.GPUS_PER_NODE} GPUs of a node."
        )
        began = time.monotonic()
        uid = (await self._cluster.create(demo.SECOND_TENANT))["metadata"]["uid"]
        await self._report_drains(
            DrainReason.TENANT_RECLAIM, demo.GPUS_PER_NODE // demo.GPUS_PER_REPLICA
        )
        await self._until(name, lambda: self._count(Use.TENANT) > held)
        waited = time.monotonic() - began
        simulated = self._cluster.kubelets.pods
        await self._until(name, lambda: uid in simulated and simulated[uid].alive)
        self._screen.say(
            "The tenant is running.", f"It had its GPUs {waited:.1f} s after it asked."
        )

    async def lend_again(self) -> None:
        await self._cluster.delete(demo.SECOND_TENANT)
        await self._until("the tenant to leave", lambda: self._count(Use.IDLE))
        await self._say("The tenant has finished.", f"Its GPUs cool down for {demo.COOLDOWN} s.")
        await self._until("lending", lambda: not self._count(Use.IDLE, Use.STARTING))
        await self._say("Lending again.", f"{self._count(Use.LENT)} GPUs are back at work.")

    async def close(self) -> None:
        now, borrowers = datetime.now(UTC), len(self._borrowers())
        times = {"start": now, "end": now + timedelta(days=1)}
        blackout = {edge: f"{moment:%Y-%m-%dT%H:%M}" for edge, moment in times.items()}
        self._screen.say("The pool closes.", "Its owner adds a blackout to the schedule.")
        await self._cluster.patch(demo.POOL, spec={"schedule": {"blackouts": [blackout]}})
        await self._report_drains(DrainReason.SCHEDULE_INACTIVE, borrowers)
        await self._until(
            "the close", lambda: not self._borrowers() and self._phase() == "Inactive"
        )
        self._screen.say("Closed.", f"{self._count(Use.IDLE)} GPUs are free for tenants.")

    async def _report_drains(self, reason: DrainReason, expected: int) -> None:
        def events() -> int:
            return sum(each == reason for each in self.reasons.records.values())

        await self._until(f"{reason} Events", lambda: events() >= expected)
        self._screen.say(f"{reason}:", f"{events()} borrowers drain (d).")

    async def _say(self, headline: str, detail: str) -> None:
        self._screen.say(headline, detail)
        until = time.monotonic() + _PAUSE * self._screen.interactive
        await self._until("a moment", lambda: time.monotonic() >= until)

    async def _until(self, awaited: str, condition: Callable[[], object]) -> None:
        """Waits for `condition`, and keeps the picture up to date meanwhile."""
        deadline = time.monotonic() + _TIMEOUT
        while True:
            self._screen.show(self._scene())
            if condition():
                return
            self._sandbox.check()
            if time.monotonic() > deadline:
                raise self._sandbox.operator.failure(f"kept the demo waiting for {awaited}")
            await asyncio.sleep(0.05)

    def _borrowers(self) -> list[Borrower]:
        return [pod for pod in self.pods.records.values() if isinstance(pod, Borrower)]

    def _phase(self) -> str:
        return next((pool.status.get("phase", "") for pool in self.pools.records.values()), "")

    def _count(self, *uses: Use) -> int:
        return sum(use in uses for name in demo.NODES for use in self._node(name).gpus)

    def _node(self, name: str) -> NodeView:
        pods = [pod for pod in self.pods.records.values() if pod.node == name]
        pods.sort(key=lambda pod: (isinstance(pod, Borrower), pod.name))
        gpus = [_use(pod) for pod in pods for _ in range(pod.shape.requests[NVIDIA_GPU])]
        caption = [pod.name for pod in pods if isinstance(pod, Tenant)]
        simulated = self._cluster.kubelets.pods
        borrowers = [pod for pod in pods if isinstance(pod, Borrower)]
        engines = [simulated[each.uid].engine for each in borrowers if each.uid in simulated]
        streams = sum(engine.in_flight for engine in engines if engine)
        counts = {"borrower": len(borrowers), "stream": streams}
        caption += [f"{n} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n]
        return NodeView(gpus + [Use.IDLE] * (demo.GPUS_PER_NODE - len(gpus)), ", ".join(caption))

    def _scene(self) -> Scene:
        return Scene(
            {name: self._node(name) for name in demo.NODES},
            f"GPUPool {demo.POOL['metadata']['name']}: {self._phase() or 'starting'}",
            self._streams[0].text if self._streams else "",
        )


def _use(pod: Borrower | Tenant) -> Use:
    if isinstance(pod, Tenant):
        return Use.TENANT
    return Use.DRAINING if pod.deleting else Use.LENT if pod.ready else Use.STARTING
