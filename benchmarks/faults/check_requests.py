"""Whether any request was lost, or ended badly: promise 5."""

import math

from benchmarks.faults.history import Ending, History, Verdict

GATEWAY_DOWN = "a request met a gateway that was being killed, or had stopped listening"


def check_requests(history: History, verdict: Verdict) -> None:
    deletes = history.first("delete")
    pods = {change.pod.name: change.pod for change in history.changes()}
    # The gateway must know a replica from its first request, or from a calm spell that it was
    # ready in, until its first delete. One whose delete is not in the audit log proves nothing.
    known = dict(history.serving)
    for calm in history.calms:
        for name in (pod.name for pod in history.at(calm.revision).staying() if pod.ready):
            known[name] = min(known.get(name, math.inf), calm.at)
    spans = {
        name: (since, deletes[name].received if name in deletes else math.inf)
        for name, since in known.items()
        if name in deletes or not pods[name].deleting
    }
    for request in history.requests:
        ending = request.ending
        verdict.judged[f"requests {ending}"] += 1
        faults = history.during(request.began, request.ended)
        what = f"a request to {request.workload} at {request.began:.2f} was {ending}"
        if ending in (Ending.CUT_SHORT, Ending.REFUSED):
            ready = [n for n, (a, b) in spans.items() if a < request.began and request.ended < b]
            ready = [name for name in ready if pods[name].workload == request.workload]
            if ready:
                verdict.broke(5, f"{what}, although {ready[0]} was ready throughout")
        elif (ending is Ending.UNANSWERED and "gateway restart" in faults) or (
            ending in (Ending.UNANSWERED, Ending.BROKEN) and "gateway kill -9" in faults
        ):
            verdict.allowances[GATEWAY_DOWN] += 1
        elif ending is not Ending.COMPLETE:
            verdict.broke(5, f"{what}: {request.detail}")
