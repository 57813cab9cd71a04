import asyncio
from functools import partial
from pathlib import Path

import click

from gpupoold.api.schema.convert import read_settings
from gpupoold.cli import api_options, daemon, options
from gpupoold.gateway.routing.discovery import Discovery
from gpupoold.gateway.service import Gateway
from gpupoold.gateway.settings import Settings
from gpupoold.kube.client import Client
from gpupoold.kube.credentials import own_namespace
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from gpupoold.settings.overlay import load_overlay
from gpupoold.telemetry.probes import probe_app


@click.command()
@options.kubeconfig
@options.context
@options.namespace
@options.address_option("--listen", "127.0.0.1:8000", "Serves the OpenAI API.")
@options.http_address
@api_options.api_keys_file
@api_options.allow_anonymous
@options.option("--redis-url", metavar="URL", help="Shares teams' limits through Valkey or Redis.")
@options.option(
    "--batch-url",
    type=api_options.base_url,
    metavar="URL",
    help="The batch service, with its /v1. Files and batches are passed on to it.",
)
@options.config_dir
@options.log_level
def command(
    kubeconfig: Path | None,
    context: str | None,
    namespace: str | None,
    listen: Address,
    http_address: Address,
    api_keys_file: Path | None,
    allow_anonymous: bool,
    redis_url: str | None,
    batch_url: str | None,
    config_dir: Path | None,
) -> None:
    """Serve the OpenAI API from borrowers, moving requests off those that drain."""
    overlay = load_overlay(config_dir)
    settings = read_settings(overlay, "gateway", Settings)
    api_options.check_access(listen, api_keys_file, settings, allow_anonymous)
    gateway = Gateway(settings, api_keys_file, redis_url, batch_url)
    following = [partial(gateway.follow, overlay)] if config_dir else []

    async def serve() -> None:
        async with Client.connect(kubeconfig, context) as client:
            discovery = Discovery(client, namespace or own_namespace(), gateway.router)
            stopping = False

            def unready() -> str | None:
                return "stopping" if stopping else discovery.unready()

            async with (
                serving(probe_app(gateway.metrics, unready=unready), http_address, "probes"),
                gateway.serving(listen, [*discovery.jobs, *following], discovery.synced),
            ):
                try:
                    await asyncio.Future()
                finally:
                    stopping = True

    daemon.run_until_stopped(serve())
