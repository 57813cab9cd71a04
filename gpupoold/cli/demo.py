from pathlib import Path

import click

from gpupoold.cli import daemon, demo_story, options, sandbox
from gpupoold.cli.demo_screen import Screen
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.settings.errors import UserError
from gpupoold.telemetry.logs import configure_logs


@click.command("demo")
@sandbox.bin_dir
@options.option(
    "--svg",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Save the screen as it is just after the reclaim.",
)
def command(bin_dir: Path | None, svg: Path | None) -> None:
    """Watch GPUs being lent and taken back. Needs no cluster, no GPU and no root."""
    if svg and not svg.parent.is_dir():
        raise UserError(f"--svg: there is no folder {svg.parent}")
    configure_logs("error")
    daemon.run_until_stopped(_run(bin_dir, svg))


async def _run(bin_dir: Path | None, svg: Path | None) -> None:
    binaries = await find_binaries(bin_dir)
    with Screen(svg) as screen:
        await demo_story.tell(binaries, screen)
