"""Whether each borrower should have been started: promises 2, 4 and 6.

Kubernetes cannot make a create conditional on another object. So a start must be right in some
state between the operator's last direct read of its pool and the create, and in no earlier one.
An operator that trusts its cache, and does not read, gets no such allowance.
"""

from collections.abc import Callable

from benchmarks.faults.history import Change, History, Read, Verdict
from benchmarks.faults.layout import POOL
from benchmarks.faults.world import Pod, World, total

IN_FLIGHT = "a limit or the leader changed while a create was on its way"
_MOST_GPUS = 4096  # a node that claims more must be skipped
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
        node = before.nodes.get(borrower.pin)
        if node and (node.labels[POOL] != borrower.pool or node.gpus > _MOST_GPUS):
            verdict.broke(4, f"{where} on {borrower.pin}, which {borrower.pool} may not lend")
        if not (write := creates.get(borrower.name)):
            verdict.allowances[UNAUDITED] += 1
            continue
        unread = Read(write.user, borrower.pool, write.received, before.revision)
        read = history.last_read(write, borrower.pool) or unread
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
    others = change.before.borrowers(pool_uid=borrower.pool_uid)
    lent = borrower.gpus + total(each for each in others if each.name not in strays)

    def objection(world: World) -> str:
        if world.ban(borrower) or lent <= (cap := world.pools[borrower.pool].cap):
            return world.ban(borrower)
        return f"it made {lent} GPUs lent, and the cap was {cap}"

    return objection


def _takes_back(
    history: History, start: Change, window: list[World], victim: str, name: str
) -> bool:
    """Whether the start leaves a tenant that has had its drain in need of another."""
    node, after = start.pod.pin, start.after

    def waits(world: World) -> Pod | None:
        return next((each for each in world.waiting if each.name == name), None)

    if not (tenant := waits(after)) or after.fits(tenant, after.room):
        return False
    since = list(filter(waits, history.between(0, after.revision)))
    needed = [node] if tenant.count == 1 else after.homes(tenant)
    # If the node has had no room for it at some time since, that drain was lost to other tenants.
    return (
        any(victim in world.pods and world.pods[victim].place == node for world in since)
        and all(node in world.homes(tenant) for world in since)
        and not any(world.nodes[each].flapping for world in since for each in world.homes(tenant))
        and all(node in world.fits(tenant, world.room) for world in window)
        and not any(world.contested(each, but=name) for world in window for each in needed)
    )
