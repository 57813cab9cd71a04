"""Replays a busy day of Alibaba's GPU trace against the real scheduler and the real operator.

There are four arms: ordinary and never-preempting tenants, each without lending and with it. The
pool has no cooldown, borrowers take one GPU each, and the scheduler packs (MostAllocated).
A borrower is ready 280 s of the trace after it is bound.

Arrivals and run times are compressed into --seconds. The control plane and the operator cannot be
sped up, so their delays weigh far more than in a real day, which lowers the share lent. The
kubelet's delays are divided by 20 only, so that drains still overlap with decisions. Waits are in
real seconds; under a real kubelet a tenant behind a drain waits 1.4 s more.
"""

import asyncio
import sys
from pathlib import Path

import attrs
import click

from benchmarks.common import Figure, percentile, plot, report
from benchmarks.replay.arm import KUBELET_SPEED, STRANDED_AFTER, Arm, Outcome, play
from benchmarks.replay.judge import NEVER, Judge
from benchmarks.replay.measures import added_waits, arrivals, evidence
from benchmarks.replay.traces import DAY, NODE_GPUS, Trace, read_day
from gpupoold.cli.options import FILE
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.telemetry.logs import configure_logs

NODES = 9
DECISION_LAG = 0.1  # real seconds from the operator's decision until the watch shows its delete


@click.command(help=__doc__)
@click.argument("trace", type=FILE)
@click.option("--day", default=130, show_default=True, help="Days 115 to 148 are busy.")
@click.option("--seconds", type=click.FloatRange(1), default=55, show_default=True, help="An arm.")
@click.option("--dra", is_flag=True, help="Claims in place of nvidia.com/gpu, in two arms.")
def main(trace: Path, day: int, seconds: float, dra: bool) -> None:
    configure_logs("error")
    try:
        jobs = read_day(trace, day)
    except (KeyError, ValueError, TypeError) as error:
        raise click.UsageError(f"{trace} is not a pod list of the trace: {error!r}") from None
    if not any(job.arrives >= 0 for job in jobs):
        raise click.UsageError(f"no GPU pod arrives on day {day}")
    outcomes = asyncio.run(_play_all(Trace(jobs, NODES), seconds, dra))
    figures = [Figure("tenants that arrive", sum(job.arrives >= 0 for job in jobs))]
    for arm, outcome in outcomes.items():
        own = _queueing(outcome)
        if arm.lending:
            baseline = outcomes[attrs.evolve(arm, lending=False)]
            own = [
                *_lending(outcome.judge, dra),
                *_waits(outcome, baseline),
                *_drains(outcome.judge),
                *own,
            ]
        figures += [attrs.evolve(figure, name=f"{arm}: {figure.name}") for figure in own]
    if not dra:
        _draw({arm: outcome.judge for arm, outcome in outcomes.items() if arm.lending})
    details = {
        "day": day,
        "compression": DAY / seconds,
        "kubelet_speed": KUBELET_SPEED,
        "arms": {str(arm): evidence(outcome) for arm, outcome in outcomes.items()},
    }
    sys.exit(not report("replay_dra" if dra else "replay", figures, details))


async def _play_all(trace: Trace, seconds: float, dra: bool) -> dict[Arm, Outcome]:
    binaries, outcomes = await find_binaries(), {}
    kinds = (True,) if dra else (True, False)  # no pod preempts for a claim
    for arm in (Arm(lending, each, dra=dra) for each in kinds for lending in (False, True)):
        print(f"Playing: {arm}", file=sys.stderr)
        outcomes[arm] = await play(binaries, arm, trace, seconds)
    return outcomes


def _trace_seconds(judge: Judge) -> float:
    """That pass in one real second."""
    return DAY / (judge.end - judge.start)


def _lending(judge: Judge, dra: bool) -> list[Figure]:
    return [
        Figure("idle GPU time lent", 100 * judge.lent_share(), "%", at_least=90 if dra else 85),
        Figure(
            "idle GPU time serving",
            100 * judge.lent_share(serving=True),
            "%",
            at_least=None if dra else 90,
        ),
    ]


def _waits(outcome: Outcome, baseline: Outcome) -> list[Figure]:
    judge = outcome.judge
    behind = [judge.waits(tenant, outcome.stopped)[0] for tenant in arrivals(judge)]
    spreads = {
        "added tenant wait": added_waits(outcome, baseline),
        "wait behind borrowers": behind,
    }
    return [
        *(
            Figure(f"{name}, {label}", percentile(values, percent), "s")
            for name, values in spreads.items()
            for label, percent in (("p50", 50), ("p99", 99), ("max", 100))
        ),
        Figure("stranded tenants", sum(wait > STRANDED_AFTER for wait in behind), at_most=0),
    ]


def _drains(judge: Judge) -> list[Figure]:
    figures = []
    for user, most in (("gpupoold", 0), ("scheduler", None)):
        drains = [drain for drain in judge.drains if drain.drained_by == user]
        needless = sum(judge.is_needless(drain, DECISION_LAG) for drain in drains)
        figures += [
            Figure(f"drains by {user}", len(drains)),
            Figure(f"needless drains by {user}", needless, at_most=most),
            Figure(
                f"drains by {user} whose tenant went elsewhere", sum(map(judge.is_unused, drains))
            ),
        ]
    withdrawn = sum(b.bound == NEVER and b.gone < NEVER for b in judge.borrowers)
    return [*figures, Figure("borrowers withdrawn before they were bound", withdrawn)]


def _queueing(outcome: Outcome) -> list[Figure]:
    """Lending changes where tenants land, and so how long large ones wait for a whole node."""
    judge = outcome.judge
    waits = [judge.waits(tenant, judge.end)[1] for tenant in arrivals(judge)]
    return [
        Figure("tenants that waited for other tenants", sum(wait > 0 for wait in waits)),
        Figure("their waits in all, in trace time", sum(waits) * _trace_seconds(judge) / 3600, "h"),
    ]


def _draw(judges: dict[Arm, Judge]) -> None:
    hours = [minute / 60 for minute in range(0, 24 * 60, 2)]
    with plot("replay", columns=len(judges), sharey=True) as panels:
        for axes, (arm, judge) in zip(panels, judges.items(), strict=True):
            moments = [judge.start + hour * 3600 / _trace_seconds(judge) for hour in hours]
            held = [sum(t.size[0] for t in judge.tenants if t.holds(at)) for at in moments]
            lent = [
                sum(b.size[0] for b in judge.borrowers if b.ready <= at and b.stays(at))
                for at in moments
            ]
            axes.stackplot(hours, held, lent, labels=["held by tenants", "serving"])
            axes.set(title=str(arm), xlabel="hour", xlim=(0, 24), ylim=(0, NODES * NODE_GPUS))
        panels[0].set_ylabel("GPUs")
        panels[0].legend(loc="lower left", frameon=True)


if __name__ == "__main__":
    main()
