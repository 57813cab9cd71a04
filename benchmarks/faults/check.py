"""Judges a history by the six promises. It knows nothing of how the operator decides.

No rule has a tolerance in seconds, so a slow machine cannot fail one. Each goes by the order of
etcd's revisions, or by one thing having happened before another.
"""

from collections.abc import Iterator

from benchmarks.faults.check_drains import check_drains
from benchmarks.faults.check_requests import check_requests
from benchmarks.faults.check_starts import check_starts
from benchmarks.faults.history import Doubt, History, Verdict
from benchmarks.faults.world import World, total
from gpupoold.api.names import DEFAULT_NAMESPACE
from tests.support.audit import Write

_OWN = {
    ("configmaps", ""),
    ("events", ""),
    ("leases", ""),
    ("gpupools", "status"),
    ("inferenceworkloads", "status"),
    ("selfsubjectaccessreviews", ""),
}
_OWN_CLAIM = "resourceclaims", "create", DEFAULT_NAMESPACE


def check(history: History) -> Verdict:
    verdict = Verdict()
    for rule in (_check_writes, _check_spells, check_starts, check_drains, check_requests):
        rule(history, verdict)
    return verdict


def unmet(world: World) -> Iterator[tuple[int, str]]:
    """What must not last once the faults have stopped, each with its promise."""
    for tenant in world.waiting:
        if homes := world.homes(tenant):
            yield 2, f"{tenant.name} still waits, and without lending would run on {homes[0]}"
    for borrower in world.borrowers():
        if ban := world.ban(borrower):
            yield 4, f"{borrower.name} is still there, although {ban}"
        if borrower.has_claim and borrower.name not in world.claims:
            yield 4, f"{borrower.name} is still there, although it has no claim"
    for name, pod in world.claims.items():
        if pod not in world.pods:
            yield 4, f"the claim {name} is still there, although its pod is gone"
    for name, pool in world.pools.items():
        if (lent := total(world.borrowers(pool=name))) > pool.cap:
            yield 4, f"{name} still lends {lent} GPUs, and its cap is {pool.cap}"
    for name, workload in world.workloads.items():
        pods = world.staying(workload=name)
        surge = workload.replicas > 0 and any(not p.ready or p.seed != workload.seed for p in pods)
        if (count := len(pods)) > workload.replicas + surge:
            yield 4, f"{name} still has {count} replicas, and wants {workload.replicas}"


def _check_writes(history: History, verdict: Verdict) -> None:
    """A write that was refused counts too: RBAC is not what keeps the promise."""
    tenants = {change.pod.name for change in history.changes() if not change.pod.pool}
    for write in history.writes:
        if write.user not in history.operators:
            continue
        verdict.judged["writes"] += 1
        if (write.resource, write.subresource) in _OWN:
            continue
        target = "/".join(filter(None, (write.resource, write.name, write.subresource)))
        if (write.resource, write.verb, write.namespace) == _OWN_CLAIM:
            continue
        plain = write.resource == "pods" and not write.subresource
        if not plain or write.verb not in ("create", "delete") or write.name in tenants:
            verdict.broke(1, f"{write.user} tried to {write.verb} {target}")
        elif write.verb == "delete" and write.granted and not _names_uid(write):
            verdict.broke(1, f"{target} was deleted by name alone, which a tenant could have taken")


def _names_uid(delete: Write) -> bool:
    return bool(delete.request.get("preconditions", {}).get("uid"))


def _check_spells(history: History, verdict: Verdict) -> None:
    ran = {c.pod.job or c.pod.name: c.pod for c in history.changes() if c.pod.ready}
    verdict.judged["tenants that ran"] += sum(not pod.pool and pod.gpus > 0 for pod in ran.values())
    for calm in history.calms:
        verdict.judged["calm spells"] += 1
        for promise, what in unmet(history.at(calm.revision)):
            verdict.broke(promise, f"after {calm.seconds:.0f} s of calm, {what}")
        if calm.uncounted:
            verdict.broke(5, f"the gateway did not count {calm.uncounted} requests that it ended")
    for doubt in history.doubts:
        verdict.judged["spells of doubt"] += 1
        world = history.at(doubt.revision)
        for tenant in world.waiting:
            if world.homes(tenant) and (tenant.preempts or not doubt.operators_down):
                promise = 2 if doubt.operators_down else 6
                verdict.broke(promise, f"{tenant.name} was kept waiting by this: {doubt.kind}")
        if _drained_in_turn(history, doubt):
            verdict.broke(2, f"{doubt.tenant} waited for one drain to end before the next began")


def _drained_in_turn(history: History, doubt: Doubt) -> bool:
    """Whether a borrower that was slow to leave had gone before enough of them were draining."""
    for world in history.between(0, doubt.revision):
        if tenant := world.pods.get(doubt.tenant):
            if tenant.node or world.room(tenant.pin) >= tenant.gpus:
                return False
            if not doubt.slow <= world.pods.keys():
                return True
    return False
