"""Why each model is served or is not, and until when, for the gateways to tell their clients."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache

import attrs

from gpupoold.api.resources.schedule import Schedule
from gpupoold.api.resources.serving import Serving, ServingReason, stored_servings
from gpupoold.api.start import Workload
from gpupoold.policy.actions import Progress
from gpupoold.policy.lending.schedule import opening
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.progress import EXPECTED
from gpupoold.policy.state.pool_inventory import PoolInventory
from gpupoold.settings.units import format_duration, format_time

_CLOSED = frozenset(EXPECTED) - {Why.STALE_CACHE}


def servings(snapshot: Snapshot, progress: Mapping[str, Progress]) -> dict[str, Serving]:
    """By workload."""
    desired, stored, found = snapshot.desired, snapshot.resources.servings(), {}
    started: dict[str, float] = {}
    for each in snapshot.ledger.replicas.unsettled.values():
        if each.uid and not each.ready:
            started[each.workload] = min(each.created, started.get(each.workload, math.inf))
    for name in desired.broken:  # a typo must not make it forget that it sleeps
        reason = ServingReason.READY if progress[name].ready else ServingReason.FAILING
        kept = stored.get(name) or Serving(name, "")
        found[name] = attrs.evolve(kept, reason=reason.value, started_at=None, opens_at=None)
    for name, wanted in desired.wanted.items():
        workload, last = wanted.workload, stored.get(name) or Serving(name, "")
        reason, opens = _reason(snapshot, workload, progress[name])
        startup = snapshot.startups.quickest(workload, snapshot.now)
        if last.revision != workload.revision and not progress[name].ready:
            last = Serving(name, "")
        found[name] = Serving(
            name,
            reason.value,
            workload.revision,
            tuple(workload.served_names) if snapshot.sync else None,
            desired.sleep.is_asleep(name) or None,
            # The last one outlasts a restart under a hub, and a sleep of more than a week.
            format_duration(startup) if startup else last.startup_time,
            format_time(started[name])
            if reason is ServingReason.STARTING and progress[name].pods
            else None,
            format_time(opens) if opens < math.inf else None,
            desired.max_model_len.get(name) or last.max_model_len,
        )
    return found


def models_of(
    snapshot: Snapshot, pool: PoolInventory, found: Mapping[str, Serving]
) -> tuple[Serving, ...] | None:
    """A hub's workloads have no objects, so the gateways learn of them from the pools."""
    if not snapshot.sync:
        return None
    if not snapshot.desired.known:
        return stored_servings(pool.record.status) or None
    wanted = snapshot.desired.wanted
    return tuple(
        each
        for name, each in sorted(found.items())
        if name not in wanted or wanted[name].workload.pool in (None, pool.name)
    )


def _reason(
    snapshot: Snapshot, workload: Workload, progress: Progress
) -> tuple[ServingReason, float]:
    """With the time at which a pool opens for it, if it waits for that."""
    if progress.ready:
        return ServingReason.READY, math.inf
    unplaced = snapshot.unplaced.get(workload.name)
    is_next = unplaced and unplaced.why is Why.AWAITING_TURN and not progress.failure
    if (progress.pods or is_next) and not progress.stalled:
        return ServingReason.STARTING, math.inf
    if not (workload.replicas or snapshot.sync):  # a hub assigns none where there is no room
        return ServingReason.STOPPED, math.inf
    blocks = {
        name: blocked.why if (blocked := snapshot.blocked(workload, name)) else None
        for name in snapshot.pools
        if workload.pool in (None, name)
    }
    if blocks and _CLOSED.issuperset(blocks.values()):
        return ServingReason.CLOSED, min(_opens(snapshot, *each) for each in blocks.items())
    if workload.replicas and snapshot.desired.sleep.is_asleep(workload.name):
        return ServingReason.ASLEEP, math.inf
    if progress.failure or (progress.down and workload.name in snapshot.unplaced):
        return ServingReason.FAILING, math.inf
    return ServingReason.NO_GPU, math.inf


def _opens(snapshot: Snapshot, name: str, why: Why | None) -> float:
    pool, availability = snapshot.pools[name].record, snapshot.availability[name]
    if not pool.spec.workloads.inference:
        return math.inf
    if why is Why.CLOSED_UNTIL:
        return availability.next_change or math.inf
    after = pool.pause.until if pool.pause and pool.pause.until > snapshot.wall else 0
    if why in (Why.CLOSING, Why.TOO_LATE):
        after = max(after, availability.closes_at or 0)
    return _first_open(pool.spec.schedule, after) if 0 < after < math.inf else math.inf


@lru_cache(maxsize=256)
def _first_open(schedule: Schedule, after: float) -> float:
    window = opening(schedule, datetime.fromtimestamp(after, UTC))
    return after if window.open else window.until.timestamp() if window.until else math.inf
