"""What is measured of one run, and how repeated runs of several arms are compared."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from benchmarks.common import Figure, report
from benchmarks.replay.arm import AGAIN, STRANDED_AFTER, Arm, Outcome, play
from benchmarks.replay.judge import NEVER, Judge, Life
from benchmarks.replay.traces import NODE_GPUS, Trace
from gpupoold.sandbox.binaries import find_binaries

_LARGE = "large jobs' waits for other tenants, in trace time"


def arrivals(judge: Judge) -> list[Life]:
    new = (tenant for tenant in judge.tenants if tenant.created >= judge.start)
    return [tenant for tenant in new if not tenant.name.endswith(AGAIN)]


def added_waits(outcome: Outcome, baseline: Outcome) -> list[float]:
    def waits(run: Outcome) -> dict[str, float]:
        return {t.name: min(t.bound, run.stopped) - t.created for t in arrivals(run.judge)}

    before = waits(baseline)
    return [wait - before[name] for name, wait in waits(outcome).items()]


def evidence(outcome: Outcome) -> dict:
    """Enough to trace any figure back to its pods."""
    judge = outcome.judge
    pods = [
        attrs.asdict(life, filter=lambda _, value: value != NEVER)
        for life in (*judge.tenants, *judge.borrowers)
    ]
    return {"start": judge.start, "end": judge.end, "pods": pods, "log": outcome.operator_log}


async def compare(name: str, trace: Trace, arms: Sequence[Arm], runs: int, seconds: float) -> bool:
    """The first arm has no lending. Results are saved after each round of the arms."""
    binaries, met = await find_binaries(), True
    outcomes: dict[Arm, list[Outcome]] = {arm: [] for arm in arms}
    for number in range(runs):
        for arm in arms:
            print(f"Playing, {number + 1} of {runs}: {arm}", file=sys.stderr)
            outcomes[arm].append(await play(binaries, arm, trace, seconds))
        details = {str(arm): [*map(evidence, each)] for arm, each in outcomes.items()}
        met = report(name, _figures(outcomes), details)
    return met


def _figures(outcomes: dict[Arm, list[Outcome]]) -> Iterator[Figure]:
    """The least and the most of each measure. Only what gpupoold does by default has targets."""
    baselines = next(iter(outcomes.values()))
    longest = max(_large_jobs_waits(each) for each in baselines)
    evicted = max(len(each.judge.evictions) for each in baselines)
    for arm, runs in outcomes.items():
        judged = arm == Arm(lending=True, preempts=arm.preempts, packs=arm.packs)
        for figures in zip(*(_of_run(arm, run, longest, evicted) for run in runs), strict=True):
            ordered = sorted(figures, key=lambda figure: figure.value)
            for which, figure in (("least", ordered[0]), ("most", ordered[-1])):
                figure = figure if judged else Figure(figure.name, figure.value, figure.unit)
                yield attrs.evolve(figure, name=f"{arm}: {figure.name}, {which}")
        # Without lending, this shows how far two runs differ by the scheduler's chance alone.
        pairs = itertools.product(runs, baselines)
        added = max(max(added_waits(run, baseline)) for run, baseline in pairs)
        yield Figure(f"{arm}: longest wait added to that in any run without lending", added, "s")


def _of_run(arm: Arm, outcome: Outcome, longest: float, evicted: int) -> Iterator[Figure]:
    judge = outcome.judge
    yield Figure(_LARGE, _large_jobs_waits(outcome), "h", at_most=longest)
    yield Figure("nodes with no tenant", judge.empty_nodes())
    yield Figure("tenants evicted", len(judge.evictions), at_most=evicted)
    if arm.lending:
        behind = [judge.waits(tenant, outcome.stopped)[0] for tenant in judge.tenants]
        for_borrowers = sum(map(judge.is_in_borrowers_place, judge.evictions))
        yield Figure("tenants evicted in a borrower's place", for_borrowers, at_most=0)
        yield Figure("stranded tenants", sum(wait > STRANDED_AFTER for wait in behind), at_most=0)
        yield Figure("longest wait behind borrowers", max(behind), "s")
        yield Figure("idle GPU time lent", 100 * judge.lent_share(), "%", at_least=90)
        serving = 100 * judge.lent_share(serving=True)
        yield Figure("idle GPU time serving", serving, "%", at_least=90)
        yield Figure("drains", len(judge.drains))


def _large_jobs_waits(outcome: Outcome) -> float:
    """In all, in hours of the trace. A job is large if it needs a whole node or more."""
    judge, by_job = outcome.judge, defaultdict(float)
    for tenant in arrivals(judge):
        if tenant.size[0] == NODE_GPUS:
            job = tenant.name.rpartition(".")[0]
            by_job[job] = max(by_job[job], judge.waits(tenant, judge.end)[1])
    return sum(by_job.values()) * outcome.speed / 3600
