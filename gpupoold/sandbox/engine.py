"""A simulated vLLM server: its routes, its pace, and the way it ends."""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpupoold.api import Json
from gpupoold.sandbox.engine_model import Token, count_tokens
from gpupoold.sandbox.engine_reply import Reply

_EMBEDDING_SIZE = 8
_PREFILL_RATE = 20_000  # tokens a second


class SimulatedEngine:
    """Serves `model` in this event loop. Each request runs at the full rate, whatever the load.

    A chat's answer ends by itself after `answer_tokens`, unless the request sets `ignore_eos`.
    """

    def __init__(
        self,
        model: str,
        *,
        tokens_per_second: float = 50,
        answer_tokens: int = 200,
        reasoning_tokens: int = 0,
        stream_interval: int = 1,
        shutdown_timeout: float = 0,
    ) -> None:
        self.model = model
        self.tokens_per_second = tokens_per_second
        self._lengths = reasoning_tokens, answer_tokens
        self._stream_interval = stream_interval  # tokens in each event, as vLLM's flag
        self._shutdown_timeout = shutdown_timeout
        self._requests = Counter[str]()  # "waiting" until the first token, then "running"
        self._tokens = Counter[str]()
        self._terminating = False
        self._silent = False
        self._exited = asyncio.Event()
        self._listener: asyncio.Server | None = None
        app = web.Application(client_max_size=2**26, middlewares=[self._check_request])
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/embeddings", self._embed)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True)

    @property
    def in_flight(self) -> int:
        return self._requests.total()

    async def start(self, host: str, port: int) -> int:
        """Returns the port that it listens on."""
        await self._runner.setup()
        assert self._runner.server
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(self._runner.server, host, port, backlog=2048)
        if self._silent:  # it was ended while it started
            self._listener.close()
        return int(self._listener.sockets[0].getsockname()[1]) if self._listener.sockets else port

    def sigterm(self) -> None:
        """Requests go silent after the shutdown timeout. It exits once their clients hang up."""
        self._terminating = True
        if self._shutdown_timeout:
            asyncio.get_running_loop().call_later(self._shutdown_timeout, self._go_silent)
        else:
            self._go_silent()
        self._exit_if_done()

    async def kill(self) -> None:
        self._exit()
        await asyncio.sleep(0)  # lets the connections close

    async def exited(self) -> None:
        await self._exited.wait()

    async def compute(self, until: float) -> None:
        """One step of the model, which ends at the loop's time `until`."""
        await asyncio.sleep(until - asyncio.get_running_loop().time())
        if self._silent:
            await asyncio.Future()

    def _go_silent(self) -> None:
        self._silent = True
        if self._listener:
            self._listener.close()
        if self._runner.server:
            self._runner.server.pre_shutdown()

    def _exit_if_done(self) -> None:
        if self._terminating and not self.in_flight:
            # The last reply must be written first.
            asyncio.get_running_loop().call_soon(self._exit)

    def _exit(self) -> None:
        self._go_silent()
        for connection in self._runner.server.connections if self._runner.server else ():
            connection.force_close()
        self._exited.set()

    @contextmanager
    def _counted(self, state: str) -> Iterator[None]:
        self._requests[state] += 1
        try:
            yield
        finally:
            self._requests[state] -= 1

    @web.middleware
    async def _check_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST":
            return await handler(request)
        if self._terminating:
            return _error(500, "the engine is shutting down")
        try:
            if (model := (await request.json())["model"]) != self.model:
                return _error(404, f"The model `{model}` does not exist.")
            return await handler(request)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            return _error(400, str(error))
        finally:
            self._exit_if_done()

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        reply = Reply(body, "chat" in request.path, *self._lengths)
        if not body.get("stream"):
            tokens = [token async for step in self._generate(reply) for token in step]
            return web.json_response(reply.whole(tokens))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            events = reply.opening()
            async with aclosing(self._generate(reply)) as steps:
                async for step in steps:
                    events += [reply.event(*token) for token in step]
                    await response.write(_frames(events))
                    events = []
            await response.write_eof(_frames(reply.closing()) + b"data: [DONE]\n\n")
        return response

    async def _generate(self, reply: Reply) -> AsyncGenerator[list[tuple[int, Token]], None]:
        due = await self._prefill(reply.prompt_tokens)
        with self._counted("running"):
            for step in reply.steps(self._stream_interval):
                await self.compute(due)
                due += self._stream_interval / self.tokens_per_second
                self._tokens["generation"] += sum(token.count for _, token in step)
                yield step

    async def _prefill(self, tokens: int) -> float:
        due = asyncio.get_running_loop().time() + tokens / _PREFILL_RATE
        with self._counted("waiting"):
            await self.compute(due)
        self._tokens["prompt"] += tokens
        return due

    async def _embed(self, request: web.Request) -> web.Response:
        given = (await request.json())["input"]
        texts = [given] if isinstance(given, str) else given
        tokens = sum(map(count_tokens, texts))
        await self._prefill(tokens)
        data = [
            {"object": "embedding", "index": index, "embedding": _embedding(text)}
            for index, text in enumerate(texts)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        reply = {"object": "list", "model": self.model, "data": data, "usage": usage}
        return web.json_response(reply)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self.model, "object": "model"}
        return web.json_response({"object": "list", "data": [model]})

    async def _metrics(self, _: web.Request) -> web.Response:
        samples = [
            *((f"num_requests_{s}", "gauge", self._requests[s]) for s in ("running", "waiting")),
            *((f"{k}_tokens_total", "counter", self._tokens[k]) for k in ("prompt", "generation")),
        ]
        labels = f'{{engine="0",model_name="{self.model}"}}'
        lines = (f"# TYPE vllm:{n} {kind}\nvllm:{n}{labels} {v:.1f}\n" for n, kind, v in samples)
        return web.Response(text="".join(lines))


def _embedding(text: str) -> list[float]:
    numbers = random.Random(text)
    return [numbers.uniform(-1, 1) for _ in range(_EMBEDDING_SIZE)]


def _frames(events: list[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(event) for event in events)


def _error(status: int, message: str) -> web.Response:
    error = {"message": message, "type": "Error", "param": None, "code": status}
    return web.json_response({"error": error}, status=status)
