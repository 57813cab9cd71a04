"""Serves the page and its data to the user's own browser, and to no other site's page."""

import re
from collections.abc import Awaitable, Callable
from importlib import resources
from pathlib import PurePath

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from gpupoold.api import Json
from gpupoold.settings.address import is_loopback
from gpupoold.settings.errors import UserError
from gpupoold.ui.latest import Latest
from gpupoold.ui.nodes import page_of

Explain = Callable[[str, str], Awaitable[Json]]  # by kind and name

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # With no policy for trusted types, the browser refuses to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_HOST = re.compile(r"(?:\[([^]]*)\]|([^:]*))(?::[0-9]{1,5})?")
_MAX_SEARCH = 256


def page_app(latest: Latest, explain: Explain) -> web.Application:
    async def state(request: web.Request) -> web.Response:
        query = request.query
        text, page = query.get("search", ""), query.get("page", "1")
        if len(text) > _MAX_SEARCH:
            return _error(400, f"search is longer than {_MAX_SEARCH} characters")
        if not re.fullmatch("[0-9]{1,9}", page):
            return _error(400, "page must be a whole number")
        await latest.other_than(query.get("after", ""))
        body: Json = {
            "version": latest.version,
            "server": latest.server,
            "namespace": latest.namespace,
            "live": latest.live,
            "problem": latest.problem,
        }
        if frame := latest.frame:
            nodes = page_of(frame.nodes, text, query.get("state", ""), int(page))
            body["cluster"] = frame.overview | {"nodes": nodes}
        return web.json_response(body)

    async def explanation(request: web.Request) -> web.Response:
        if not latest.frame:
            return _error(503, "the cluster has not been read yet")
        try:
            kind, name = request.query.get("kind", ""), request.query.get("name", "")
            return web.json_response(await explain(kind, name))
        except UserError as error:
            return _error(404, str(error))

    app = web.Application(middlewares=[_own_page_only])
    app.on_response_prepare.append(_add_headers)
    app.add_routes([web.get("/state", state), web.get("/explain", explanation)])
    for file in resources.files("gpupoold.ui").joinpath("static").iterdir():
        if kind := _TYPES.get(PurePath(file.name).suffix):
            path = f"/{file.name.removesuffix('index.html')}"
            app.router.add_get(path, _constant(file.read_bytes(), kind))
    return app


def _constant(body: bytes, content_type: str) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return handle


@web.middleware
async def _own_page_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    host = request.headers.get(hdrs.HOST, "")
    # A site can point a name of its own at 127.0.0.1, and its pages then count as ours. The port
    # is free, since a tunnel may give another.
    parts = _HOST.fullmatch(host.lower())
    if not (parts and is_loopback(parts[1] or parts[2] or "")):
        return _error(403, "open this page as localhost or by a loopback address")
    # They could not read the answer, but could time it. A link to the page itself is harmless.
    foreign = request.headers.get("Sec-Fetch-Site") not in (None, "none", "same-origin")
    foreign |= request.headers.get(hdrs.ORIGIN) not in (None, f"http://{host}")
    if foreign and request.path != "/":
        return _error(403, "other sites' pages may not ask for this")
    return await handler(request)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
