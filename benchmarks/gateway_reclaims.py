"""Replays a request trace while tenants keep reclaiming, in three arms side by side.

    python -m benchmarks.gateway_reclaims AzureLLMInferenceTrace_conv.csv [--mixed]

The API server, the scheduler, the operator, the gateway and the preStop hook are real. Kubelets
and engines are simulated. Each arm has its own nodes, and gets the same requests and tenants at the
same moments. Every answer is compared with the text that an uncut one would have.

The arms are gpupoold and two ways of doing without it. With --mixed all three are gpupoold: one has
plain text, and two also have reasoning, tool calls and structured output, with holdBack on and off.
"""

import argparse
import asyncio
import csv
import itertools
import json
import random
import time
from collections import Counter, defaultdict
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
from gpupoold.sandbox.engine_model import Prompt, compose
from gpupoold.telemetry.logs import configure_logs
from tests.support.cluster import is_draining, is_ready

NAME = "sandbox/chat"
GRACE = 30
TOKENS_PER_SECOND = 30
TOKENS_PER_EVENT = 5  # so that one process can simulate the engines and clients of all arms
ENDLESS = 1 << 20  # tokens, so that only a request's own numbers end its thought and its answer
TENANT_RUNS = 2.0
REASONING, TOOLS, STRUCTURED = (
    0.6,
    0.2,
    0.1,
)  # shares of the requests; the first overlaps the others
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


