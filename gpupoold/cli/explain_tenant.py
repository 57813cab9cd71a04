"""What gpupoold does for one tenant, found by letting a core decide and carrying nothing out."""

import time
from collections.abc import Iterable

import attrs

from gpupoold.api import Json
from gpupoold.api.records import Refused, Tenant, Unreadable
from gpupoold.api.records.demand import Demand
from gpupoold.api.records.kueue import Workload
from gpupoold.api.records.schedulers import Scheduler
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.actions import Delete
from gpupoold.policy.core import Core
from gpupoold.policy.demand.gangs import job_key
from gpupoold.policy.demand.schedulers import membership
from gpupoold.policy.fit.dynamic_resources import doubt_about
from gpupoold.policy.fit.filters import why_unschedulable
from gpupoold.policy.reasons import Why
from gpupoold.policy.reclaim.reclaimer import MOST_EVALUATIONS
from gpupoold.policy.reclaim.settings import ReclaimSettings
from gpupoold.policy.reclaim.states import State
from gpupoold.policy.report.tenants import describe_wait

_ROUNDS = 3
_FOR_ONE = Why.FOR_TENANT, Why.FOR_UNCLEAR_CLAIM
_OLD_KUEUE = (
    "Kueue before 0.18.5, and 0.19.0, never looks at a queued job again when a borrower leaves;"
    " if its room has been free for over 10 s, upgrade Kueue"
)

Subject = Tenant | Demand | Workload | Refused | Unreadable


def tenants(core: Core, records: Iterable[object]) -> dict[str, Subject]:
    """Pods, and queued jobs that may have none yet, by NAMESPACE/NAME."""
    demands = core.observed.demands
    demands.refresh()
    found: dict[str, Subject] = {
        demand.name.rpartition(" ")[2]: demand for demand in demands.current.values()
    }
    for each in records:
        if isinstance(each, Tenant):
            found[f"{each.shape.namespace}/{each.name}"] = each
        elif isinstance(each, Refused):
            found[each.name] = each
        elif isinstance(each, Unreadable) or (isinstance(each, Workload) and not each.admission):
            found.setdefault(f"{each.namespace}/{each.name}", each)
    return found


def explain_tenant(core: Core, name: str, tenant: Subject, settings: ReclaimSettings) -> Json:
    try:
        facts = {} if isinstance(tenant, Unreadable) else _explain(core, tenant, settings)
        notes = list(core.observed.set_aside.notes())
    finally:
        _take_back_decisions(core)
    if causes := sorted(str(note.cause) for note in notes if note.name.endswith(f" {name}")):
        aside = f"it is set aside: {'; '.join(causes)}"
        facts["summary"] = "; ".join(filter(None, (aside, facts.get("summary"))))
    return facts


def _take_back_decisions(core: Core) -> None:
    """`gpupoold ui` goes on using the core, and would show drains and kept room that never were."""
    if core.leading:
        core.leadership.drains.resume(time.monotonic())  # which drops those that were never sent
        core.stand_by()


def _explain(
    core: Core, tenant: Tenant | Demand | Workload | Refused, settings: ReclaimSettings
) -> Json:
    if isinstance(tenant, Refused):
        failed = "its node's kubelet failed it for lack of room, and it will not run"
        return {"summary": _said(core, f"pod {tenant.name}") or failed}
    if isinstance(tenant, Workload):
        summary = (
            "its queue does not seem ready to admit it, or others come first, so nothing is drained"
        )
        return {"summary": summary, "schedulerSays": tenant.message}
    if isinstance(tenant, Demand):
        return _explain_demand(core, tenant, settings)
    if not (waiting := tenant.waiting):
        return {"summary": f"it is not waiting: it has its room on {tenant.node}"}
    facts = {"scheduler": waiting.scheduler, "schedulerSays": waiting.verdict}
    if demand := demand_of(core, tenant):
        return _explain_demand(core, demand, settings) | facts
    cause = "it has a scheduling gate" if waiting.gated else "it waits for quota or for its gang"
    return {"summary": f"{cause}, which no drain would change, so nothing is drained", **facts}


def demand_of(core: Core, pod: Tenant) -> Demand | None:
    demands, member = core.observed.demands.current, membership(pod)
    job = job_key(member.scheduler, pod.shape.namespace, member.name) if member else ""
    return demands.get(pod.uid) or demands.get(job)


def _explain_demand(core: Core, demand: Demand, settings: ReclaimSettings) -> Json:
    victims = _victims(core, demand, settings)
    tenant = core.leadership.reclaimer.tenants[demand.key]
    fits_nowhere = tenant.state is State.UNSCHEDULABLE
    ruled_out = why_unschedulable(core.ledger, demand).most_common(10) if fits_nowhere else []
    said = _said(core, demand.name)
    if victims and not said:
        said = "draining these borrowers would make room; the operator has not reported doing so"
    doubts = (doubt_about(core.ledger.nodes[n], pods) for n, pods in tenant.placement.items())
    doubt = next(filter(None, doubts), "")
    backing_off = describe_wait(attrs.evolve(tenant, state=State.BACKING_OFF))
    left_unused = tenant.free_since is not None or said == backing_off
    refused_by_kueue = demand.refused and demand.key.startswith(f"{Scheduler.KUEUE}/")
    return {
        "summary": said or describe_wait(tenant),
        **({"suspect": _OLD_KUEUE} if left_unused and refused_by_kueue else {}),
        "waitsAs": demand.name,
        "needs": [
            {"pods": each.count, "eachRequests": dict(each.shape.requests)}
            | ({"claims": [ref.name for ref in each.shape.claims]} if each.shape.claims else {})
            for each in demand.pod_sets
        ],
        "nominatedNode": demand.nominated,
        "roomOn": sorted(tenant.placement),
        **({"wholeNodeBecause": doubt} if doubt else {}),
        "nodesRuledOut": [{"nodes": n, "because": str(cause)} for cause, n in ruled_out],
        "inItsWay": victims,
        "alreadyDraining": [
            name
            for node in sorted(tenant.placement)
            for name, borrower in sorted(core.ledger.nodes[node].draining.items())
            if borrower.deleting
        ],
    }


def _said(core: Core, name: str) -> str:
    """The operator also knows what was tried before, so what it has written comes first."""
    pools = core.observed.resources.served(GPUPool).values()
    notes = (note for pool in pools for note in pool.status.get("tenants", ()))
    return next((note["message"] for note in notes if note["name"] == name), "")


def _victims(core: Core, demand: Demand, settings: ReclaimSettings) -> list[str]:
    """Decides for every waiting tenant in turn, since those ahead may take the room."""
    now = time.monotonic()
    core.take_over(now - settings.patience - 1)  # as if the schedulers had had their time
    shapes = [p.shape for each in core.observed.demands.current.values() for p in each.pod_sets]
    any(core.ledger.claims.evaluate(shapes) for _ in range(MOST_EVALUATIONS))
    # Time stands still here, so a tenant that is due again at once would be due for ever.
    steps = [core.reclaim(now) for _ in range(_ROUNDS * len(core.leadership.reclaimer.tenants))]
    drains = (each.drain for step in steps for each in step.actions if isinstance(each, Delete))
    own = (
        d for d in drains if d.cause and d.cause.why in _FOR_ONE and d.cause.facts[0] == demand.name
    )
    return sorted({each.borrower.name for each in own})
