"""What gpupoold does for one tenant, found by running its reclaim on a copy of the cluster."""

import time

from gpupoold.api.records import Tenant
from gpupoold.api.records.demand import Demand
from gpupoold.controller.informers import Cluster
from gpupoold.kube.client import Json
from gpupoold.policy.demand.schedulers import membership
from gpupoold.policy.demand.tracker import job_key
from gpupoold.policy.reclaim.reclaimer import Reclaimer, ReclaimSettings
from gpupoold.policy.reclaim.states import WaitingTenant
from gpupoold.policy.report.status import describe_case

_ROUNDS = 3


def tenants(cluster: Cluster) -> dict[str, Tenant | Demand]:
    """Pods, and queued jobs that may have none yet, by NAMESPACE/NAME."""
    cluster.demands.refresh()
    found: dict[str, Tenant | Demand] = {
        demand.name.rpartition(" ")[2]: demand for demand in cluster.demands.current.values()
    }
    for pod in cluster.pods.records.values():
        if isinstance(pod, Tenant):
            found[f"{pod.shape.namespace}/{pod.name}"] = pod
    return found


def explain_tenant(cluster: Cluster, tenant: Tenant | Demand, settings: ReclaimSettings) -> Json:
    if isinstance(tenant, Demand):
        return _explain_demand(cluster, tenant, settings)
    if not (waiting := tenant.waiting):
        return {"summary": f"it is not waiting: it has its room on {tenant.node}"}
    facts = {"scheduler": waiting.scheduler, "schedulerSays": waiting.verdict}
    if demand := _demand_of(cluster, tenant):
        return _explain_demand(cluster, demand, settings) | facts
    cause = "it has a scheduling gate" if waiting.gated else "it waits for quota or for its gang"
    return {"summary": f"{cause}, which no drain would change, so nothing is drained", **facts}


def _demand_of(cluster: Cluster, pod: Tenant) -> Demand | None:
    demands, member = cluster.demands.current, membership(pod)
    job = job_key(member.scheduler, pod.shape.namespace, member.name) if member else ""
    return demands.get(pod.uid) or demands.get(job)


def _explain_demand(cluster: Cluster, demand: Demand, settings: ReclaimSettings) -> Json:
    case, victims = _rehearse(cluster, demand, settings)
    notes = (note for pool in cluster.pools() for note in pool.status.get("tenants", ()))
    # The operator also knows what was tried before, so its word comes first.
    said = next((note["message"] for note in notes if note["name"] == demand.name), "")
    if victims and not said:
        said = "draining these borrowers would make room; the operator has not reported doing so"
    return {
        "summary": said or describe_case(case),
        "waitsAs": demand.name,
        "needs": [
            {"pods": members.count, "eachRequests": dict(members.shape.requests)}
            for members in demand.pod_sets
        ],
        "nominatedNode": demand.nominated,
        "roomOn": sorted(case.placement),
        "inItsWay": victims,
        "alreadyDraining": [
            name
            for node in sorted(case.placement)
            for name, borrower in sorted(cluster.ledger.nodes[node].draining.items())
            if borrower.deleting
        ],
    }


def _rehearse(
    cluster: Cluster, demand: Demand, settings: ReclaimSettings
) -> tuple[WaitingTenant, list[str]]:
    """Decides for every waiting tenant in turn, since those ahead may take the room."""
    now, victims = time.monotonic(), []
    reclaim = Reclaimer(cluster.ledger, cluster.demands, settings)
    reclaim.resume(now - settings.patience - 1)
    # Time stands still here, so a case that asks to be seen again at once could ask for ever.
    for _ in range(_ROUNDS * len(reclaim.tenants)):
        for drain in reclaim.step(now):
            cluster.ledger.begin_drain(drain)
            if drain.detail == f"for {demand.name}":
                victims.append(drain.borrower.name)
    return reclaim.tenants[demand.key], sorted(victims)
