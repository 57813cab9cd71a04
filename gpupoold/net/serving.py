"""Runs an HTTP application for the length of a block."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from ssl import SSLContext
from typing import Any

import structlog
from aiohttp import web

from gpupoold.net.connections import Connections
from gpupoold.net.listener import Listener
from gpupoold.net.server_protocol import ServerProtocol
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError

log = structlog.get_logger(__name__)

# Shares of the process's descriptors. A daemon's main server has half of what the probes and its
# own files leave, since each of the gateway's clients needs a second descriptor upstream.
_PROBES_SHARE, _MAIN_SHARE = 1 / 16, 7 / 16
_PROBE_CONNECTIONS = 256


@asynccontextmanager
async def serving(
    app: web.Application,
    address: Address,
    name: str,
    tls: SSLContext | None = None,
    max_connections: int | None = None,
    **runner_options: Any,
) -> AsyncIterator[Address]:
    """Yields the bound address, which tells the port when 0 was asked for.

    A daemon's main server gives `max_connections`. Any other gets enough for probes.
    """
    share = _MAIN_SHARE if max_connections else _PROBES_SHARE
    connections = Connections(name, max_connections or _PROBE_CONNECTIONS, share)
    runner = web.AppRunner(app, access_log=None, **runner_options)
    await runner.setup()
    assert runner.server
    listener = Listener(connections, partial(ServerProtocol, runner.server, connections), tls)
    try:
        try:
            bound = await listener.start(address)
        except OSError as error:
            raise UserError(
                f"cannot serve {name} on {address}: {error.strerror}; choose another address"
            ) from None
        log.info("listening", server=name, address=str(bound))
        yield bound
    finally:
        await listener.stop()
        await runner.cleanup()
