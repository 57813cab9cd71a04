"""What `simulate` and `report` share: their flags, their output and their progress."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from gpupoold.api.resources.schedule import zone_names
from gpupoold.api.schema.checks import printable
from gpupoold.cli.options import option
from gpupoold.reports.records import Report, Simulation
from gpupoold.reports.render import Form, render

_BETWEEN_FRAMES = 0.1
_BETWEEN_LINES = 10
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


@contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """Yields a function to call, as often as one likes, with a label and the fraction done."""
    console = Console(stderr=True)
    terminal = sys.stderr.isatty() and console.is_interactive
    interval = _BETWEEN_FRAMES if terminal else _BETWEEN_LINES
    due = time.monotonic() + interval
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        # Processes are forked meanwhile, which must inherit no held lock and no diverted stream.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=1)

    def advance(label: str, done: float) -> None:
        nonlocal due
        if (now := time.monotonic()) < due:
            return
        due = now + interval
        if terminal:
            # At 1 its clock would stop for good, although another step may follow.
            bar.update(task, description=printable(label), completed=min(done, 0.999))
            bar.start()
            bar.refresh()
        else:
            click.echo(f"{printable(label)}: {done:.0%}", err=True)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
