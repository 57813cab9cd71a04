"""The HTTP routes of the API, and the handler that every inference request goes through."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from gpupoold.gateway.auth.authenticator import Authenticator, Caller
from gpupoold.gateway.call import BATCH_HEADER, Call
from gpupoold.gateway.errors import RequestError, invalid, no_spare_capacity
from gpupoold.gateway.limits import Limit, Share
from gpupoold.gateway.metrics import DEFERRED, GatewayMetrics, Outcome
from gpupoold.gateway.middleware import CALL, CLIENT_GONE, HEALTH_ROUTES, around_requests
from gpupoold.gateway.pacer import READ
from gpupoold.gateway.protocols.base import ApiProtocol
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.protocols.routes import PROTOCOLS
from gpupoold.gateway.proxy import batch_api
from gpupoold.gateway.proxy.batch import BatchExchange
from gpupoold.gateway.proxy.exchange import Exchange, ProxyContext
from gpupoold.gateway.proxy.monitor import StallMonitor
from gpupoold.gateway.replies import end_after_upload
from gpupoold.gateway.request_body import read_request
from gpupoold.gateway.teams.account import RateLimited
from gpupoold.gateway.teams.admission import Teams
from gpupoold.gateway.teams.membership import Member

_POLL = 0.02


class Server:
    def __init__(
        self,
        context: ProxyContext,
        auth: Authenticator,
        teams: Teams,
        metrics: GatewayMetrics,
        synced: Callable[[], bool],
        batch_url: str | None,
    ) -> None:
        self.monitor = StallMonitor(context)
        self._context = context
        self._settings = context.settings
        self._catalog = context.router.catalog
        self._auth = auth
        self._teams = teams
        self._metrics = metrics
        self._synced = synced
        self._in_flight = Limit(self._settings.max_requests, "requests in flight")
        self._uploads = 0
        self._stopping = False
        middleware = around_requests(self._settings.cors_origins, metrics, bool(batch_url))
        self.app = web.Application(middlewares=[middleware])
        for path in HEALTH_ROUTES:
            self.app.router.add_get(path, self._health)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/v1/models/{model:.+}", self._model)
        for protocol in PROTOCOLS:
            self.app.router.add_post(protocol.path, partial(self._serve, protocol))
        if batch_url:
            for method, path in batch_api.ROUTES:
                self.app.router.add_route(method, path, partial(self._pass_through, batch_url))
        self.app.on_shutdown.append(self._finish_requests)
        self.app.on_cleanup.append(self._close_workers)
        metrics.gauge(
            "gpupoold_gateway_requests_in_flight",
            "Requests that have not ended, those that wait for a replica included.",
            lambda: [(self._in_flight.used, {})],
        )

    async def finish_uploads(self) -> None:
        """Await this before stopping the server, which reads nothing more once it stops."""
        self._stopping = True
        await _until(lambda: not self._uploads, min(5, self._settings.shutdown_timeout))

    async def _finish_requests(self, _: web.Application) -> None:
        await _until(lambda: not self._in_flight.used, self._settings.shutdown_timeout)
        self.monitor.abort_all()

    async def _close_workers(self, _: web.Application) -> None:
        await self._context.body_worker.close()
        await self._context.event_worker.close()

    async def _health(self, _: web.Request) -> web.Response:
        """Says nothing of models, or one without a replica would take the others out of service."""
        problem = "stopping" if self._stopping else None if self._synced() else "starting"
        return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")

    async def _identify(self, http: web.Request) -> tuple[Caller, Member]:
        caller, call = await self._auth.identify(http.headers), http[CALL]
        member = self._teams.member(caller)
        call.team, call.team_name = member.account, member.name
        if member.account:
            call.team_label = member.label
        return caller, member

    async def _models(self, http: web.Request) -> web.Response:
        _, member = await self._identify(http)
        if BATCH_HEADER in http.headers and self._may_turn_up():  # or a good file would be refused
            raise RequestError(503, "no_replica", "No model is known yet.", retry_after=5)
        listed = self._catalog.describe(list(filter(member.may_use, self._catalog.models())))
        return web.json_response({"object": "list", "data": listed})

    async def _model(self, http: web.Request) -> web.Response:
        _, member = await self._identify(http)
        self._check_model(model := http.match_info["model"], member, http[CALL], waits=False)
        [card] = self._catalog.describe([model])
        return web.json_response(card)

    def _check_model(self, model: str, member: Member, call: Call, waits: bool) -> None:
        """Another team's model gets the very answer of one that does not exist."""
        if known := self._catalog.knows(model):
            call.model = model
        if not (member.may_use(model) and (known or (waits and self._may_turn_up()))):
            call.refusal = "model_not_allowed" if known else ""
            message = "That model does not exist. /v1/models lists those that do."
            raise RequestError(404, "model_not_found", message, "model")

    def _may_turn_up(self) -> bool:
        """Whether there may be models that we have not heard of yet."""
        return not (self._synced() and (self._catalog.informed or self._catalog.models()))

    async def _pass_through(self, url: str, http: web.Request) -> web.StreamResponse:
        await self._identify(http)
        call, session, timeout = http[CALL], self._context.session, self._settings.client_timeout
        with self._in_flight.hold(1, call.team):
            reply = await batch_api.pass_through(http, url, session, call.response_headers, timeout)
            await end_after_upload(http, reply)
            return reply

    async def _serve(self, protocol: ApiProtocol, http: web.Request) -> web.StreamResponse:
        call, metrics = http[CALL], self._metrics
        call.outcome = Outcome.CANCELLED
        try:
            caller, member = await self._identify(http)
            call.backlog = _backlog(http, caller)
            if call.backlog and (
                self._in_flight.is_half_used or self._context.buffered.is_half_used
            ):
                raise no_spare_capacity()
            with (
                self._in_flight.hold(1, call.team),
                self._context.buffered.hold(0, call.team) as memory,
            ):
                request = await self._parse(protocol, http, await self._read(http, memory))
                memory.resize(request.body.size)  # encoding it again can make it longer
                self._check_model(request.model, member, call, waits=not call.backlog)
                if call.backlog and request.stream:
                    raise invalid("stream", "must be false in a batch")
                async with self._teams.admitted(member, request, call) as place:
                    kind = BatchExchange if call.backlog else Exchange
                    exchange = kind(self._context, request, http, memory, call)
                    if place:
                        place.begun = partial(getattr, exchange.downstream, "first_byte_at")
                    await self._run(exchange, caller, call)
                await exchange.downstream.finish()
                return exchange.downstream.response
        except ConnectionError:
            return web.Response(status=CLIENT_GONE)
        except RequestError as error:
            call.outcome = Outcome.FAILED if error.status == 502 else Outcome.REFUSED
            if isinstance(error, RateLimited):
                call.refusal = error.reason
            call.deferred = bool(call.backlog) and error.status in (429, 503)
            if error.status == 503 and not call.deferred:
                metrics.unavailable.add(1, {"model": call.model, "code": error.code})
            raise
        finally:
            self._count(call, call.outcome.value)

    def _count(self, call: Call, outcome: str) -> None:
        """Batch work is counted apart, or alerts would take its waits for an outage."""
        metrics = self._metrics
        requests = metrics.batch_requests if call.backlog else metrics.requests
        requests.add(1, {"model": call.model, "outcome": DEFERRED if call.deferred else outcome})
        if call.team and not call.deferred:
            metrics.team_requests.add(1, {"team": call.team_label, "outcome": outcome})

    async def _run(self, exchange: Exchange, caller: Caller, call: Call) -> None:
        request, client = exchange.request, exchange.downstream
        demand = (
            self._context.router.backlogs.reported(request.model, call.backlog)
            if call.backlog
            else self._catalog.requested(request.model)
        )
        try:
            with self.monitor.watching(exchange), demand:
                call.outcome = await exchange.run()
        finally:
            call.tokens = exchange.tokens
            if client.first_byte_at is not None:
                call.model = request.model  # it was served, so it exists
                call.first_byte_after = client.first_byte_at - call.arrived
                if request.stream:
                    self._metrics.first_token.record(call.first_byte_after, {"model": call.model})
            self._metrics.count_tokens(caller.name, call.model, *call.tokens)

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

        settings = self._settings
        self._uploads += 1
        try:
            return await read_request(
                http, settings.max_body_size, settings.client_timeout, received
            )
        finally:
            self._uploads -= 1


def _backlog(http: web.Request, caller: Caller) -> int:
    """What the batch service sends is batch work, even if a proxy has dropped the header."""
    if (text := http.headers.get(BATCH_HEADER)) is None:
        return int(caller.by_batch_service)
    if not re.fullmatch("[1-9][0-9]{0,11}", text):
        raise invalid(BATCH_HEADER, "must be the number of requests that are left")
    return int(text)


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while not condition():  # noqa: ASYNC110  (only while shutting down)
                await asyncio.sleep(_POLL)
