"""Runs an HTTP application for the length of a block."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ssl import SSLContext
from typing import Any

import structlog
from aiohttp import web

from gpupoold.net.aiohttp_internals import EagerSite
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError

log = structlog.get_logger(__name__)


@asynccontextmanager
async def serving(
    app: web.Application,
    address: Address,
    name: str,
    tls: SSLContext | None = None,
    **runner_options: Any,
) -> AsyncIterator[Address]:
    """Yields the bound address, which tells the port when 0 was asked for."""
    runner = web.AppRunner(app, access_log=None, **runner_options)
    await runner.setup()
    site = EagerSite(runner, address.host or None, address.port, backlog=4096, ssl_context=tls)
    try:
        try:
            await site.start()
        except OSError as error:
            raise UserError(
                f"cannot serve {name} on {address}: {error.strerror}; choose another address"
            ) from None
        bound = Address(address.host, runner.addresses[0][1])
        log.info("listening", server=name, address=str(bound))
        yield bound
    finally:
        await runner.cleanup()
