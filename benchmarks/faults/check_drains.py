"""Whether each of the operator's drains had a cause, and was given its time: promise 3."""

from collections import defaultdict

from benchmarks.faults.causes import Drain
from benchmarks.faults.excuses import OTHER_ROOM, excuse_for, tries_other_room
from benchmarks.faults.history import History, Verdict

PAST_CAUSE = "a drain's cause had passed by the time that it landed"
_FORCE_AFTER = 5


def check_drains(history: History, verdict: Verdict) -> None:
    creates, deletes, reasons = history.first("create"), history.first("delete"), history.reasons()
    spent: dict[str, set[str]] = defaultdict(set)  # by tenant, the drains that only it explains
    tried: dict[str, set[str]] = defaultdict(set)  # by tenant, the nodes of its other room
    grace = {}
    for change in history.changes():
        borrower, write = change.pod, deletes.get(change.pod.name)
        if not (borrower.pool and borrower.deleting) or borrower.name in grace:
            continue
        grace[borrower.name] = borrower.grace
        if borrower.preempted or not write or write.user not in history.operators:
            continue
        verdict.judged["drains"] += 1
        calm = history.last_calm(change.before.revision)
        reason, named = reasons.get(borrower.name, ("", ""))
        create = creates.get(borrower.name)
        own = create and create.user == write.user
        read = history.last_read(create, borrower.pool) if own else None
        known = history.at(read.revision).revision if read else 0
        drain = Drain(change, write, reason, named, known, spent)
        window = history.between(calm.since, change.before.revision)
        causes = set(drain.causes(window))
        if causes:
            verdict.allowances[PAST_CAUSE] += not any(drain.causes([change.before]))
            if len(causes) == 1:
                spent[causes.pop()].add(borrower.name)
        elif tries_other_room(drain, window, tried):
            verdict.allowances[OTHER_ROOM] += 1
        elif excuse := excuse_for(history, drain, window, calm):
            verdict.allowances[excuse] += 1
        else:
            stated = " ".join(filter(None, (reason or "no Event", named)))
            where = f"on {borrower.place} at revision {change.after.revision}"
            verdict.broke(3, f"{borrower.name} was drained {where} without cause ({stated})")
    for write in history.writes:
        ours = write.user in history.operators and write.verb == "delete" and write.granted
        if not ours or write.name not in grace:
            continue
        given = write.request.get("gracePeriodSeconds", grace[write.name])
        if given == 0:
            verdict.judged["forced deletes"] += 1
            had = write.received - deletes[write.name].received
            if had < grace[write.name] + _FORCE_AFTER:
                verdict.broke(3, f"{write.name} was force-deleted {had:.1f} s into its drain")
        elif given < grace[write.name]:
            verdict.broke(3, f"{write.name} was given only {given} s to drain")
