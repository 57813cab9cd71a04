"""Replays busy days of the Philly trace, several times without lending and several times with it.

A third of these jobs need a whole node or more. The pods of a larger job are created together, and
it begins to run when the last is bound. With --remedies, lending is also played without the
PriorityClasses for borrowers beside a tenant, and with a reserve of one GPU.
"""

import asyncio
import sys
from datetime import datetime
from pathlib import Path

import click

from benchmarks.replay.arm import Arm
from benchmarks.replay.measures import compare
from benchmarks.replay.traces import DAY, Job, Trace, read_philly
from gpupoold.cli.options import FILE
from gpupoold.telemetry.logs import configure_logs

scores_option = click.option("--scores", type=click.Choice(["packing", "default"]), required=True)
start_option = click.option(
    "--start", type=click.DateTime(["%Y-%m-%d"]), default="2017-10-26", show_default=True
)


def read(path: Path, start: datetime, days: int, layers: int = 1) -> list[Job]:
    try:
        jobs = read_philly(path, start, days, layers)
    except (KeyError, ValueError, TypeError) as error:
        raise click.UsageError(f"{path} is not the Philly trace: {error!r}") from None
    if not any(job.arrives >= 0 for job in jobs):
        raise click.UsageError(f"no job arrives in the {days} days from {start:%Y-%m-%d}")
    return jobs


@click.command(help=__doc__)
@click.argument("trace", type=FILE)
@scores_option
@start_option
@click.option("--days", type=click.IntRange(1), default=4, show_default=True)
@click.option("--nodes", type=click.IntRange(1), default=46, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Of each arm.")
@click.option("--seconds", type=click.FloatRange(1), default=60, show_default=True, help="A run.")
@click.option("--remedies", is_flag=True)
def main(
    trace: Path,
    scores: str,
    start: datetime,
    days: int,
    nodes: int,
    runs: int,
    seconds: float,
    remedies: bool,
) -> None:
    configure_logs("error")
    played, packs = Trace(read(trace, start, days), nodes, days * DAY), scores == "packing"
    arms = [Arm(lending, packs=packs) for lending in (False, True)]
    if remedies:
        others = ((False, 0), (False, 1), (True, 1))
        arms += [Arm(True, packs=packs, beside_tenant=b, reserve=r) for b, r in others]
    name = f"philly-{nodes}-{scores}"
    sys.exit(not asyncio.run(compare(name, played, arms, runs, seconds)))


if __name__ == "__main__":
    main()
