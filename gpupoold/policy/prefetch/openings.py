"""When a closed pool opens, if it is time to prepare for that."""

from datetime import UTC, datetime

from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.lending.availability import paused
from gpupoold.policy.lending.schedule import opening
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.resources import condition_since
from gpupoold.settings.units import format_duration

# Plans are 5 s apart under a schedule. The pods must be gone before replicas need their quota.
_STOP_BEFORE = 15.0


def next_opening(pool: GPUPool, wall: float) -> float | Cause:
    """In Unix time, or why nothing is to be prefetched now."""
    spec, pause = pool.spec, paused(pool, wall)
    if pool.deleting:
        return Why.POOL_DELETING()
    if pool.problem:
        return Why.POOL_INVALID(pool.problem)
    if not spec.prefetches:
        return Why.PREFETCH_DISABLED()
    if not spec.workloads.inference:
        return Why.DISABLED()
    lead, opens = spec.prefetch.lead_time, pool.pause.until if pool.pause and pause else wall
    not_yet = pause or Why.PREFETCH_NOT_DUE(format_duration(lead))
    if opens > wall + lead:
        return not_yet
    if not (window := opening(spec.schedule, datetime.fromtimestamp(opens, UTC))).open:
        if not window.until:
            return not_yet
        opens = window.until.timestamp()
    # Whoever pauses a pool wants it quiet, so a pause that begins within the lead time holds.
    if opens > wall + lead or (pause and (condition_since(pool, "Paused") or wall) >= opens - lead):
        return not_yet
    if opens == wall:
        return not_yet
    return opens if wall < opens - _STOP_BEFORE else Why.PREFETCH_OVER()
