"""Whether each pool lends, only keeps what runs, or drains at this moment, and why."""

import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime

import attrs

from gpupoold.api.names import Connection
from gpupoold.api.resources.pool import GPUPool, SecretRef
from gpupoold.policy.drains import FORCE_AFTER
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.lending.schedule import opening
from gpupoold.policy.observed import Observed
from gpupoold.policy.reasons import Cause, Why
from gpupoold.settings.units import format_time

_DRAINS_A_SECOND = 20  # a low estimate, so that a large pool starts to drain early enough

Secrets = Mapping[SecretRef, Cause | None]  # those that have been checked, with any fault


@attrs.frozen
class Availability:
    blocked: Cause | None = None  # why the pool starts no borrower
    closes_at: float | None = None  # Unix time, as are the next two
    next_change: float | None = None  # of its schedule
    wake: float = math.inf

    @property
    def drain(self) -> Cause | None:
        """Why all of its borrowers must leave, if they must."""
        return self.blocked if self.blocked and self.blocked.why.drain else None


def lead_time(grace: float, borrowers: int) -> float:
    """How long before a close draining must start, for the GPUs to be free at the close."""
    return grace + FORCE_AFTER + 1 + borrowers / _DRAINS_A_SECOND


def availability_of_pools(
    observed: Observed,
    sync: SyncState | None,
    secrets: Secrets,
    last: Mapping[str, Availability],
    wall: float,
) -> dict[str, Availability]:
    graces = defaultdict[str, list[float]](list)
    for borrower in observed.ledger.live.values():
        graces[borrower.pool].append(borrower.grace)
    found = {}
    for name, pool in observed.inventory.pools.items():
        lead = lead_time(max([pool.spec.preemption.grace_period, *graces[name]]), len(graces[name]))
        doubt = _doubt(pool.record, observed, sync, secrets)
        found[name] = _availability(pool.record, wall, lead, last.get(name), doubt)
    return found


def _doubt(
    pool: GPUPool, observed: Observed, sync: SyncState | None, secrets: Secrets
) -> Cause | None:
    """What keeps a pool from lending although its spec allows it."""
    if sync and sync.connection is Connection.DRAINING:
        return Why.DISCONNECTED(sync.error)
    if observed.watches.stale:
        return Why.STALE_CACHE(observed.watches.stale)
    if missing := observed.missing_priority_classes():
        return Why.PRIORITY_CLASS_MISSING(missing)
    secret = pool.spec.hf_token_secret_ref
    if secret and (fault := secrets.get(secret, Why.SECRET_UNCHECKED())):
        return fault
    return Why.DEGRADED(sync.error) if sync and sync.connection is Connection.DEGRADED else None


def _availability(
    pool: GPUPool, wall: float, lead: float, last: Availability | None, doubt: Cause | None
) -> Availability:
    if pool.deleting:
        return Availability(Why.POOL_DELETING())
    if pool.problem:
        return Availability(Why.POOL_INVALID(pool.problem))
    window = opening(pool.spec.schedule, datetime.fromtimestamp(wall, UTC))
    change = window.until.timestamp() if window.until else None
    closes_at = change if window.open else None
    if pool.paused:
        blocked = Why.PAUSED()
    elif not pool.spec.workloads.inference:
        blocked = Why.DISABLED()
    elif not window.open:
        blocked = Why.CLOSED_UNTIL(format_time(change)) if change else Why.CLOSED()
    elif not closes_at:
        return Availability(doubt)
    elif wall >= closes_at - lead or _was_closing(last, closes_at, wall):
        blocked = Why.CLOSING(format_time(closes_at))
    else:
        return Availability(doubt, closes_at, change, wake=closes_at - lead)
    return Availability(blocked, closes_at, change, wake=change or math.inf)


def _was_closing(last: Availability | None, closes_at: float, wall: float) -> bool:
    """The lead time shrinks as borrowers leave, which must not open the pool again."""
    closing = last and last.drain and last.drain.why is Why.CLOSING and last.closes_at == closes_at
    return bool(closing) and closes_at - wall < 3600  # or else the clock has been set back
