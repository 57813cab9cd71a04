"""Whether each borrower should have been started: promises 2, 4 and 6.

Kubernetes cannot make a create conditional on another object. So a start must be right in some
state between the operator's last direct read of its pool and the create, and in no earlier one.
An operator that trusts its cache, and does not read, gets no such allowance.
"""

from collections.abc import Callable

from benchmarks.faults.history import Change, History, Read, Verdict
from benchmarks.faults.world import World

IN_FLIGHT = "a limit or the leader changed while a create was on its way"
UNAUDITED = "the API server was killed before it had logged a create"


def check_starts(history: History, verdict: Verdict) -> None:
    creates, deletes = history.first("create"), history.first("delete")
    reasons = history.reasons()
    users = {
        write.request["spec"]["holderIdentity"]: write.user
        for write in history.writes
        if write.resource == "leases" and write.request
    }
    strays: set[str] = set()  # those that landed under the next leader, unknown to it
    for change in history.changes():
        borrower, before = change.pod, change.before
        if not borrower.pool or borrower.name in before.pods:
            continue
        verdict.judged["starts"] += 1
        where = f"{borrower.name} was started at revision {change.after.revision}"
        if borrower.node or borrower.preempts or borrower.priority >= 0:
            verdict.broke(2, f"{where} as a pod that the scheduler would not clear for a tenant")
        if not (write := creates.get(borrower.name)):
            verdict.allowances[UNAUDITED] += 1
            continue
        read = history.last_read(write) or Read(write.user, write.received, before.revision)
        window = history.between(read.revision, before.revision)

        def deposed(world: World, user: str = write.user) -> str:
            return "another operator led" if users.get(world.leader, user) != user else ""

        if deposed(before):
            strays.add(borrower.name)
        for promise, objection in ((4, _limit(change, strays)), (6, deposed)):
            if all(map(objection, window)):
                verdict.broke(promise, f"{where}, although {objection(before)}")
            elif objection(before):
                verdict.allowances[IN_FLIGHT] += 1
        for doubt in history.doubts:
            if doubt.began < read.at < doubt.ended:
                verdict.broke(6, f"{where}, in spite of this: {doubt.kind}")
        for name, (_, tenant) in reasons.items():
            drain = deletes[name]
            ours = drain.user == write.user and drain.received < read.at
            if ours and _takes_back(history, change, window, name, tenant):
                verdict.broke(2, f"{where} in the room that {name} had left for {tenant}")


def _limit(change: Change, strays: set[str]) -> Callable[[World], str]:
    borrower = change.pod
    others = (b for b in change.before.borrowers() if b.pool == borrower.pool)
    lent = borrower.gpus + sum(each.gpus for each in others if each.name not in strays)

    def objection(world: World) -> str:
        if world.ban(borrower) or lent <= world.pool.cap:
            return world.ban(borrower)
        return f"it made {lent} GPUs lent, and the cap was {world.pool.cap}"

    return objection


def _takes_back(
    history: History, start: Change, window: list[World], victim: str, name: str
) -> bool:
    """Whether the start leaves a tenant that has had its drain in need of another."""
    node = start.pod.pin
    if not (tenant := start.after.pods.get(name)) or tenant.node or tenant.deleting:
        return False
    worlds = history.between(0, start.after.revision)
    since = [world for world in worlds if name in world.pods]
    # If the node has had no room for it at some time since, that drain was lost to other tenants.
    return (
        any(victim in world.pods and world.pods[victim].place == node for world in since)
        and all(node in world.homes(tenant) for world in since)
        and not any(w.contested(node, but=name) or w.room(node) < tenant.gpus for w in window)
        and all(start.after.room(home) < tenant.gpus for home in start.after.homes(tenant))
    )
