"""A simulated vLLM server: its routes, its pace, and the way it ends.

The tests in tests/contract hold it and the real one to the same behaviour.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpupoold.api import Json
from gpupoold.engines.vllm import VLLM
from gpupoold.sandbox.engine_model import Token, detokenize
from gpupoold.sandbox.engine_reply import MAX_MODEL_LEN, Reply
from gpupoold.sandbox.engine_tasks import TASKS, Task, tokenize

_PREFILL_RATE = 20_000  # tokens a second
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}

_KV_CACHE_REQUESTS = 64  # that fill it, whatever their lengths
_CACHE_CONFIG = 'vllm:cache_config_info{engine="0",kv_cache_max_concurrency="8.0"} 1.0\n'


class _Stopped(Exception):
    """SIGTERM has ended the model's process."""


class SimulatedEngine:
    """Serves `model` in this event loop. Each request runs at the full rate, whatever the load.

    A chat's answer ends by itself after `answer_tokens`, unless the request sets `ignore_eos`.
    It answers to `aliases` as `model`, and to LoRA `adapters` by their own names.
    """

    def __init__(
        self,
        model: str,
        *,
        aliases: Sequence[str] = (),
        adapters: Sequence[str] = (),
        health_path: str = VLLM.health_path,
        load_gauges: Sequence[str] = VLLM.load_gauges,
        tokens_per_second: float = 50,
        answer_tokens: int = 200,
        reasoning_tokens: int = 0,
        stream_interval: int = 1,
        shutdown_timeout: float = 0,
    ) -> None:
        self.model = model
        self._names = dict.fromkeys((model, *aliases), model) | {each: each for each in adapters}
        self._load_gauges = load_gauges
        self.tokens_per_second = tokens_per_second
        self._lengths = reasoning_tokens, answer_tokens
        self._stream_interval = stream_interval  # tokens in each event, as vLLM's flag
        self._shutdown_timeout = shutdown_timeout
        self._requests = Counter[str]()  # "waiting" until the first token, then "running"
        self._gauges = 0, 0  # those two counts, as they were after the last step
        self._tokens = Counter[str]()
        self._handling = 0
        self._terminating = False
        self._stopped = False
        self._silent = False
        self._exited = asyncio.Event()
        self._listener: asyncio.Server | None = None
        app = web.Application(client_max_size=2**26, middlewares=[self._check_request])
        app.router.add_get(health_path, self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        for path, task in TASKS.items():
            app.router.add_post(path, partial(self._in_one_step, task))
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
        if self._stopped:  # it was ended while it started
            self._listener.close()
        return int(self._listener.sockets[0].getsockname()[1]) if self._listener.sockets else port

    def sigterm(self, silently: bool = False) -> None:
        """Requests fail after the shutdown timeout, and it exits once it has none.

        By a race in vLLM they can fail `silently`, and then last until their clients hang up.
        """
        self._terminating = True
        self._silent |= silently
        if self._shutdown_timeout:
            asyncio.get_running_loop().call_later(self._shutdown_timeout, self._stop)
        else:
            self._stop()
        self._exit_if_done()

    async def kill(self) -> None:
        self._exit()
        await asyncio.sleep(0)  # lets the connections close

    async def exited(self) -> None:
        await self._exited.wait()

    async def compute(self, until: float) -> None:
        """One step of the model, which ends at the loop's time `until`."""
        await asyncio.sleep(until - asyncio.get_running_loop().time())

    async def _step(self, until: float) -> None:
        await self.compute(until)
        if self._stopped:
            if self._silent:
                await asyncio.Future()
            raise _Stopped
        self._update_gauges()

    def _update_gauges(self) -> None:
        self._gauges = self._requests["running"], self._requests["waiting"]

    def _stop(self) -> None:
        self._stopped = True
        if self._listener:
            self._listener.close()
        if self._runner.server:
            self._runner.server.pre_shutdown()

    def _exit_if_done(self) -> None:
        if self._terminating and not self._handling:
            # The last reply must be written first.
            asyncio.get_running_loop().call_soon(self._exit)

    def _exit(self) -> None:
        self._silent = True
        self._stop()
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
            self._update_gauges()

    @web.middleware
    async def _check_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._exited.is_set():  # its connection was accepted just before the exit
            request.protocol.force_close()
            return web.Response(status=500)
        if isinstance(request.match_info.http_exception, web.HTTPNotFound):
            return _json({"detail": "Not Found"}, 404)
        if request.method != "POST":
            return await handler(request)
        if self._terminating:
            return _json(_SHUTTING_DOWN, 500)
        self._handling += 1
        try:
            if (model := (await _body_of(request)).get("model") or self.model) not in self._names:
                return _json(_error(404, f"The model `{model}` does not exist.", "model"), 404)
            return await handler(request)
        except _Stopped:
            return _json(_SHUTTING_DOWN, 500)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            return _json(_error(400, str(error), getattr(error, "param", None)), 400)
        finally:
            self._handling -= 1
            self._exit_if_done()

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        reply = Reply(body, self._name_in(body), "chat" in request.path, *self._lengths)
        if not body.get("stream"):
            tokens = [token async for step in self._generate(reply) for token in step]
            return _json(reply.whole(tokens))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        with suppress(ConnectionError):
            await response.prepare(request)
            events = reply.opening()
            try:
                async with aclosing(self._generate(reply)) as steps:
                    async for step in steps:
                        if events := events + reply.events(step):
                            await response.write(_frames(events))
                        events = []
                events = reply.closing()
            except _Stopped:
                events = [_SHUTTING_DOWN]
            await response.write_eof(_frames(events) + b"data: [DONE]\n\n")
        return response

    def _name_in(self, body: Json) -> str:
        return self._names[body.get("model") or self.model]

    async def _generate(self, reply: Reply) -> AsyncGenerator[list[tuple[int, Token]], None]:
        due = await self._prefill(reply.prompt_tokens)
        with self._counted("running"):
            for step in reply.steps(self._stream_interval):
                await self._step(due)
                due += self._stream_interval / self.tokens_per_second
                self._tokens["generation"] += sum(token.count for _, token in step)
                yield step

    async def _prefill(self, tokens: int) -> float:
        due = asyncio.get_running_loop().time() + tokens / _PREFILL_RATE
        with self._counted("waiting"):
            await self._step(due)
        self._tokens["prompt"] += tokens
        return due

    async def _in_one_step(self, task: Task, request: web.Request) -> web.Response:
        body = await _body_of(request)
        tokens, reply = task(body, self._name_in(body))
        await self._prefill(tokens)
        return _json(reply)

    async def _tokenize(self, request: web.Request) -> web.Response:
        return _json(tokenize(await request.json()))

    async def _detokenize(self, request: web.Request) -> web.Response:
        return _json({"prompt": detokenize((await request.json())["tokens"])})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, _: web.Request) -> web.Response:
        card = {"object": "model", "created": int(time.time()), "owned_by": "vllm"}
        base = {"parent": None, "max_model_len": MAX_MODEL_LEN}
        adapter = {"parent": self.model, "max_model_len": None}
        data = [
            {"id": name, **card, **(base if served == self.model else adapter)}
            for name, served in self._names.items()
        ]
        return _json({"object": "list", "data": data})

    async def _metrics(self, _: web.Request) -> web.Response:
        counts = self._gauges if len(self._load_gauges) > 1 else (sum(self._gauges),)
        samples = [
            *((name, "gauge", n) for name, n in zip(self._load_gauges, counts, strict=False)),
            (VLLM.kv_cache_gauge, "gauge", min(1, self._gauges[0] / _KV_CACHE_REQUESTS)),
            *(
                (f"vllm:{k}_tokens_total", "counter", self._tokens[k])
                for k in ("prompt", "generation")
            ),
        ]
        labels = f'{{engine="0",model_name="{self.model}"}}'
        lines = (f"# TYPE {n} {kind}\n{n}{labels} {float(v)}\n" for n, kind, v in samples)
        return web.Response(text="".join(lines) + _CACHE_CONFIG)


async def _body_of(request: web.Request) -> Json:
    is_form = request.path == "/v1/audio/transcriptions"
    return dict(await request.post() if is_form else await request.json())


def _frames(events: list[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(event) for event in events)


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


def _error(status: int, message: str, param: str | None = None) -> Json:
    error = {"message": message, "type": _ERROR_TYPES[status], "param": param, "code": status}
    return {"error": error}


_SHUTTING_DOWN = _error(500, "The engine is shutting down.")
