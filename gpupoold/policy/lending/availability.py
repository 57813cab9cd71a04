"""Whether each pool lends, only keeps what runs, or drains at this moment, and why."""

import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime

import attrs

from gpupoold.api.names import DRA_API, Connection
from gpupoold.api.resources.pool import GPUPool, SecretRef
from gpupoold.policy.drains import FORCE_AFTER
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.lending.schedule import opening
from gpupoold.policy.observed import Observed
from gpupoold.policy.reasons import Cause, Why
from gpupoold.settings.units import format_time

_DRAINS_A_SECOND = 20  # a low estimate, so that a large pool starts to drain early enough
_LONGEST_LEAD = 4 * 3600.0  # enough for the longest grace period, and a cluster full of borrowers

Secrets = Mapping[SecretRef, Cause | None]  # those that have been checked, with any fault


@attrs.frozen
class Availability:
    blocked: Cause | None = None  # why the pool starts no borrower
    closes_at: float | None = None  # Unix time, as are the next two
    next_change: float | None = None  # of its schedule
    wake: float = math.inf
    drains_at: float = math.inf  # for that close, while the pool is open

    @property
    def drain(self) -> Cause | None:
        """Why all of its borrowers must leave, if they must."""
        return self.blocked if self.blocked and self.blocked.why.drain else None


_UNJUDGED = Availability(Why.POOL_INVALID("gpupoold failed to judge it; see the operator's log"))


def lead_time(grace: float, borrowers: int) -> float:
    """How long before a close draining must start, for the GPUs to be free at the close."""
    return min(grace + FORCE_AFTER + 1 + borrowers / _DRAINS_A_SECOND, _LONGEST_LEAD)


def availability_of_pools(
    observed: Observed,
    sync: SyncState | None,
    secrets: Secrets,
    last: Mapping[str, Availability],
    wall: float,
) -> dict[str, Availability]:
    graces, counts = defaultdict[str, list[float]](list), defaultdict[str, int](int)
    for borrower, count in observed.ledger.replicas.kinds():
        graces[borrower.pool].append(borrower.grace)
        counts[borrower.pool] += count
    for drain in observed.ledger.drains.values():
        counts[drain.borrower.pool] += 1
    found = {}
    for name, pool in observed.inventory.pools.items():
        grace = max([pool.spec.preemption.grace_period, *graces[name]])
        lead = lead_time(grace, counts[name])
        doubt = doubt_about(pool.record, observed, sync, secrets)
        found[name] = _UNJUDGED
        with observed.set_aside.guard("pool", name, f"pool {name}"):
            found[name] = _availability(pool.record, wall, lead, last.get(name), doubt)
    observed.set_aside.keep_only("pool", found)
    return found


def paused(pool: GPUPool, wall: float) -> Cause | None:
    if not (pause := pool.pause) or wall >= pause.until:
        return None
    if pause.until < math.inf:
        return Why.PAUSED_UNTIL(pause.source, format_time(pause.until))
    return Why.PAUSED(pause.source, quoting=pause.problem)


def doubt_about(
    pool: GPUPool, observed: Observed, sync: SyncState | None, secrets: Secrets
) -> Cause | None:
    """What keeps a pool from lending although its spec allows it."""
    if sync and sync.connection is Connection.DRAINING:
        return Why.DISCONNECTED(sync.error)
    if obstacle := observed.priorities.obstacle():
        return obstacle
    if pool.spec.device_class_name and (why := observed.watches.no_devices):
        return Why.DRA_UNREADABLE(why)
    if pool.problem:
        return Why.POOL_TEMPLATE_INVALID(pool.problem)
    if observed.watches.stale:
        return Why.STALE_CACHE(observed.watches.stale)
    if not observed.watches.devices_listed:
        return Why.STALE_CACHE(DRA_API)
    if missing := observed.priorities.missing():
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
    if pool.problem and not pool.only_template_invalid:
        return Availability(Why.POOL_INVALID(pool.problem))
    window = opening(pool.spec.schedule, datetime.fromtimestamp(wall, UTC))
    change = window.until.timestamp() if window.until else None
    closes_at = change if window.open else None
    # This comes before a pause, so that status goes on showing it to the next leader.
    if closes_at and closes_at - wall <= _LONGEST_LEAD and _was_closing(pool, last, closes_at):
        blocked = Why.CLOSING(format_time(closes_at))
    elif pool.pause and (pause := paused(pool, wall)):
        return Availability(pause, closes_at, change, min(change or math.inf, pool.pause.until))
    elif not pool.spec.workloads.inference:
        blocked = Why.DISABLED()
    elif not window.open:
        blocked = Why.CLOSED_UNTIL(format_time(change)) if change else Why.CLOSED()
    elif not closes_at:
        return Availability(doubt)
    elif wall >= closes_at - lead:
        blocked = Why.CLOSING(format_time(closes_at))
    else:
        return Availability(doubt, closes_at, change, closes_at - lead, drains_at=closes_at - lead)
    return Availability(blocked, closes_at, change, wake=change or math.inf)


def _was_closing(pool: GPUPool, last: Availability | None, closes_at: float) -> bool:
    """Whether this leader or an earlier one has begun to drain the pool for that close.

    The lead time shrinks as borrowers leave, which must not open the pool again.
    """
    if last and last.blocked and last.blocked.why is Why.CLOSING:
        return last.closes_at == closes_at
    return pool.status.get("nextScheduleChange") == format_time(closes_at) and any(
        each.get("reason") == Why.CLOSING.reason for each in pool.status.get("conditions", ())
    )
