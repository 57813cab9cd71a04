"""Replays a request trace while tenants keep reclaiming, in three arms side by side.

    python -m benchmarks.gateway_reclaims AzureLLMInferenceTrace_conv.csv

The API server, the scheduler, the operator, the gateway and the preStop hook are real. Kubelets
and engines are simulated. Each arm has its own nodes, and gets the same requests and tenants at the
same moments. Every answer is compared with the text that an uncut one would have.
"""

import argparse
import asyncio
import csv
import itertools
import json
import random
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import aiohttp
import attrs
import uvloop

from benchmarks.common import Figure, percentile, plot, report
from gpupoold.api.names import MODEL, QoS
from gpupoold.borrower import scripts
from gpupoold.engines.vllm import VLLM
from gpupoold.gateway.protocols.sse import EventParser
from gpupoold.sandbox import objects
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.sandbox.daemon import ANY_PORT
from gpupoold.sandbox.engine import SimulatedEngine
from gpupoold.sandbox.engine_model import Prompt, predict
from gpupoold.telemetry.logs import configure_logs
from tests.support.cluster import is_draining, is_ready

NAME = "sandbox/chat"
GRACE = 30
TOKENS_PER_SECOND = 30
TOKENS_PER_EVENT = 5  # so that one process can simulate the engines and clients of all arms
TENANT_RUNS = 2.0
LOST = ("failed", "truncated", "wrong")


@attrs.frozen
class Request:
    at: float
    prompt_tokens: int
    tokens: int


