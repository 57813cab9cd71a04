"""What every route has: a request id, CORS, errors in the API's shape, and a line in the log."""

import time
from collections.abc import Collection

import msgspec
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from gpupoold.gateway.call import Call
from gpupoold.gateway.cors import cors_headers, is_preflight
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.ids import new_call
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.protocols.routes import PROTOCOLS, error_body

log = structlog.get_logger(__name__)

CALL = web.RequestKey("call", Call)
HEALTH_ROUTES = ("/health", "/healthz")
CLIENT_GONE = 499  # as nginx logs it


def around_requests(cors_origins: Collection[str], metrics: GatewayMetrics) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        call = request[CALL] = new_call(request.headers)
        if cors_origins:
            call.response_headers |= cors_headers(cors_origins, request.method, request.headers)
            if is_preflight(request.method, request.headers):
                return web.Response(status=204, headers=call.response_headers)
        status, code = CLIENT_GONE, None
        try:
            try:
                response = await handler(request)
            except web.HTTPClientError as cause:
                routes = "".join(f"POST {protocol.path}, " for protocol in PROTOCOLS)
                message = f"The routes are {routes}GET /v1/models."
                raise RequestError(cause.status, "unknown_url", message) from None
            status = response.status
        except RequestError as error:  # kept past this block, it would hold the body in a cycle
            status, code, response = error.status, error.code, _error_reply(request, error)
            if status < 500:
                metrics.count_refusal(call.team_label, call.refusal or code)
        except Exception:
            status = 500
            raise
        finally:
            if request.path not in HEALTH_ROUTES:
                _log(request, call, status, code)
        if not response.prepared:
            response.headers.update(call.response_headers)
        return response

    return middleware


def _error_reply(request: web.Request, error: RequestError) -> web.Response:
    body = msgspec.json.encode(error_body(request.path, request.headers, error))
    response = web.Response(status=error.status, body=body, content_type="application/json")
    if error.retry_after:
        response.headers["Retry-After"] = str(error.retry_after)
    if error.status == 502:  # OpenAI's clients would retry it, and so crash six more engines
        response.headers["X-Should-Retry"] = "false"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _log(request: web.Request, call: Call, status: int, code: str | None) -> None:
    """A path or a model that we do not know is the client's own text, and is left out."""
    resource = request.match_info.route.resource
    fields = {
        "request_id": call.id,
        "trace_id": call.trace_id,
        "route": resource.canonical if resource else None,
        "team": call.team_name,
        "model": call.model,
        "status": status,
        "code": code,
        "reason": call.refusal or None,
        "outcome": call.outcome,
        "prompt_tokens": call.tokens[0],
        "completion_tokens": call.tokens[1],
        "moves": call.moves,
        "first_byte_seconds": call.first_byte_after and round(call.first_byte_after, 4),
        "seconds": round(time.monotonic() - call.arrived, 4),
    }
    log.info("request", **{name: value for name, value in fields.items() if value is not None})
