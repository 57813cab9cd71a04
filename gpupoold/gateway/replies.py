"""An error as an HTTP response, with the headers that clients act on."""

import msgspec
from aiohttp import web

from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.protocols.routes import error_body

# OpenAI's clients would retry these. After a 502 that would crash six more engines.
_FINAL = (409, 502, 507)


def error_reply(request: web.Request, error: RequestError) -> web.Response:
    body = msgspec.json.encode(error_body(request.path, request.headers, error))
    response = web.Response(status=error.status, body=body, content_type="application/json")
    if error.retry_after:
        response.headers["Retry-After"] = str(error.retry_after)
    if error.status in _FINAL:
        response.headers["X-Should-Retry"] = "false"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
