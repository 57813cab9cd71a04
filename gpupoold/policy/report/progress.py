"""How each workload is doing. Its status, its metrics, its pools and a hub all tell this."""

from collections.abc import Iterable

from gpupoold.api.records import Borrower
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.engines.names import base_names
from gpupoold.policy.actions import Progress
from gpupoold.policy.lending.outdated import enabled
from gpupoold.policy.lending.rollout import Replicas
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import AWAITING, Why
from gpupoold.policy.state.errors import ReplicaError, unbound_because
from gpupoold.policy.state.quotas import read_overrun

# A pool that is blocked for one of these is as its owner wants it, or will be in moments.
EXPECTED = (
    Why.PAUSED,
    Why.PAUSED_UNTIL,
    Why.DISABLED,
    Why.CLOSED,
    Why.CLOSED_UNTIL,
    Why.CLOSING,
    Why.TOO_LATE,
    Why.STALE_CACHE,
)


def progress_of_workloads(snapshot: Snapshot) -> dict[str, Progress]:
    """By name, whether they are the cluster's own or a control plane's."""
    desired, own = snapshot.desired, snapshot.resources.served(InferenceWorkload)
    found = {name: _progress(snapshot, name) for name in desired.wanted}
    for name in desired.broken:
        pods = [each for each in snapshot.ledger.replicas.of(name).all.values() if each.uid]
        spec = own[name].spec if name in own and not snapshot.sync else None
        ready = sum(each.ready for each in pods)
        found[name] = Progress(
            model=_first(pods[0].served_names if pods else base_names(spec) if spec else ()),
            desired=len(pods),
            pods=len(pods),
            bound=sum(each.bound for each in pods),
            ready=ready,
            down=bool(spec and spec.replicas != 0 and not ready),
        )
    return found


def stalled_among(snapshot: Snapshot, borrowers: Iterable[Borrower]) -> ReplicaError | None:
    """One that should be on a node by now."""
    for each in borrowers if snapshot.watches.pods_fresh else ():
        if snapshot.now >= snapshot.health.stalls_at(each):
            return ReplicaError(unbound_because(each), each)
    return None


def _progress(snapshot: Snapshot, name: str) -> Progress:
    wanted, health = snapshot.desired.wanted[name], snapshot.health
    workload, stable = wanted.workload, snapshot.desired.stable.get(name)
    live = snapshot.ledger.replicas.of(name)
    replicas, unsettled = Replicas.of(live, workload.revision), live.unsettled.values()
    replicas.count -= replicas.unseen
    replicas.updated -= sum(not b.uid and b.revision == workload.revision for b in unsettled)
    unbound = [each for each in unsettled if not each.bound]
    stalled = stalled_among(snapshot, unbound)
    # The last error is past once its replica is ready, but another may be stuck on an earlier one.
    stuck = (ReplicaError(Why.FAILED(b.error), b) for b in unsettled if b.error and not b.ready)
    # While there is nowhere to try again, an error is history.
    waits = replicas.ready == len(live.all) and _lacks_gpus(snapshot, name)
    worked = replicas.updated_ready or (stable and stable.revision == workload.revision)
    # It is not short of the replicas that only batch work calls for.
    desired = max(wanted.needed, min(replicas.count, wanted.replicas))
    complete = replicas.updated == replicas.count and bool(worked or not desired)
    # A quota that lets the rollout go on, a drain at a time, is no failure of it.
    awaited = health.quotas.is_kept_for(name)
    error, failures = health.errors.get(name), health.failures(workload)
    if error and read_overrun(error.cause) and replicas.count + awaited >= desired:
        error = None
    if failures and failures.overrun:
        trying = awaited or replicas.updated > replicas.updated_ready
        going = trying or not health.quotas.is_halted(workload)
        failures = None if going or replicas.updated >= enabled(wanted) else failures
    return Progress(
        model=_first(workload.served_names),
        other_names=tuple(workload.served_names)[1:],
        desired=desired,
        pods=replicas.count,
        bound=len(live.all) - len(unbound),
        ready=replicas.ready,
        down=bool(wanted.needed and not replicas.ready and not waits),
        updated=replicas.updated,
        complete=complete,
        halted=not complete and bool(failures),
        stalled=stalled,
        failure=stalled or (None if waits else error or next(stuck, None)),
    )


def _first(served_names: Iterable[str]) -> str:
    """Alerts join a workload's metrics with the gateway's, which knows it by that name."""
    return next(iter(served_names), "")


def _lacks_gpus(snapshot: Snapshot, name: str) -> bool:
    """Whether it is short only because its pools are closed, or have no GPU for it."""
    if not (cause := snapshot.unplaced.get(name)):
        return False
    workload = snapshot.desired.wanted[name].workload
    pools = [name for name in snapshot.pools if workload.pool in (None, name)]
    if cause.why in (Why.POOL_BLOCKED, Why.BOTH):
        blocks = (snapshot.blocked(workload, each) for each in pools)
        return all(each and each.why in EXPECTED for each in blocks)
    if failures := snapshot.health.failures(workload):
        # Between two tries its GPUs are draining, or with a workload that it may not displace yet.
        lent = any(snapshot.pools[each].gpus.lent for each in pools)
        if cause.why in AWAITING or (lent and snapshot.now < failures.displace_at):
            return False
    if cause.why is Why.ROOM_WITHHELD:  # also said of a node where a replica has just failed
        return name not in snapshot.health.errors
    return cause.why not in (Why.BACKING_OFF, Why.QUOTA_KEPT, Why.NO_POOL, Why.NO_SUCH_POOL)
