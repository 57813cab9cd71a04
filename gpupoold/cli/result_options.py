"""What `simulate` and `report` share: their flags and their output."""

import sys

import click

from gpupoold.api.resources.schedule import zone_names
from gpupoold.cli.options import option
from gpupoold.reports.records import Report, Simulation
from gpupoold.reports.render import Form, render

_MAX_PRICE = 10**9  # so that the worth stays finite, as JSON needs


def _price(text: str) -> float:
    try:
        price = float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number such as 2.50, with no currency") from None
    if not 0 <= price <= _MAX_PRICE:
        raise ValueError(f"must be from 0 to {_MAX_PRICE:,}")
    return price


def _zone(name: str) -> str:
    if name not in zone_names():
        raise ValueError(f"{name!r} is not a time zone such as Europe/Berlin or UTC")
    return name


output = option(
    "--output",
    "-o",
    type=click.Choice(["text", "json", "html"]),
    default="text",
    help="Output format. html is one file that needs nothing else.",
)
gpu_hour_price = option(
    "--gpu-hour-price",
    type=_price,
    metavar="PRICE",
    help="What a GPU-hour of serving is worth, in any currency.",
)
timezone = option(
    "--timezone",
    type=_zone,
    metavar="ZONE",
    help="The time zone in which to show hours and weekdays, such as Europe/Berlin.",
)


def show(result: Simulation | Report, output: Form) -> None:
    # The page says that it is UTF-8, whatever the locale is.
    encoding = "utf-8" if output == "html" else sys.stdout.encoding
    click.echo(render(result, output).encode(encoding, "replace"))
