"""A gateway in the test's own loop, told of its borrowers by the test, with engines on a leash."""

import asyncio
import math
import socket
from contextlib import AsyncExitStack

import attrs
import openai
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from gpupoold.api.records import Borrower, Shape
from gpupoold.api.schema.convert import structure
from gpupoold.gateway.service import Gateway
from gpupoold.gateway.settings import Settings
from gpupoold.net.serving import serving
from gpupoold.sandbox.engine import SimulatedEngine
from gpupoold.settings.address import Address
from tests.support import eventually

MODEL = "sandbox/chat"
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Tell me about the night."}]}
PLAIN = {"model": MODEL, "prompt": "Once upon a time"}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
ANSWER_TOKENS = 40
ANY_PORT = Address("127.0.0.1", 0)
# No test may depend on how fast the machine is, so only those about time shorten these.
PATIENT = {"stallTimeout": "10m", "replicaWait": "2m", "shutdownTimeout": "0s"}


class Leashed(SimulatedEngine):
    """Takes only as many steps as it is allowed. A prefill is one, and so is each token."""

    def __init__(self, model=MODEL, steps=math.inf, **options):
        options = {"answer_tokens": ANSWER_TOKENS, "tokens_per_second": math.inf, **options}
        super().__init__(model, **options)
        self.steps = steps
        self.taken = 0
        self.held = 0  # requests that wait for the next step
        self._allowed = asyncio.Event()

    def allow(self, steps=math.inf):
        self.steps = steps
        self._allowed.set()

    async def compute(self, until):
        await super().compute(until)
        while self.steps <= 0:
            self._allowed.clear()
            self.held += 1
            try:
                await self._allowed.wait()
            finally:
                self.held -= 1
        self.steps -= 1
        self.taken += 1


class Reading:
    """Reads a stream in the background, as the official client gives it."""

    def __init__(self, client, request):
        self.chunks = []
        self._task = asyncio.create_task(self._read(client, request))

    async def _read(self, client, request):
        api = client.chat.completions if "messages" in request else client.completions
        async with await api.create(**request, stream=True) as stream:
            async for chunk in stream:
                self.chunks.append(chunk.to_dict())

    def __await__(self):
        yield from self._task
        return self

    def hang_up(self):
        self._task.cancel()

    def _choices(self, index):
        return [c for chunk in self.chunks for c in chunk["choices"] if c["index"] == index]

    def joined(self, field, index=0):
        return "".join(c.get("delta", c).get(field) or "" for c in self._choices(index))

    @property
    def text(self):
        return self.joined("content") + self.joined("text")

    def endings(self, index=0):
        choices = self._choices(index)
        return [(c["finish_reason"], c.get("stop_reason")) for c in choices if c["finish_reason"]]

    def choice(self, index=0):
        """All of it that must be the same whether or not the stream was moved."""
        choices = self._choices(index)
        calls = [call for c in choices for call in c.get("delta", {}).get("tool_calls") or ()]
        logprobs = [each for c in choices for each in (c["logprobs"] or {}).get("content", ())]
        return {
            **{name: self.joined(name, index) for name in ("role", "reasoning", "content", "text")},
            "calls": [call["function"].get("name") for call in calls if call.get("id")],
            "arguments": "".join(call["function"].get("arguments") or "" for call in calls),
            "ids": [each for c in choices for each in c.get("token_ids") or ()],
            "logprobs": [each["token"] for each in logprobs],
            "endings": self.endings(index),
        }

    @property
    def whole(self):
        """Each choice, and the counts of tokens."""
        indexes = sorted({c["index"] for chunk in self.chunks for c in chunk["choices"]})
        prompts = [
            chunk["prompt_token_ids"] for chunk in self.chunks if chunk.get("prompt_token_ids")
        ]
        return [*map(self.choice, indexes)], self.usages, prompts, self.summary["identities"]

    @property
    def usages(self):
        return [chunk["usage"] for chunk in self.chunks if chunk.get("usage")]

    @property
    def summary(self):
        """All that must be the same whether or not the stream was moved."""
        counts = [
            {k: v for k, v in usage.items() if k.endswith("_tokens")} for usage in self.usages
        ]
        return {
            "text": self.text,
            "reasoning": self.joined("reasoning"),
            "role": self.joined("role"),
            "endings": self.endings(),
            "usage": counts,
            "identities": len({(chunk["id"], chunk["model"]) for chunk in self.chunks}),
        }


