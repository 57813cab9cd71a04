"""The HTTP routes of the API, and the handler that every inference request goes through."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpupoold.gateway.auth.authenticator import Authenticator
from gpupoold.gateway.call import Call
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.limits import Limit, Share
from gpupoold.gateway.metrics import UNKNOWN_MODEL, GatewayMetrics, Outcome
from gpupoold.gateway.pacer import READ
from gpupoold.gateway.protocols.base import ApiProtocol
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.protocols.routes import PROTOCOLS
from gpupoold.gateway.proxy.exchange import Exchange, ProxyContext
from gpupoold.gateway.proxy.monitor import StallMonitor
from gpupoold.net.body import BodyTooLarge, read_capped

_ROUTES = {protocol.path: protocol for protocol in PROTOCOLS}
_POLL = 0.02


class Server:
    def __init__(
        self,
        context: ProxyContext,
        auth: Authenticator,
        metrics: GatewayMetrics,
        synced: Callable[[], bool],
    ) -> None:
        self.monitor = StallMonitor(context)
        self._context = context
        self._settings = context.settings
        self._catalog = context.router.catalog
        self._auth = auth
        self._metrics = metrics
        self._synced = synced
        self._in_flight = Limit(self._settings.max_requests, "requests in flight")
        self._uploads = 0
        self.app = web.Application(middlewares=[_error_replies])
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/v1/models/{model:.+}", self._model)
        for path, protocol in _ROUTES.items():
            self.app.router.add_post(path, partial(self._serve, protocol))
        self.app.on_shutdown.append(self._finish_requests)
        self.app.on_cleanup.append(self._close_workers)
        metrics.gauge(
            "gpupoold_gateway_requests_in_flight",
            "Requests that have not ended, those that wait for a replica included.",
            lambda: [(self._in_flight.used, {})],
        )

    async def finish_uploads(self) -> None:
        """Await this before stopping the server, which reads nothing more once it stops."""
        await _until(lambda: not self._uploads, min(5, self._settings.shutdown_timeout))

    async def _finish_requests(self, _: web.Application) -> None:
        await _until(lambda: not self._in_flight.used, self._settings.shutdown_timeout)
        self.monitor.abort_all()

    async def _close_workers(self, _: web.Application) -> None:
        await self._context.body_worker.close()
        await self._context.event_worker.close()

    async def _models(self, http: web.Request) -> web.Response:
        await self._auth.identify(http.headers)
        listed = await self._catalog.describe(self._catalog.models(), self._context.session)
        return web.json_response({"object": "list", "data": listed})

    async def _model(self, http: web.Request) -> web.Response:
        await self._auth.identify(http.headers)
        if not self._catalog.knows(model := http.match_info["model"]):
            raise _unknown()
        [card] = await self._catalog.describe([model], self._context.session)
        return web.json_response(card)

    async def _serve(self, protocol: ApiProtocol, http: web.Request) -> web.StreamResponse:
        arrived, metrics = time.monotonic(), self._metrics
        label, outcome = UNKNOWN_MODEL, Outcome.CANCELLED
        try:
            with self._in_flight.hold(1), self._context.buffered.hold() as memory:
                key = await self._auth.identify(http.headers)
                request = await self._parse(protocol, http, await self._read(http, memory))
                memory.resize(request.body.size)  # encoding it again can make it longer
                if self._catalog.knows(request.model):
                    label = request.model
                elif self._synced() and self._catalog.models():  # or it may yet turn up
                    raise _unknown()
                exchange = Exchange(self._context, request, http, memory, Call())
                client = exchange.downstream
                try:
                    with self.monitor.watching(exchange), self._catalog.requested(request.model):
                        outcome = await exchange.run()
                    await client.finish()
                finally:
                    if client.first_byte_at is not None:
                        label = request.model  # it was served, so it exists
                        metrics.count_tokens(key, label, *exchange.tokens)
                        if request.stream:
                            waited = client.first_byte_at - arrived
                            metrics.first_token.record(waited, {"model": label})
                return client.response
        except ConnectionError:
            return web.Response(status=499)  # the client has gone
        except RequestError as error:
            outcome = Outcome.FAILED if error.status == 502 else Outcome.REFUSED
            if error.status == 503:
                metrics.unavailable.add(1, {"model": label, "code": error.code})
            raise
        finally:
            metrics.requests.add(1, {"model": label, "outcome": outcome.value})

    async def _parse(
        self, protocol: ApiProtocol, http: web.Request, data: bytes
    ) -> InferenceRequest:
        parse = partial(
            protocol.parse,
            allow_remote_media=self._settings.allow_remote_media,
            content_type=http.headers.get("Content-Type", ""),
        )
        return await self._context.body_worker.run(protocol.cost_of_parsing(data), parse, data)

    async def _read(self, http: web.Request, memory: Share) -> bytes:
        async def received(size: int) -> None:
            memory.add(size)
            # The last read pays for counting the values.
            await self._context.pacer.admit(size // 128 if http.content.at_eof() else READ)

        limit = self._settings.max_body_size
        self._uploads += 1
        try:
            async with asyncio.timeout(self._settings.client_timeout):
                return await read_capped(http.content, limit, http.content_length, received)
        except BodyTooLarge:
            message = f"The body is larger than {limit} bytes."
            raise RequestError(413, "request_too_large", message) from None
        except TimeoutError:
            raise RequestError(408, "request_timeout", "The body did not arrive in time.") from None
        except (web.RequestPayloadError, aiohttp.http.HttpProcessingError):
            raise RequestError(400, "invalid_request", "The body cannot be decoded.") from None
        finally:
            self._uploads -= 1


def _unknown() -> RequestError:
    message = "That model does not exist. /v1/models lists those that do."
    return RequestError(404, "model_not_found", message, "model")


@web.middleware
async def _error_replies(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as cause:
        routes = "".join(f"POST {path}, " for path in _ROUTES)
        message = f"The routes are {routes}GET /v1/models."
        return _error_reply(request, RequestError(cause.status, "unknown_url", message))
    except RequestError as error:  # kept past this block, it would hold the body in a cycle
        return _error_reply(request, error)


def _error_reply(request: web.Request, error: RequestError) -> web.Response:
    body = msgspec.json.encode(_ROUTES.get(request.path, ApiProtocol).error_body(error))
    response = web.Response(status=error.status, body=body, content_type="application/json")
    if error.retry_after:
        response.headers["Retry-After"] = str(error.retry_after)
    if error.status == 502:  # OpenAI's clients would retry it, and so crash six more engines
        response.headers["X-Should-Retry"] = "false"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while not condition():  # noqa: ASYNC110  (only while shutting down)
                await asyncio.sleep(_POLL)
