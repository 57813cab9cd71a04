"""A result for a terminal."""

from gpupoold.reports.records import Report, Simulation


def as_text(result: Simulation | Report) -> str:
    runs = result.outcomes if isinstance(result, Simulation) else [result]
    return "\n".join(f"{run.gpu_hours}, {run.reclaims} reclaims, {run.added_wait}" for run in runs)
