"""Wires the batch service together."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import structlog

from gpupoold.api.schema.convert import read_settings
from gpupoold.batch.batches import Batches
from gpupoold.batch.directory import Directory, StorageError
from gpupoold.batch.dispatcher import Dispatcher
from gpupoold.batch.files import Files
from gpupoold.batch.gateway_client import GatewayClient
from gpupoold.batch.lifecycle import Lifecycle
from gpupoold.batch.metrics import BatchMetrics
from gpupoold.batch.scheduler import Scheduler
from gpupoold.batch.server import Server
from gpupoold.gateway.auth.authenticator import Authenticator
from gpupoold.gateway.auth.keys import ClientKeys
from gpupoold.gateway.auth.oidc import Provider
from gpupoold.gateway.settings import Settings
from gpupoold.net.client import new_session
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import Overlay, watch_overlay

log = structlog.get_logger(__name__)

_MAX_CONNECTIONS = 1024
_TIDY_EVERY = 5.0


class BatchService:
    def __init__(
        self,
        directory: Directory,
        gateway_url: str,
        overlay: Overlay,
        keys_file: Path | None,
        max_requests: int,
    ) -> None:
        """It takes the gateway's own `oidc` and `teams` from the overlay."""
        self._directory = directory
        self._gateway_url = gateway_url
        self._overlay = overlay
        self._keys = ClientKeys(keys_file) if keys_file else None
        self._scheduler = Scheduler(max_requests)
        self._files = Files(directory)
        self.metrics = BatchMetrics(self._scheduler, directory.cap)

    @asynccontextmanager
    async def serving(self, address: Address) -> AsyncIterator[Address]:
        settings, batches = (
            read_settings(self._overlay, "gateway", Settings),
            Batches(self._directory),
        )
        try:
            await self._files.remove_leftovers()
            unfinished = await batches.unfinished()
        except StorageError as error:
            raise UserError(f"cannot read --data-dir: {error}") from None
        async with new_session() as session, AsyncExitStack() as stack:
            provider = Provider(settings.oidc, session) if settings.oidc else None
            gateway = GatewayClient(self._gateway_url, session, self._keys)
            dispatcher = Dispatcher(self._scheduler, batches, gateway, self.metrics)
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            lifecycle = Lifecycle(batches, dispatcher, gateway, self.metrics, tasks)
            stack.callback(lifecycle.stop)
            server = Server(Authenticator(self._keys, provider), self._files, batches, lifecycle)
            server.teams = settings.teams
            jobs = [dispatcher.run(), self._tidy()]
            jobs += [self._keys.watch()] if self._keys else []
            jobs += [provider.run()] if provider else []
            jobs += [self._follow_teams(server)] if self._overlay.directory else []
            for job in jobs:
                stack.callback(tasks.create_task(job).cancel)
            for batch in unfinished:
                lifecycle.start(batch)
            site = serving(server.app, address, "batch", None, _MAX_CONNECTIONS, shutdown_timeout=2)
            yield await stack.enter_async_context(site)

    async def _follow_teams(self, server: Server) -> None:
        def apply(overlay: Overlay) -> None:
            server.teams = read_settings(overlay, "gateway", Settings).teams

        await watch_overlay(self._overlay, apply, lambda _: None)

    async def _tidy(self) -> None:
        warned = set[str]()
        while True:
            with suppress(StorageError):  # whoever wants to store something reports that
                self.metrics.stored = await self._files.remove_expired()
            late = {each.id: each for each in self._scheduler.late(time.monotonic(), time.time())}
            for id in late.keys() - warned:
                log.warning("a batch will miss its window", batch=id, team=late[id].submitter.team)
            warned = set(late)
            await asyncio.sleep(_TIDY_EVERY)
