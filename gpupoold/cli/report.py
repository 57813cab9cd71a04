"""`gpupoold report`."""

import asyncio
from functools import partial
from pathlib import Path

import click

from gpupoold.cli import prometheus_options, result_options
from gpupoold.cli.progress import showing_progress
from gpupoold.history.lending import read_report
from gpupoold.history.prometheus import Prometheus
from gpupoold.reports.records import Report
from gpupoold.reports.render import Form
from gpupoold.settings.errors import UserError


@click.command("report")
@prometheus_options.flags
@result_options.gpu_hour_price
@result_options.timezone
@result_options.output
def command(
    prometheus: str | None,
    since: float,
    prometheus_token_file: Path | None,
    prometheus_ca_file: Path | None,
    prometheus_selector: str | None,
    gpu_hour_price: float | None,
    timezone: str | None,
    output: Form,
) -> None:
    """Show what lending yielded, by model and team."""
    if not prometheus:
        raise UserError("report needs --prometheus, the URL of a Prometheus that scrapes gpupoold")
    server = Prometheus(prometheus, prometheus_token_file, prometheus_ca_file, prometheus_selector)

    async def read() -> Report:
        async with server:
            with showing_progress() as advance:
                reading = partial(advance, "Reading Prometheus")
                return await read_report(server, since, timezone or "UTC", gpu_hour_price, reading)

    result_options.show(asyncio.run(read()), output)
