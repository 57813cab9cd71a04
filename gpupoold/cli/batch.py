import asyncio
from contextlib import closing
from pathlib import Path

import click

from gpupoold.api.schema.convert import read_settings
from gpupoold.batch.directory import Directory
from gpupoold.batch.service import BatchService
from gpupoold.cli import api_options, batch_run, daemon, options
from gpupoold.gateway.settings import Settings
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from gpupoold.settings.overlay import load_overlay
from gpupoold.settings.units import parse_quantity
from gpupoold.telemetry.probes import probe_app


def _size(text: str) -> int:
    if (size := parse_quantity(text)) < 1 << 20:
        raise ValueError("must be at least 1Mi")
    return size


@click.group(commands={"run": batch_run.command})
def command() -> None:
    """Serve OpenAI's Batch API on spare GPUs, or run a file of requests through it."""


@command.command()
@options.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="Holds the files and the batches. It is made if it is missing.",
)
@options.option(
    "--gateway-url",
    type=api_options.base_url,
    required=True,
    metavar="URL",
    help="The gateway's base URL, with its /v1.",
)
@options.address_option("--listen", "127.0.0.1:8001", "Serves /v1/files and /v1/batches.")
@options.address_option("--http-address", ":8081", "Serves /healthz, /readyz and /metrics.")
@api_options.api_keys_file
@api_options.allow_anonymous
@options.option(
    "--max-size", type=_size, default="10Gi", metavar="SIZE", help="The cap on --data-dir."
)
@options.option(
    "--max-requests",
    type=click.IntRange(1, 100_000),
    default=2048,
    help="The most lines under way at once. A line counts once more for each 16 KiB.",
)
@options.config_dir
@options.log_level
def serve(
    data_dir: Path,
    gateway_url: str,
    listen: Address,
    http_address: Address,
    api_keys_file: Path | None,
    allow_anonymous: bool,
    max_size: int,
    max_requests: int,
    config_dir: Path | None,
) -> None:
    """Serve files and batches, and send their requests to a gateway when it has room."""
    overlay = load_overlay(config_dir)
    settings = read_settings(overlay, "gateway", Settings)
    api_options.check_access(listen, api_keys_file, settings, allow_anonymous)

    async def run(service: BatchService) -> None:
        async with (
            service.serving(listen),
            serving(probe_app(service.metrics), http_address, "probes"),
        ):
            await asyncio.Future()

    with closing(Directory(data_dir, max_size)) as directory:
        service = BatchService(directory, gateway_url, overlay, api_keys_file, max_requests)
        daemon.run_until_stopped(run(service))