def mixed_fields(number: int, request: Request) -> dict:
    """A request that reasons spends half its tokens on that."""
    chance = random.Random(number)
    fields = {"thinking_token_budget": request.tokens // 2 if chance.random() < REASONING else 0}
    if (kind := chance.random()) < TOOLS:
        fields["tools"] = [{"type": "function", "function": {"name": "note"}}]
    elif kind < TOOLS + STRUCTURED:
        fields["response_format"] = {"type": "json_object"}
    return fields


def uncut(body: dict) -> dict[str, str]:
    tokens = compose(Prompt.of_chat(body), body, body["thinking_token_budget"], ENDLESS)
    said = defaultdict(str)
    for token in itertools.islice(tokens, body["max_tokens"]):
        said[token.field] += token.text
    return {field: text for field, text in said.items() if text}


class ExitsAtOnce(SimulatedEngine):
    """The best case for a tenant. vLLM itself can stay until its clients hang up."""

    def sigterm(self, silently: bool = False) -> None:
        self._exit()


class Arm:
    """Nodes of one GPU with a replica on each, and the clients and tenants that use them."""

    model = NAME
    is_mixed = False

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
            "model": self.model,
            "messages": [{"role": "user", "content": f"{number}" + " x" * request.prompt_tokens}],
            "max_tokens": request.tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= mixed_fields(number, request) if self.is_mixed else {"thinking_token_budget": 0}
        said = defaultdict(str)
        ending, tokens, arrivals, parser = None, None, [], EventParser()
        try:
            async with session.post(f"{self.url()}/v1/chat/completions", json=body) as response:
                response.raise_for_status()
                async for chunk in response.content.iter_any():
                    arrivals.append(time.monotonic())
                    for event in (json.loads(e) for e in parser.feed(chunk) if e != b"[DONE]"):
                        for choice in event.get("choices", ()):
                            delta = choice["delta"]
                            for field in ("reasoning", "content"):
                                said[field] += delta.get(field) or ""
                            for call in delta.get("tool_calls", ()):
                                said["arguments"] += call["function"].get("arguments", "")
                            ending = choice["finish_reason"], choice.get("stop_reason")
                        tokens = event.get("usage", {}).get("completion_tokens")
        except (aiohttp.ClientError, TimeoutError):
            ending = None
        said = {field: text for field, text in said.items() if text}
        if ending != ("length", None):
            self.outcomes["truncated" if said else "failed"] += 1
        else:
            right = (said, tokens) == (uncut(body), request.tokens)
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
    """It has a pool, a workload and a gateway of its own."""

    def __init__(self, *arguments, is_mixed: bool = False, holds_back: bool = False) -> None:
        super().__init__(*arguments)
        self.model, self.is_mixed, self._holds_back = f"sandbox/{self.key}", is_mixed, holds_back

    async def start(self) -> None:
        cluster, key = self.cluster, self.key
        pool = objects.pool(key, nodeSelector={"arm": key}, preemption={"gracePeriod": f"{GRACE}s"})
        await cluster.create(pool, objects.workload(key, len(self.nodes), pool=key))
        overlay = cluster.plane.processes.folder / key
        overlay.mkdir()
        settings = {"gateway": {"models": {self.model: {"holdBack": self._holds_back}}}}
        (overlay / "gateway.yaml").write_text(json.dumps(settings))
        flags = "--kubeconfig", cluster.plane.kubeconfig_for("gpupoold"), "--config-dir", overlay
        self.gateway = cluster.daemon("gateway", *flags, "--listen", ANY_PORT)
        await asyncio.gather(self.gateway.start(), super().start())
        self._url = self.gateway.urls["gateway"]

    def url(self) -> str:
        return self._url

    async def moved(self) -> list[Figure]:
        name = "gpupoold_gateway_requests_total"
        return [
            Figure(f"{self.title}: requests {each}", await self.gateway.metric(name, outcome=each))
            for each in ("retried", "continued")
        ]

    async def replace_replica(self, node: str) -> None:
        """The operator does."""


def engine_for(pod) -> SimulatedEngine:
    kind = ExitsAtOnce if pod.metadata.name.startswith("sigterm") else SimulatedEngine
    return kind(
        NAME,
        aliases=[pod.metadata.annotations[MODEL]],
        tokens_per_second=TOKENS_PER_SECOND,
        stream_interval=TOKENS_PER_EVENT,
        reasoning_tokens=ENDLESS,
        answer_tokens=ENDLESS,
    )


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


def arms_for(cluster: Cluster, nodes: int, mixed: bool) -> tuple[Arm, Arm, Arm]:
    """The last must lose nothing."""
    if mixed:
        return (
            LendingArm("text", "Plain text", cluster, nodes),
            LendingArm("off", "holdBack off", cluster, nodes, is_mixed=True),
            LendingArm("held", "holdBack on", cluster, nodes, is_mixed=True, holds_back=True),
        )
    return (
        PlainArm("sigterm", "SIGTERM at once", cluster, nodes, finishes=False),
        PlainArm("finish", "Finish requests first", cluster, nodes, finishes=True),
        LendingArm("lend", "gpupoold", cluster, nodes),
    )


async def main(options: argparse.Namespace) -> None:
    trace = read_trace(options.trace, options.requests, options.seconds)
    async with ControlPlane(await find_binaries()) as plane, Cluster.on(plane) as cluster:
        await cluster.install()
        cluster.kubelets.engines = engine_for
        arms = quickest, slowest, ours = arms_for(cluster, options.nodes, options.mixed)
        flags = "--kubeconfig", plane.kubeconfig_for("gpupoold"), "--no-leader-elect"
        await asyncio.gather(cluster.daemon("run", *flags).start(), *(arm.start() for arm in arms))
        await asyncio.gather(*(replay(arm, trace, options.reclaims) for arm in arms))
        moved = [each for arm in arms if isinstance(arm, LendingArm) for each in await arm.moved()]

    p99 = {arm: percentile(arm.waits, 99) for arm in arms}
    lost = {arm: sum(arm.outcomes[outcome] for outcome in LOST) for arm in arms}
    figures = [
        Figure("Requests in each arm", ours.outcomes.total(), at_least=5000),
        Figure("Reclaims in each arm", len(ours.waits), at_least=50),
    ]
    for arm in arms:
        most = 0 if arm is ours or (options.mixed and arm is quickest) else None
        figures += [
            Figure(f"{arm.title}: requests failed, truncated or wrong", lost[arm], at_most=most),
            Figure(f"{arm.title}: tenant wait p50", percentile(arm.waits, 50), "s"),
            Figure(f"{arm.title}: tenant wait p99", p99[arm], "s"),
            Figure(f"{arm.title}: longest pause in a stream p99", percentile(arm.pauses, 99), "s"),
        ]
    figures += moved
    beyond = p99[ours] - p99[quickest]
    if options.mixed:
        figures.append(Figure("Tenant wait p99 beyond plain text's", beyond, "s", at_most=0))
    else:
        share = p99[ours] / p99[slowest]
        figures += [
            Figure("Tenant wait p99 over that of finishing first", share, at_most=0.2),
            Figure("Tenant wait p99 beyond SIGTERM's", beyond, "s", at_most=1.5),
        ]
    name = "gateway_reclaims_mixed" if options.mixed else "gateway_reclaims"
    report(
        name, figures, {arm.title: {"outcomes": arm.outcomes, "waits": arm.waits} for arm in arms}
    )
    with plot(name, columns=2) as (waits, losses):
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
    parser.add_argument("--seconds", type=float, default=400)
    parser.add_argument("--nodes", type=int, default=16, help="in each arm")
    parser.add_argument("--mixed", action="store_true", help="reasoning, tools and structure")
    configure_logs("error")
    uvloop.run(main(parser.parse_args()))
