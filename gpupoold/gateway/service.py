"""Wires the gateway together, and stops its parts in the order that loses no request."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
from yarl import URL

from gpupoold.gateway.auth.authenticator import Authenticator
from gpupoold.gateway.auth.keys import ClientKeys, FallbackKey
from gpupoold.gateway.auth.oidc import Provider
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.proxy.exchange import ProxyContext
from gpupoold.gateway.routing.router import Router
from gpupoold.gateway.routing.upstream import Upstream
from gpupoold.gateway.server import Server
from gpupoold.gateway.settings import Fallback, Settings
from gpupoold.net.client import new_session
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address

Job = Callable[[], Coroutine[Any, Any, None]]

_IDLE_CONNECTIONS = 4096  # beside those of maxRequests


class Gateway:
    def __init__(self, settings: Settings, keys_file: Path | None = None) -> None:
        self.metrics = GatewayMetrics()
        self._settings = settings
        self._keys = ClientKeys(keys_file) if keys_file else None
        self._jobs: list[Job] = [self._keys.watch] if self._keys else []
        fallbacks = {
            name: [self._upstream(fallback) for fallback in model.fallbacks]
            for name, model in settings.models.items()
        }
        self.router = Router(fallbacks, self.metrics)
        self.metrics.gauge("gpupoold_gateway_replicas", "Replicas that take requests.", self._ready)

    @asynccontextmanager
    async def serving(
        self,
        address: Address,
        informers: Iterable[Job] = (),
        synced: Callable[[], bool] = lambda: True,
    ) -> AsyncIterator[Address]:
        """The background jobs stop last, so that requests can still move during the shutdown."""
        settings = self._settings
        # Engines close an idle connection after 5 s. Closing ours first avoids a failed request.
        session = new_session(keepalive_timeout=3, timeout=aiohttp.ClientTimeout(sock_connect=3))
        async with session, asyncio.TaskGroup() as tasks, AsyncExitStack() as stack:
            provider = Provider(settings.oidc, session) if settings.oidc else None
            context = ProxyContext(settings, self.router, session)
            server = Server(context, Authenticator(self._keys, provider), self.metrics, synced)
            jobs = [*self._jobs, *informers, server.monitor.run]
            for job in [*jobs, provider.run] if provider else jobs:
                stack.callback(tasks.create_task(job()).cancel)
            # A client that hangs up cancels its handler, and with it the work upstream.
            site = serving(
                server.app,
                address,
                "gateway",
                max_connections=settings.max_requests + _IDLE_CONNECTIONS,
                handler_cancellation=True,
                shutdown_timeout=2,
            )
            bound = await stack.enter_async_context(site)
            stack.push_async_callback(server.finish_uploads)
            yield bound

    def _upstream(self, fallback: Fallback) -> Upstream:
        name = str(URL(fallback.url).origin())
        upstream = Upstream(name, fallback.url, False, fallback.model, fallback.continues)
        if fallback.key_file:
            upstream.key = key = FallbackKey(Path(fallback.key_file))
            self._jobs.append(key.watch)
        return upstream

    def _ready(self) -> Iterator[tuple[float, dict[str, str]]]:
        ready = Counter(model for model, replica in self.router.replicas() if replica.in_service)
        return ((ready[model], {"model": model}) for model in self.router.catalog.models())
