"""Counts the tenants that are evicted in a borrower's place on 200 nodes, with two priorities.

kube-scheduler has its default minCandidateNodesPercentage. Each case is played without lending,
with it, and with the last idle nodes lent as well.

\b
trace      Stretches of two days of the Philly trace, all at once. Every third job is urgent.
last-node  Tenants fill all nodes but one. Urgent jobs come for that one, one after another.
gang       Tenants fill all nodes but 20. Urgent gangs come for all 20, one after another.
"""

import asyncio
import sys
from datetime import datetime
from pathlib import Path

import attrs
import click

from benchmarks.replay.arm import Arm
from benchmarks.replay.measures import compare
from benchmarks.replay.philly import read, scores_option, start_option
from benchmarks.replay.traces import DAY, NODE_GPUS, Trace, job_of
from gpupoold.cli.options import FILE
from gpupoold.telemetry.logs import configure_logs

NODES, DAYS = 200, 2
_MADE_UP = {"last-node": (1, 30), "gang": (20, 5)}  # idle nodes, and jobs that come for them


@click.command(help=__doc__)
@click.argument("case", type=click.Choice(["trace", *_MADE_UP]))
@click.argument("trace", type=FILE, required=False)
@scores_option
@start_option
@click.option("--layers", type=click.IntRange(1), default=6, show_default=True, help="Stretches.")
@click.option("--runs", type=click.IntRange(1), default=1, show_default=True, help="Of each arm.")
@click.option("--seconds", type=click.FloatRange(1), default=90, show_default=True, help="A run.")
def main(
    case: str,
    trace: Path | None,
    scores: str,
    start: datetime,
    layers: int,
    runs: int,
    seconds: float,
) -> None:
    configure_logs("error")
    if case in _MADE_UP:
        played = _nearly_full(*_MADE_UP[case])
    elif trace:
        jobs = enumerate(read(trace, start, DAYS, layers))
        played = Trace([attrs.evolve(job, urgent=n % 3 == 0) for n, job in jobs], NODES, DAYS * DAY)
    else:
        raise click.UsageError("the case trace needs the file of the Philly trace")
    ways = ((False, False), (True, False), (True, True))
    packs = scores == "packing"
    arms = [Arm(lending, packs=packs, lends_last_nodes=last) for lending, last in ways]
    name = f"sampling-{case if case in _MADE_UP else layers}-{scores}"
    sys.exit(not asyncio.run(compare(name, played, arms, runs, seconds)))


def _nearly_full(idle: int, comers: int) -> Trace:
    turn = DAY / comers
    running = [job_of(f"running-{n}", NODE_GPUS, -1, 2 * DAY) for n in range(NODES - idle)]
    urgent = [
        job_of(f"urgent-{n}", idle * NODE_GPUS, n * turn, turn / 8, urgent=True)
        for n in range(comers)
    ]
    return Trace(running + urgent, NODES)


if __name__ == "__main__":
    main()
