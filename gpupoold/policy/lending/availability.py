"""Whether each pool lends, holds still or drains at this moment, and why."""

import math
from datetime import UTC, datetime

import attrs

from gpupoold.api.names import PAUSED, DrainReason
from gpupoold.policy.lending.schedule import opening
from gpupoold.policy.state.inventory import PoolInventory
from gpupoold.settings.units import format_time

FORCE_AFTER = 5.0  # seconds past its grace period at which a borrower is force-deleted
REST = 300.0  # for its node after that: the process may live on, and hold its GPUs
_DRAINS_A_SECOND = 20  # a low estimate, so that a large pool starts to drain early enough


@attrs.frozen
class Hold:
    """A reason, as a condition gives it, to add no borrower."""

    reason: str
    message: str


@attrs.frozen
class Availability:
    hold: Hold | None = None
    drain: DrainReason | None = None
    closes_at: float | None = None  # Unix time, as are the next two
    next_change: float | None = None
    wake: float = math.inf

    @property
    def closing(self) -> bool:
        return self.drain is DrainReason.SCHEDULE_INACTIVE and self.closes_at is not None


def lead_time(grace: float, borrowers: int) -> float:
    """How long before a close draining must start, for the GPUs to be free at the close."""
    return grace + FORCE_AFTER + 1 + borrowers / _DRAINS_A_SECOND


def take_stance(
    view: PoolInventory,
    wall: float,
    *,
    lead: float,
    last: Availability | None,
    hold: Hold | None,
    disconnected: str,
) -> Availability:
    """`hold` is any doubt from outside the spec; `disconnected` says why the plane is lost."""
    pool = view.pool
    if pool.deleting:
        return Availability(Hold("Removed", "the pool is being deleted"), DrainReason.POOL_REMOVED)
    if pool.problem:
        return Availability(Hold("Invalid", pool.problem), DrainReason.INFERENCE_DISABLED)
    window = opening(pool.spec.schedule, datetime.fromtimestamp(wall, UTC))
    change = window.until.timestamp() if window.until else None
    closes_at = change if window.open else None
    availability = Availability(hold, None, closes_at, change, change or math.inf)

    def draining(drain: DrainReason, reason: str, message: str) -> Availability:
        return attrs.evolve(availability, drain=drain, hold=Hold(reason, message))

    if pool.paused:
        return draining(DrainReason.INFERENCE_DISABLED, "Paused", f"the annotation {PAUSED} is set")
    if not pool.spec.workloads.inference:
        return draining(
            DrainReason.INFERENCE_DISABLED, "Disabled", "spec.workloads.inference is not true"
        )
    if not window.open:
        until = f" until {format_time(change)}" if change else ""
        return draining(DrainReason.SCHEDULE_INACTIVE, "Closed", f"the schedule is closed{until}")
    # The lead shrinks as borrowers leave, which must not open the pool again.
    if closes_at and (wall >= closes_at - lead or (last and _was_closing(last, closes_at, wall))):
        message = f"the schedule closes at {format_time(closes_at)}"
        return draining(DrainReason.SCHEDULE_INACTIVE, "Closing", message)
    if disconnected:
        return draining(DrainReason.DISCONNECTED, "Disconnected", disconnected)
    return attrs.evolve(availability, wake=closes_at - lead) if closes_at else availability


def _was_closing(last: Availability, closes_at: float, wall: float) -> bool:
    # Unless the clock has been set back since: no pool needs an hour more than its lead.
    return last.closing and last.closes_at == closes_at and closes_at - wall < 3600
