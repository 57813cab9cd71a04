"""What every route has: a request id, CORS, errors in the API's shape, and a line in the log."""

import time
from collections.abc import Collection

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from gpupoold.gateway.call import Call
from gpupoold.gateway.cors import cors_headers, is_preflight
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.ids import new_call
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.protocols.routes import PROTOCOLS
from gpupoold.gateway.replies import error_reply

log = structlog.get_logger(__name__)

CALL = web.RequestKey("call", Call)
HEALTH_ROUTES = ("/health", "/healthz")
CLIENT_GONE = 499  # as nginx logs it


def around_requests(
    cors_origins: Collection[str], metrics: GatewayMetrics, has_batches: bool
) -> Middleware:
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
                routes += "those under /v1/files and /v1/batches, " * has_batches
                message = f"The routes are {routes}GET /v1/models."
                raise RequestError(cause.status, "unknown_url", message) from None
            status = response.status
        except RequestError as error:  # kept past this block, it would hold the body in a cycle
            status, code, response = error.status, error.code, error_reply(request, error)
            if status < 500 and not call.deferred:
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
        "batch": bool(call.backlog) or None,
        "moves": call.moves,
        "first_byte_seconds": call.first_byte_after and round(call.first_byte_after, 4),
        "seconds": round(time.monotonic() - call.arrived, 4),
    }
    write = log.debug if call.deferred else log.info
    write("request", **{name: value for name, value in fields.items() if value is not None})
