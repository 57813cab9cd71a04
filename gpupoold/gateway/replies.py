"""An error as an HTTP response, with the headers that clients act on."""

import asyncio
from contextlib import suppress

import msgspec
from aiohttp import web

from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.protocols.routes import error_body
from gpupoold.net.client import FAILURES

# OpenAI's clients would retry these. After a 502 that would crash six more engines.
_FINAL = (409, 502, 507)
_REST_OF_AN_UPLOAD = 60.0  # seconds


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


async def end_after_upload(request: web.Request, response: web.StreamResponse) -> None:
    """Sends an early answer and drops the rest of the body, before which some clients read none."""
    if not (request.content.is_eof() or "Content-Encoding" in request.headers):
        response.force_close()
        with suppress(*FAILURES, web.RequestPayloadError):
            await response.prepare(request)
            await response.write_eof()
            async with asyncio.timeout(_REST_OF_AN_UPLOAD):
                while await request.content.readany():
                    pass
