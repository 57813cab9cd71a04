"""Streams the routes of files and batches to the batch service, and its answers back."""

import asyncio
from collections.abc import AsyncIterator, Mapping

import aiohttp
import structlog
from aiohttp import web

from gpupoold.gateway.errors import RequestError
from gpupoold.net.client import FAILURES, cause_of
from gpupoold.settings.proxy import proxy_for

log = structlog.get_logger(__name__)

_ID = "{id:[A-Za-z0-9_-]{1,128}}"
ROUTES = (
    ("GET", "/v1/files"),
    ("POST", "/v1/files"),
    ("GET", f"/v1/files/{_ID}"),
    ("DELETE", f"/v1/files/{_ID}"),
    ("GET", f"/v1/files/{_ID}/content"),
    ("GET", "/v1/batches"),
    ("POST", "/v1/batches"),
    ("GET", f"/v1/batches/{_ID}"),
    ("POST", f"/v1/batches/{_ID}/cancel"),
)
_SENT = ("Authorization", "X-Api-Key", "Content-Type", "Content-Length")
_RETURNED = ("Content-Type", "Content-Length", "Retry-After", "X-Should-Retry", "WWW-Authenticate")


async def pass_through(
    http: web.Request,
    url: str,
    session: aiohttp.ClientSession,
    own_headers: Mapping[str, str],
    timeout: float,
) -> web.StreamResponse:
    """`url` ends in /v1. Either side may be silent for `timeout`."""
    headers = {name: http.headers[name] for name in _SENT if name in http.headers}
    if "Content-Encoding" in http.headers:  # aiohttp inflates the body as we read it
        headers.pop("Content-Length", None)
    try:
        reply = await session.request(
            http.method,
            url + http.path.removeprefix("/v1"),
            params=http.query,
            data=_upload(http, timeout) if http.body_exists else None,
            headers=headers | {"Accept-Encoding": "identity"},
            allow_redirects=False,
            proxy=proxy_for(url),
            timeout=aiohttp.ClientTimeout(sock_connect=3, sock_read=timeout),
        )
    except (*FAILURES, ValueError) as error:
        log.warning("a request did not reach the batch service", cause=cause_of(error))
        message = "The batch service cannot be reached, or the upload broke off."
        raise RequestError(503, "batch_service_unavailable", message, retry_after=2) from None
    async with reply:
        returned = {name: reply.headers[name] for name in _RETURNED if name in reply.headers}
        response = web.StreamResponse(status=reply.status, headers={**own_headers, **returned})
        if reply.status >= 400:  # the connection ends after it, and the headers must say so
            response.force_close()
        try:
            await response.prepare(http)
            async for part in reply.content.iter_any():
                async with asyncio.timeout(timeout):
                    await response.write(part)
        except FAILURES:
            if http.transport:  # so that the client cannot take a part of a file for all of it
                http.transport.abort()
    return response


async def _upload(http: web.Request, timeout: float) -> AsyncIterator[bytes]:
    while True:
        async with asyncio.timeout(timeout):
            part = await http.content.readany()
        if not part:
            return
        yield part
