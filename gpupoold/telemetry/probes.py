"""/healthz, /readyz and /metrics."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from gpupoold.telemetry.metrics import Metrics

Check = Callable[[], str | None]  # returns what is wrong, if anything


def probe_app(
    metrics: Metrics, *, unready: Check = lambda: None, unhealthy: Check = lambda: None
) -> web.Application:
    def probe(check: Check) -> Handler:
        async def handle(_: web.Request) -> web.Response:
            problem = check()
            return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")

        return handle

    async def scrape(request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        page = metrics.render(request.query.getall("name[]", ()))
        return web.Response(body=page, headers=headers)

    app = web.Application()
    app.router.add_get("/healthz", probe(unhealthy))
    app.router.add_get("/readyz", probe(unready))
    app.router.add_get("/metrics", scrape)
    return app
