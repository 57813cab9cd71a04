"""Why a pool, a node or a workload is as it is: a summary, and the facts behind it."""

from collections.abc import Hashable, Iterable

import attrs

from gpupoold.api.records import Borrower, Node
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.start import Workload
from gpupoold.cli.observer import Observer, condition_of, node_facts, pool_facts
from gpupoold.kube.client import Json
from gpupoold.policy.lending.sizing import Miss, Sizer
from gpupoold.policy.report.advice import advise
from gpupoold.policy.state.inventory import PoolInventory, PoolNode
from gpupoold.policy.state.ledger import NodeInfo
from gpupoold.policy.state.nodes import selects


def explain_pool(view: PoolInventory) -> Json:
    facts, pool = pool_facts(view), view.pool
    return {
        "summary": facts.pop("message"),
        **facts,
        "capacity": unstructure(pool.spec.capacity),
        "conditions": _conditions(pool),
        "nodesNotLentFrom": _stored(pool, "nodes", "name", "gpus", "reason", "message"),
        "waitingTenants": _stored(pool, "tenants", "name", "message"),
        "advice": [] if pool.problem else [attrs.asdict(each) for each in advise(pool.spec)],
    }


def explain_node(observer: Observer, info: NodeInfo, sizer: Sizer) -> Json:
    assert info.node
    ledger, views = observer.cluster.ledger, observer.cluster.inventory.pools.values()
    pools = [_in_pool(view, info.node) for view in views]
    owners = [view for view in views if info.name in view.sites]
    verdicts = [f"pool {each['name']}: {each['verdict']}" for each in pools if each["gpus"]]
    return {
        "summary": "; ".join(verdicts) or "it has no GPU in any pool, so nothing is lent",
        "pools": pools,
        "tenants": [
            {"name": f"{tenant.shape.namespace}/{tenant.name}", "gpus": held}
            for tenant in sorted(info.tenants.values(), key=lambda tenant: tenant.name)
            if (held := sum(tenant.shape.requests.get(name, 0) for name in ledger.gpu_resources))
        ],
        "borrowers": _borrowers([*info.live.values(), *info.draining.values()]),
        "workloads": [
            {"name": name, "pool": view.pool.name, "fit": _fit(sizer, workload, view, info.node)}
            for name, workload in sorted(observer.outlook.workloads.resolved.items())
            for view in owners
        ],
    }


def _in_pool(view: PoolInventory, node: Node) -> Json:
    pool, gpus = view.pool, None
    if site := view.sites.get(node.name):
        facts = node_facts(view, site)
        gpus, verdict = facts["gpus"], facts["note"] or _use(view, site)
    elif node.name in view.elsewhere:
        verdict = f"it belongs to the older pool {view.elsewhere[node.name]}"
    else:
        verdict = _unselected(pool, node)
    return {"name": pool.name, "gpus": gpus, "verdict": verdict}


def _use(view: PoolInventory, site: PoolNode) -> str:
    gpus = site.gpus
    use = f"of {site.allocatable} GPUs, tenants hold {gpus.tenant} and {gpus.lent} are lent"
    return f"{use}; {gpus.free} are free: {pool_facts(view)['message']}" if gpus.free else use


def _unselected(pool: GPUPool, node: Node) -> str:
    for key, value in pool.spec.node_selector.items():
        alone = attrs.evolve(pool.spec, node_selector={key: value})
        if not selects(attrs.evolve(pool, spec=alone), node):
            has = f"{key}={node.labels[key]}" if key in node.labels else "no such label"
            return f"spec.nodeSelector asks for {key}={value}, and it has {has}"
    return f"it has no {pool.spec.resource_name}"


def explain_workload(observer: Observer, name: str, sizer: Sizer) -> Json:
    cluster, workloads = observer.cluster, observer.outlook.workloads
    borrowers = _borrowers(each for each in cluster.ledger.borrowers() if each.workload == name)
    resource = next((each for each in cluster.workloads() if each.name == name), None)
    if not resource:
        summary = "it has no InferenceWorkload: a remote control plane sets it, or it was deleted"
        return {"summary": summary, "borrowers": borrowers}
    stored, workload = resource.status, workloads.resolved.get(name)
    causes = [condition_of(resource, "Ready") or "no status yet", stored.get("unplaced")]
    return {
        "summary": workloads.broken.get(name) or "; ".join(dict.fromkeys(filter(None, causes))),
        "desiredReplicas": stored.get("desiredReplicas"),
        "readyReplicas": stored.get("readyReplicas"),
        "recommendedReplicas": stored.get("recommendedReplicas"),
        "lastError": stored.get("lastError"),
        "profile": resource.spec.profile,
        "effectiveSpec": workload and unstructure(workload.spec),
        "conditions": _conditions(resource),
        "hardware": [
            row
            for view in cluster.inventory.pools.values()
            if workload
            for row in _hardware(sizer, workload, view)
        ],
        "borrowers": borrowers,
    }


def _hardware(sizer: Sizer, workload: Workload, view: PoolInventory) -> Iterable[Json]:
    """A row for each kind of node in the pool."""
    kinds: dict[Hashable, Json] = {}
    for name, site in sorted(view.sites.items()):
        assert site.info.node
        if site.hardware not in kinds:
            fit = _fit(sizer, workload, view, site.info.node)
            row = {"pool": view.pool.name, "like": name, "nodes": 0, "free": 0, "fit": fit}
            kinds[site.hardware] = row
        kinds[site.hardware]["nodes"] += 1
        kinds[site.hardware]["free"] += node_facts(view, site)["gpus"]["free"]
    return kinds.values()


def _fit(sizer: Sizer, workload: Workload, view: PoolInventory, node: Node) -> str:
    if workload.pool not in (None, view.pool.name):
        return f"spec.pool ties it to pool {workload.pool}"
    size = sizer.size(workload, view.pool, node)
    if isinstance(size, Miss):
        return str(size.cause)
    return f"fits on {size.gpus} x {size.device.product or view.pool.spec.resource_name}"


def _borrowers(borrowers: Iterable[Borrower]) -> list[Json]:
    return [
        {
            "name": each.name,
            "node": each.node,
            "gpus": each.gpus,
            "state": _state(each),
            "error": each.error,
        }
        for each in sorted(borrowers, key=lambda each: each.name)
    ]


def _state(borrower: Borrower) -> str:
    if borrower.deleting:
        return "Draining"
    if borrower.failed:
        return "Failed"
    return "Ready" if borrower.ready else "Starting" if borrower.bound else "Pending"


def _conditions(resource: GPUPool | InferenceWorkload) -> list[Json]:
    return _stored(resource, "conditions", "type", "status", "reason", "message")


def _stored(resource: GPUPool | InferenceWorkload, field: str, *columns: str) -> list[Json]:
    """A list in the status, whose keys the API server would otherwise put in its own order."""
    return [{key: row[key] for key in columns} for row in resource.status.get(field, ())]
