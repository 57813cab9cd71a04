"""Wires the gateway together, and stops its parts in the order that loses no request."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import aiohttp
import attrs
import structlog
from yarl import URL

from gpupoold.api.schema.convert import read_settings
from gpupoold.gateway.auth.authenticator import Authenticator
from gpupoold.gateway.auth.keys import ClientKeys, FallbackKey
from gpupoold.gateway.auth.oidc import Provider
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.proxy.batch import watch_occupancy
from gpupoold.gateway.proxy.exchange import ProxyContext
from gpupoold.gateway.routing.router import Router
from gpupoold.gateway.routing.upstream import Upstream
from gpupoold.gateway.server import Server
from gpupoold.gateway.settings import Fallback, Settings
from gpupoold.gateway.teams.admission import Teams
from gpupoold.net.client import new_session
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from gpupoold.settings.overlay import Overlay, watch_overlay

if TYPE_CHECKING:
    from gpupoold.gateway.teams.shared import SharedCounts

log = structlog.get_logger(__name__)

Job = Callable[[], Coroutine[Any, Any, None]]

_IDLE_CONNECTIONS = 4096  # beside those of maxRequests


class Gateway:
    def __init__(
        self,
        settings: Settings,
        keys_file: Path | None = None,
        redis_url: str | None = None,
        batch_url: str | None = None,
    ) -> None:
        self.metrics = GatewayMetrics()
        self._settings = settings
        self._batch_url = batch_url
        self._keys = ClientKeys(keys_file) if keys_file else None
        self._jobs: list[Job] = [self._keys.watch] if self._keys else []
        fallbacks = {
            name: [self._upstream(fallback) for fallback in model.fallbacks]
            for name, model in settings.models.items()
        }
        self.router = Router(fallbacks, self.metrics)
        self.metrics.gauge("gpupoold_gateway_replicas", "Replicas that take requests.", self._ready)
        self._shared = self._share_limits(redis_url) if redis_url else None
        self.teams = Teams(settings.teams, self._shared, self.router.replicas_of, self.metrics)

    @asynccontextmanager
    async def serving(
        self,
        address: Address,
        more_jobs: Iterable[Job] = (),
        synced: Callable[[], bool] = lambda: True,
    ) -> AsyncIterator[Address]:
        """The background jobs stop last, so that requests can still move during the shutdown."""
        settings = self._settings
        # Engines close an idle connection after 5 s. Closing ours first avoids a failed request.
        session = new_session(keepalive_timeout=3, timeout=aiohttp.ClientTimeout(sock_connect=3))
        async with session, asyncio.TaskGroup() as tasks, AsyncExitStack() as stack:
            provider = Provider(settings.oidc, session) if settings.oidc else None
            context = ProxyContext(settings, self.router, session)
            auth = Authenticator(self._keys, provider)
            server = Server(context, auth, self.teams, self.metrics, synced, self._batch_url)
            if self._shared:
                stack.push_async_callback(self._shared.close)
            jobs: list[Job] = [
                *self._jobs,
                *more_jobs,
                server.monitor.run,
                partial(watch_occupancy, context),
            ]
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

    async def follow(self, overlay: Overlay) -> None:
        """Applies each change of the teams in the overlay that the settings came from."""
        problem = ""

        def note(text: str) -> None:
            nonlocal problem
            problem = text

        self.metrics.gauge(
            "gpupoold_gateway_config_valid",
            "0 while the gateway's files are wrong and it keeps the last good teams.",
            lambda: [(int(not problem), {})],
        )
        await watch_overlay(overlay, self._apply, note)

    def _apply(self, overlay: Overlay) -> None:
        changed = read_settings(overlay, "gateway", Settings)
        self.teams.change(changed.teams)
        log.info("applied the teams", count=len(changed.teams))
        if attrs.evolve(changed, teams=self._settings.teams) != self._settings:
            log.warning("settings other than gateway.teams have changed, and need a restart")

    def _share_limits(self, url: str) -> "SharedCounts":
        # This is imported late because the client costs memory and start-up time.
        from gpupoold.gateway.teams.shared import SharedCounts

        shared = SharedCounts(url)
        self._jobs.append(shared.run)
        description = "1 while limits are shared, and 0 while this gateway counts alone."
        self.metrics.gauge("gpupoold_gateway_redis_up", description, lambda: [(int(shared.up), {})])
        return shared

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
