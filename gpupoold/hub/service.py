"""Runs the hub: its two servers, and the watches on its files."""

import asyncio
from pathlib import Path

import structlog

from gpupoold.hub.config import read_config
from gpupoold.hub.fleet import Fleet
from gpupoold.hub.overview import Overview
from gpupoold.hub.server import SyncServer
from gpupoold.hub.tls import Certificate
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from gpupoold.settings.overlay import Overlay, load_overlay, watch_overlay
from gpupoold.telemetry.metrics import Metrics
from gpupoold.telemetry.probes import probe_app

log = structlog.get_logger(__name__)

_MAX_CONNECTIONS = 512  # an operator keeps none between syncs, and TLS can take 0.7 MiB for each


async def run_hub(
    config_dir: Path, listen: Address, http_address: Address, certificate: Certificate | None
) -> None:
    overlay = load_overlay(config_dir)
    fleet = Fleet(read_config(overlay))
    metrics = Metrics()
    overview = Overview(fleet, metrics)
    # The fleet's state is served beside the probes, and not on the port that faces the clusters.
    internal = probe_app(metrics)
    internal.add_routes(overview.routes)

    def reconfigure(changed: Overlay) -> None:
        fleet.configure(read_config(changed))
        log.info("reloaded", workloads=len(fleet.config.workloads), clusters=len(fleet.clusters))

    tls = certificate.context if certificate else None
    syncs = SyncServer(fleet, metrics).app
    async with (
        serving(
            syncs, listen, "sync", tls, _MAX_CONNECTIONS, auto_decompress=False, shutdown_timeout=2
        ),
        serving(internal, http_address, "probes", shutdown_timeout=2),
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(watch_overlay(overlay, reconfigure, overview.note_config))
        if certificate:
            tasks.create_task(certificate.watch())