def client_of(url, key="unused"):
    http = openai.DefaultAsyncHttpxClient(verify=False)  # loading certificates takes most of a test
    return openai.AsyncOpenAI(
        base_url=url, api_key=key, max_retries=0, timeout=120, http_client=http
    )


def samples_of(metrics, name):
    families = text_string_to_metric_families(metrics.render().decode())
    return [s for family in families for s in family.samples if s.name == name]


def metric_of(metrics, name, **labels):
    return sum(s.value for s in samples_of(metrics, name) if labels.items() <= s.labels.items())


class Rig:
    def __init__(self, stack: AsyncExitStack, gateway: Gateway):
        self.gateway = gateway
        self._stack = stack
        self._borrowers = {}

    @classmethod
    async def start(cls, stack, keys_file=None, others=None, batch_url=None, **settings):
        """The gateway ends with `stack`, and so do its clients and engines unless with `others`."""
        settings = structure({**PATIENT, **settings}, Settings)
        rig = cls(others or stack, Gateway(settings, keys_file, batch_url=batch_url))
        rig.address = await stack.enter_async_context(rig.gateway.serving(ANY_PORT))
        rig.url = f"http://{rig.address}/v1"
        rig.client = await rig.client_with("unused")
        return rig

    async def client_with(self, key):
        return await self._stack.enter_async_context(client_of(self.url, key))

    async def engine(self, steps=math.inf, **options):
        """A ready borrower."""
        return await self.add(Leashed(steps=steps, **options))

    async def add(self, engine):
        # The port stays ours after a kill, or another test's server could answer on it.
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        engine.port = await engine.start(*holder.getsockname())
        self._stack.push_async_callback(engine.kill)
        self.lend(engine, engine.port, engine.model)
        return engine

    async def server(self, handler):
        """The port of an upstream that answers every request with `handler`."""
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        options = {"handler_cancellation": True, "shutdown_timeout": 0.01}
        bound = await self._stack.enter_async_context(serving(app, ANY_PORT, "test", **options))
        return bound.port

    def lend(self, engine, port, model=MODEL):
        name = f"borrower-{port}"
        self._borrowers[engine] = Borrower(
            *(name, name, "pool", "pool", "chat", model, "", 0, "node", "gpu", Shape({}), 0, 30),
            address=f"127.0.0.1:{port}",
            ready=True,
        )
        self.gateway.router.borrower_changed(None, self._borrowers[engine])

    def borrower(self, engine):
        return self._borrowers[engine]

    def change(self, engine, **fields):
        old = self._borrowers[engine]
        self._borrowers[engine] = attrs.evolve(old, **fields)
        self.gateway.router.borrower_changed(old, self._borrowers[engine])

    def drain(self, engine):
        self.change(engine, deleting=True)

    def remove(self, engine):
        self.gateway.router.borrower_changed(self._borrowers.pop(engine), None)

    def stream(self, request=CHAT, **fields):
        return Reading(self.client, {**request, **fields})

    async def held_stream(self, engine, request=CHAT, **fields):
        """A stream that has begun on `engine`, and gone as far as that is allowed to."""
        reading = self.stream(request, **fields)
        await eventually(lambda: engine.held and reading.chunks)
        return reading

    def samples(self, name):
        return samples_of(self.gateway.metrics, name)

    def metric(self, name, **labels):
        return metric_of(self.gateway.metrics, name, **labels)

    async def counted(self, **expected):
        """Waits until exactly these outcomes have been counted."""

        def outcomes():
            name = "gpupoold_gateway_requests_total"
            seen = {s.labels["outcome"] for s in self.samples(name) if s.value}
            return {outcome: self.metric(name, outcome=outcome) for outcome in seen}

        await eventually(outcomes, expected)


async def uncut(request=CHAT, fields=None, **options):
    """The stream as one engine gives it, with no gateway."""
    engine = Leashed(**options)
    port = await engine.start("127.0.0.1", 0)
    try:
        async with client_of(f"http://127.0.0.1:{port}/v1") as client:
            return await Reading(client, {**request, **(fields or {})})
    finally:
        await engine.kill()
