"""A bar on a terminal, and a line now and then anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from gpupoold.api.schema.checks import printable

_BETWEEN_FRAMES = 0.1
_BETWEEN_LINES = 10


@contextmanager
def showing_progress() -> Iterator[Callable[[str, float], None]]:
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
