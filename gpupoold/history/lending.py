"""Reads what lending yielded from the operator's and the gateway's series."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from gpupoold.api.names import DrainReason
from gpupoold.history.counters import read_growth
from gpupoold.history.coverage import Coverage, find_coverage, warnings_of
from gpupoold.history.prometheus import Prometheus
from gpupoold.history.runs import Run, by
from gpupoold.history.uses import read_uses
from gpupoold.reports.hours import HOUR, cut
from gpupoold.reports.records import GPUHours, Hour, Report, Waits

_QUERIES = 14  # seven here, and seven for models and teams


async def read_report(
    prometheus: Prometheus,
    since: float,
    timezone: str,
    gpu_hour_price: float | None,
    progress: Callable[[float], None],
) -> Report:
    # Only the leader has it.
    tenants = prometheus.select("gpupoold_gpus", 'state="tenant"')
    coverage = await find_coverage(
        prometheus,
        f"group without (pool) ({tenants})",
        since,
        progress,
        _QUERIES,
        "gpupoold_gpus; it must scrape an operator that has a pool",
    )
    reader, notes = coverage.reader, [*coverage.notes]
    held = await reader.runs(f"sum(max by (pool) ({tenants}))", by())
    tenant = _by_hour(held.get((), ()))
    idle, lent, serving = [
        (await read_growth(coverage, metric, ["pool"])).by_hour
        for metric in (
            "gpupoold_idle_gpu_seconds_total",
            "gpupoold_lent_gpu_seconds_total",
            "gpupoold_serving_gpu_seconds_total",
        )
    ]
    if uncounted := [hour for hour in lent if lent[hour] and hour not in serving]:
        notes.append(
            f"In {len(uncounted)} of the hours, the operator's version did not count serving time. "
            "There all lent time counts as serving, starts and drains included."
        )
    timeline, sums = [], [0.0] * 4
    for hour, seconds in sorted(_by_hour(coverage.spans).items()):
        # Each counter is estimated by itself, so a part could come out above its whole.
        of_lent = min(lent.get(hour, 0), idle.get(hour, 0))
        of_serving = min(serving.get(hour, of_lent), of_lent)
        amounts = tenant[hour] + idle.get(hour, 0), tenant[hour], of_lent, of_serving
        timeline.append(Hour(hour, *(amount / seconds for amount in amounts)))
        sums = [total + amount / HOUR for total, amount in zip(sums, amounts, strict=True)]

    for_tenants = f'reason="{DrainReason.TENANT_RECLAIM}"'
    reclaims = await read_growth(coverage, "gpupoold_drains_total", ["pool", "reason"], for_tenants)
    waits = await _read_waits(coverage, notes)
    models, teams = await read_uses(coverage, [h.start for h in timeline if h.serving], notes)
    return Report(
        source=prometheus.source,
        start=reader.start,
        end=reader.end,
        timezone=timezone,
        gpu_hour_price=gpu_hour_price,
        gpu_hours=GPUHours(sums[0], sums[1], sums[0] - sums[1], sums[2], sums[3]),
        reclaims=round(reclaims.total),
        added_wait=waits,
        timeline=timeline,
        models=models,
        teams=teams,
        notes=[*notes, *warnings_of(prometheus)],
    )


def _by_hour(runs: Iterable[Run]) -> defaultdict[float, float]:
    """Their values times their seconds."""
    sums = defaultdict[float, float](float)
    for start, end, value in runs:
        for hour, seconds in cut(start, end, HOUR):
            sums[hour] += value * seconds
    return sums


async def _read_waits(coverage: Coverage, notes: list[str]) -> Waits:
    buckets = await read_growth(coverage, "gpupoold_tenant_wait_seconds_bucket", ["le"], 'le!=""')
    seconds = await read_growth(coverage, "gpupoold_tenant_wait_seconds_sum")
    counts = defaultdict[float, float](float)
    for (bound,), count in buckets.by_labels.items():
        counts[float(bound)] += count  # Prometheus 3 stores as 1.0 what 2 stored as 1
    if not round(tenants := counts.pop(math.inf, 0)):
        return Waits(0, 0, 0, None)
    rank, lower, below = 0.99 * tenants, 0.0, 0.0
    for upper, count in sorted(counts.items()):
        if count >= rank:  # as histogram_quantile has it
            p99 = lower + (upper - lower) * (rank - below) / (count - below)
            break
        lower, below = upper, count
    else:
        p99 = lower
        notes.append(f"The p99 of the waits is more than {p99:g} s, where their histogram ends.")
    return Waits(round(tenants), seconds.total / tenants, p99, None)