def read_trace(path: Path, count: int, seconds: float) -> list[Request]:
    """The first `count` requests, with their arrivals compressed into `seconds`."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(itertools.islice(csv.DictReader(file), count))
    times = [datetime.fromisoformat(row["TIMESTAMP"]) for row in rows]
    return [
        Request(
            seconds * ((at - times[0]) / (times[-1] - times[0])),
            int(row["ContextTokens"]),
            max(1, int(row["GeneratedTokens"])),
        )
        for at, row in zip(times, rows, strict=True)
    ]


class ExitsAtOnce(SimulatedEngine):
    """The best case for a tenant. vLLM itself can stay until its clients hang up."""

    def sigterm(self, silently: bool = False) -> None:
        self._exit()


class Arm:
    """Nodes of one GPU with a replica on each, and the clients and tenants that use them."""

    def __init__(self, key: str, title: str, cluster: Cluster, nodes: int) -> None:
        self.key, self.title, self.cluster = key, title, cluster
        self.nodes = [f"{key}-{number}" for number in range(nodes)]
        self.outcomes = Counter[str]()
        self.waits: list[float] = []
        self.pauses: list[float] = []  # the longest between two events of each stream
        self.endpoints: dict[str, str] = {}  # by node, for replicas that take requests
        self._free = asyncio.Queue[str]()

    async def start(self) -> None:
        await self.cluster.create(
            *(objects.node(n, 1, labels={"arm": self.key}) for n in self.nodes)
        )
        await asyncio.gather(*map(self._refill, self.nodes))

    def url(self) -> str:
        raise NotImplementedError

    async def replace_replica(self, node: str) -> None:
        raise NotImplementedError

    async def _refill(self, node: str) -> None:
        await self.replace_replica(node)
        while node not in self.endpoints:
            await asyncio.sleep(0.5)
            for pod in await self.cluster.items("v1", "Pod", fieldSelector=f"spec.nodeName={node}"):
                serves = MODEL in pod["metadata"].get("annotations", {})
                if serves and is_ready(pod) and not is_draining(pod):
                    self.endpoints[node] = f"http://{pod['status']['podIP']}:8000"
        self._free.put_nowait(node)

    async def reclaim(self, number: int) -> None:
        """A tenant wants the node that has been serving the longest."""
        node = await self._free.get()
        del self.endpoints[node]
        name = f"{self.key}-tenant-{number}"
        began = time.monotonic()
        job = objects.tenant(name, nodeSelector={"kubernetes.io/hostname": node})
        job = await self.cluster.create(job)
        while job["metadata"]["uid"] not in self.cluster.kubelets.pods:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self.waits.append(time.monotonic() - began)
        await asyncio.sleep(TENANT_RUNS)
        await self.cluster.delete(job, 0)
        await self._refill(node)

    async def ask(self, session: aiohttp.ClientSession, number: int, request: Request) -> None:
        body = {
            "model": NAME,
            "messages": [{"role": "user", "content": f"{number}" + " x" * request.prompt_tokens}],
            "max_tokens": request.tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        text, ending, tokens, arrivals, parser = [], None, None, [], EventParser()
        try:
            async with session.post(f"{self.url()}/v1/chat/completions", json=body) as response:
                response.raise_for_status()
                async for chunk in response.content.iter_any():
                    arrivals.append(time.monotonic())
                    for event in (json.loads(e) for e in parser.feed(chunk) if e != b"[DONE]"):
                        for choice in event["choices"]:
                            text.append(choice["delta"].get("content", ""))
                            ending = choice["finish_reason"], choice.get("stop_reason")
                        tokens = event.get("usage", {}).get("completion_tokens")
        except (aiohttp.ClientError, TimeoutError):
            ending = None
        expected = "".join(itertools.islice(predict(Prompt.of_chat(body).text), request.tokens))
        if ending != ("length", None):
            self.outcomes["truncated" if any(text) else "failed"] += 1
        else:
            right = ("".join(text), tokens) == (expected, request.tokens)
            self.outcomes["whole" if right else "wrong"] += 1
        self.pauses.append(max((b - a for a, b in itertools.pairwise(arrivals)), default=0))


class PlainArm(Arm):
    """Pods of a low PriorityClass, behind a Service that hears of each preemption at once."""

    def __init__(self, key: str, title: str, cluster: Cluster, nodes: int, finishes: bool) -> None:
        super().__init__(key, title, cluster, nodes)
        self._finishes = finishes
        self._numbers = itertools.count()
        self._random = random.Random(0)

    def url(self) -> str:
        if not self.endpoints:
            raise aiohttp.ClientConnectionError("no endpoint")
        return self._random.choice(list(self.endpoints.values()))

    async def replace_replica(self, node: str) -> None:
        pod = objects.tenant(
            f"{self.key}-replica-{next(self._numbers)}",
            annotations={MODEL: NAME},
            nodeSelector={"kubernetes.io/hostname": node},
            priorityClassName=QoS.MEDIUM.priority_class,
            terminationGracePeriodSeconds=GRACE,
        )
        container = pod["spec"]["containers"][0]
        container["ports"] = [{"name": "http", "containerPort": 8000}]
        if self._finishes:
            address = {"fieldRef": {"fieldPath": "status.podIP"}}
            container["env"] = [{"name": "POD_IP", "valueFrom": address}]
            hook = scripts.command("await_idle", "8000", str(GRACE), *VLLM.load_gauges)
            container["lifecycle"] = {"preStop": {"exec": {"command": hook}}}
        await self.cluster.create(pod)


class LendingArm(Arm):
    async def start(self) -> None:
        cluster, kubeconfig = self.cluster, self.cluster.plane.kubeconfig_for("gpupoold")
        pool = objects.pool(nodeSelector={"arm": self.key}, preemption={"gracePeriod": f"{GRACE}s"})
        await cluster.create(pool, objects.workload("chat", len(self.nodes)))
        operator = cluster.daemon("run", "--kubeconfig", kubeconfig, "--no-leader-elect")
        self.gateway = cluster.daemon("gateway", "--kubeconfig", kubeconfig, "--listen", ANY_PORT)
        await asyncio.gather(operator.start(), self.gateway.start(), super().start())
        self._url = self.gateway.urls["gateway"]

    def url(self) -> str:
        return self._url

    async def replace_replica(self, node: str) -> None:
        """The operator does."""


def engine_for(pod) -> SimulatedEngine:
    kind = ExitsAtOnce if pod.metadata.name.startswith("sigterm") else SimulatedEngine
    return kind(NAME, tokens_per_second=TOKENS_PER_SECOND, stream_interval=TOKENS_PER_EVENT)


async def replay(arm: Arm, trace: list[Request], reclaims: int) -> None:
    began, span = time.monotonic(), trace[-1].at
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_read=2 * GRACE)
    )
    plan = [(each.at, arm.ask, (session, number, each)) for number, each in enumerate(trace)]
    plan += [(span * (n + 1) / reclaims, arm.reclaim, (n,)) for n in range(reclaims)]
    async with session, asyncio.TaskGroup() as tasks:
        for at, action, arguments in sorted(plan, key=lambda step: step[0]):
            await asyncio.sleep(began + at - time.monotonic())
            tasks.create_task(action(*arguments))


async def main(options: argparse.Namespace) -> None:
    trace = read_trace(options.trace, options.requests, options.seconds)
    async with ControlPlane(await find_binaries()) as plane, Cluster.on(plane) as cluster:
        await cluster.install()
        cluster.kubelets.engines = engine_for
        nodes = options.nodes
        arms = sigterm, finish, ours = (
            PlainArm("sigterm", "SIGTERM at once", cluster, nodes, finishes=False),
            PlainArm("finish", "Finish requests first", cluster, nodes, finishes=True),
            LendingArm("lend", "gpupoold", cluster, nodes),
        )
        await asyncio.gather(*(arm.start() for arm in arms))
        await asyncio.gather(*(replay(arm, trace, options.reclaims) for arm in arms))
        moved = {
            outcome: await ours.gateway.metric("gpupoold_gateway_requests_total", outcome=outcome)
            for outcome in ("retried", "continued")
        }

    p99 = {arm: percentile(arm.waits, 99) for arm in arms}
    lost = {arm: sum(arm.outcomes[outcome] for outcome in LOST) for arm in arms}
    figures = [
        Figure("Requests in each arm", ours.outcomes.total(), at_least=5000),
        Figure("Reclaims in each arm", len(ours.waits), at_least=50),
    ]
    for arm in arms:
        most = 0 if arm is ours else None
        figures += [
            Figure(f"{arm.title}: requests failed, truncated or wrong", lost[arm], at_most=most),
            Figure(f"{arm.title}: tenant wait p50", percentile(arm.waits, 50), "s"),
            Figure(f"{arm.title}: tenant wait p99", p99[arm], "s"),
            Figure(f"{arm.title}: longest pause in a stream p99", percentile(arm.pauses, 99), "s"),
        ]
    figures += [
        *(Figure(f"gpupoold: requests {outcome}", count) for outcome, count in moved.items()),
        Figure(
            "Tenant wait p99 over that of finishing first", p99[ours] / p99[finish], at_most=0.2
        ),
        Figure("Tenant wait p99 beyond SIGTERM's", p99[ours] - p99[sigterm], "s", at_most=1.5),
    ]
    details = {arm.title: {"outcomes": arm.outcomes, "waits": arm.waits} for arm in arms}
    report("gateway_reclaims", figures, details)
    with plot("gateway_reclaims", columns=2) as (waits, losses):
        for arm in arms:
            waits.ecdf(arm.waits, label=arm.title)
            losses.bar_label(losses.bar(arm.title, lost[arm]))
        waits.set(xlabel="Tenant wait (s)", ylabel="Share of reclaims", xlim=0)
        waits.legend()
        losses.set(ylabel=f"Failed or truncated, of {len(trace):,} requests")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path, help="Azure's LLM inference trace of 2023")
    parser.add_argument("--requests", type=int, default=5200)
    parser.add_argument("--reclaims", type=int, default=60)
    parser.add_argument("--seconds", type=float, default=200)
    parser.add_argument("--nodes", type=int, default=16, help="in each arm")
    configure_logs("error")
    uvloop.run(main(parser.parse_args()))
