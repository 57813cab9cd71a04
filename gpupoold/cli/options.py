"""Flags that several commands share. Every flag also has a GPUPOOLD_* variable."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gpupoold.settings.address import Address
from gpupoold.settings.units import parse_duration
from gpupoold.telemetry.logs import configure_logs

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    variable = "GPUPOOLD_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag, *names, envvar=variable, show_envvar=True, show_default=True, **settings
    )


def duration_option(flag: str, default: str, description: str) -> Callable[[F], F]:
    return option(flag, type=_positive, default=default, metavar="DURATION", help=description)


def address_option(flag: str, default: str, description: str) -> Callable[[F], F]:
    return option(flag, type=Address.parse, default=default, metavar="HOST:PORT", help=description)


def _positive(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("must be longer than zero")
    return seconds


kubeconfig = option(
    "--kubeconfig", type=FILE, help="Default: in-cluster, else $KUBECONFIG, else ~/.kube/config."
)
context = option("--context", help="The kubeconfig's context to use. Default: the current one.")
namespace = option(
    "--namespace", "-n", help="gpupoold's namespace. Default: the pod's own, else lilac-system."
)
http_address = address_option("--http-address", ":8080", "Serves /healthz, /readyz and /metrics.")
config_dir = option(
    "--config-dir", type=FOLDER, help="Its *.yaml files are applied in alphabetical order."
)
log_level = option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    help="The least severe line to log.",
    callback=lambda _context, _option, level: configure_logs(level),
    expose_value=False,
)
output = option(
    "--output", "-o", type=click.Choice(["text", "json"]), default="text", help="Output format."
)
