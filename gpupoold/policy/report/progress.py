"""How each workload is doing. Its status, its metrics, its pools and a hub all tell this."""

from collections import defaultdict

from gpupoold.api.records import Borrower
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.policy.actions import Progress
from gpupoold.policy.lending.rollout import Replicas
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Why
from gpupoold.policy.state.errors import ReplicaError, unbound_because

# A pool that is blocked for one of these is as its owner wants it, or will be in moments.
EXPECTED = (
    Why.PAUSED,
    Why.PAUSED_UNTIL,
    Why.DISABLED,
    Why.CLOSED,
    Why.CLOSED_UNTIL,
    Why.CLOSING,
    Why.STALE_CACHE,
)


def progress_of_workloads(snapshot: Snapshot) -> dict[str, Progress]:
    """By name, whether they are the cluster's own or a control plane's."""
    borrowers = defaultdict[str, list[Borrower]](list)
    for borrower in snapshot.ledger.live.values():
        borrowers[borrower.workload].append(borrower)
    desired, own = snapshot.desired, snapshot.resources.served(InferenceWorkload)
    found = {name: _progress(snapshot, name, borrowers[name]) for name in desired.wanted}
    for name in desired.broken:
        pods = [each for each in borrowers[name] if each.uid]
        spec = own[name].spec if name in own and not snapshot.sync else None
        ready = sum(each.ready for each in pods)
        found[name] = Progress(
            model=pods[0].model if pods else (spec and spec.model) or "",
            desired=len(pods),
            pods=len(pods),
            bound=sum(each.bound for each in pods),
            ready=ready,
            down=bool(spec and spec.replicas != 0 and not ready),
        )
    return found


def _progress(snapshot: Snapshot, name: str, borrowers: list[Borrower]) -> Progress:
    wanted, health = snapshot.desired.wanted[name], snapshot.health
    workload, stable = wanted.workload, snapshot.desired.stable.get(name)
    replicas = Replicas.of([each for each in borrowers if each.uid], workload.revision)
    unbound = [each for each in borrowers if not each.bound]
    late = next((each for each in unbound if snapshot.now >= health.stalls_at(each)), None)
    stalled = (
        ReplicaError(unbound_because(late), late) if late and snapshot.watches.pods_fresh else None
    )
    # While there is nowhere to try again, an error is history.
    waits = replicas.ready == len(borrowers) and _lacks_gpus(snapshot, name)
    worked = replicas.updated_ready or (stable and stable.revision == workload.revision)
    complete = replicas.updated == replicas.count and bool(worked or not wanted.replicas)
    return Progress(
        model=workload.model,
        desired=wanted.replicas,
        pods=replicas.count,
        bound=len(borrowers) - len(unbound),
        ready=replicas.ready,
        down=bool(wanted.replicas and not replicas.ready and not waits),
        updated=replicas.updated,
        complete=complete,
        halted=not complete and bool(health.failures(workload)),
        stalled=stalled,
        failure=stalled or (None if waits else health.errors.get(name)),
    )


def _lacks_gpus(snapshot: Snapshot, name: str) -> bool:
    """Whether it is short only because its pools are closed, or have no GPU for it."""
    if not (cause := snapshot.unplaced.get(name)):
        return False
    if cause.why in (Why.POOL_BLOCKED, Why.BOTH):
        tied = snapshot.desired.wanted[name].workload.pool
        pools = (each for pool, each in snapshot.availability.items() if tied in (None, pool))
        return all(each.blocked and each.blocked.why in EXPECTED for each in pools)
    if cause.why is Why.ROOM_WITHHELD:  # also said of a node where a replica has just failed
        return name not in snapshot.health.errors
    return cause.why not in (Why.BACKING_OFF, Why.NO_POOL, Why.NO_SUCH_POOL)
