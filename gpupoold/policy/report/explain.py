"""Why a pool, a node or a workload is as it is: a summary, and the facts behind it."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import reduce
from operator import or_

import attrs

from gpupoold.api import Json
from gpupoold.api.records import Borrower, Node
from gpupoold.api.resources.crds import CustomResource
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.schema.convert import Problem, unstructure
from gpupoold.api.start import Size, Workload
from gpupoold.policy.lending.node_filter import NodeFilter
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.advice import advise
from gpupoold.policy.report.conditions import stored_message
from gpupoold.policy.report.gpus import node_gpus
from gpupoold.policy.report.overview import node_facts, pool_facts, recovery_of
from gpupoold.policy.report.sharing_advice import advise_sizes, advise_together, percent_over_cards
from gpupoold.policy.state.ledger import Ledger
from gpupoold.policy.state.node_info import NodeInfo
from gpupoold.policy.state.pool_inventory import PoolInventory, PoolNode
from gpupoold.policy.state.selection import label_of, unmet

_CONDITIONS = "conditions", "type", "status", "reason", "message"
_BACKING_OFF = str(Why.BACKING_OFF(""))


def explain_pool(snapshot: Snapshot, pool: PoolInventory) -> Json:
    facts, record = pool_facts(pool), pool.record
    advice = [] if record.problem else list(advise(pool.spec))
    its = {
        each.field: Problem(f"workload {name}: {each.field}", each.message)
        for name, problems in _together(snapshot).items()
        for each in problems
        if snapshot.desired.wanted[name].workload.pool in (None, pool.name)
    }
    advice += its.values()  # one of each kind says it all
    return {
        "summary": facts.pop("message"),
        **facts,
        "capacity": unstructure(pool.spec.capacity),
        "conditions": _stored(record, *_CONDITIONS),
        "nodesNotLentFrom": _stored(record, "nodes", "name", "gpus", "reason", "message"),
        "waitingTenants": _stored(record, "tenants", "name", "message"),
        "setAside": _stored(record, "setAside", "name", "message"),
        "advice": [attrs.asdict(each) for each in advice],
    }


def explain_node(snapshot: Snapshot, node: Node) -> Json:
    info, gpus = snapshot.ledger.nodes[node.name], snapshot.ledger.gpu_resources
    claimed = _claimed(snapshot.ledger, info)
    pools = [_in_pool(pool, node) for pool in snapshot.pools.values()]
    its = (p for p in pools if p["gpus"] or recovery_of(snapshot.pools[p["name"]], node.name))
    verdicts = [f"pool {each['name']}: {each['verdict']}" for each in its]
    return {
        "summary": "; ".join(verdicts) or "it has no GPU in any pool, so nothing is lent",
        "pools": pools,
        "tenants": [
            {"name": f"{tenant.shape.namespace}/{tenant.name}", "gpus": held}
            for tenant in sorted(info.tenants.values(), key=lambda tenant: tenant.name)
            if (
                held := sum(tenant.shape.requests.get(name, 0) for name in gpus)
                or claimed[tenant.uid]
            )
        ],
        "borrowers": _borrowers([*info.live.values(), *info.draining.values()]),
        "workloads": [
            {"name": name, "pool": pool.name, "fit": _fit(snapshot, wanted.workload, pool, node)}
            for name, wanted in sorted(snapshot.desired.wanted.items())
            for pool in snapshot.pools.values()
            if node.name in pool.nodes
        ],
    }


def _claimed(ledger: Ledger, info: NodeInfo) -> Counter[str]:
    """How many devices of the lent classes each pod has, by its UID."""
    found, devices = Counter[str](), info.devices
    lent = reduce(or_, (devices.overlapping(each.devices) for each in devices.lendable.values()), 0)
    for claim in ledger.catalog.allocated.get(info.name, {}).values():
        held = sum(bool(devices.bits.get(each, 0) & lent) for each in claim.devices)
        found.update(dict.fromkeys(claim.reserved_for, held))
    return found


def _in_pool(pool: PoolInventory, node: Node) -> Json:
    gpus = None
    if counted := pool.nodes.get(node.name):
        facts = node_facts(pool, counted)
        gpus, verdict = facts["gpus"], facts["note"] or _use(pool, counted)
    elif rival := pool.elsewhere.get(node.name):
        verdict = f"it belongs to {rival.described}"
    else:
        verdict = recovery_of(pool, node.name) or _unselected(pool, node)
    return {"name": pool.name, "gpus": gpus, "verdict": verdict}


def _use(pool: PoolInventory, node: PoolNode) -> str:
    gpus = node_gpus(node)
    use = f"of {node.allocatable} GPUs, tenants hold {gpus['tenant']} and {gpus['lent']} are lent"
    rest = " and ".join(f"{gpus[each]} are {each}" for each in ("pending", "free") if gpus[each])
    return f"{use}; {rest}: {pool_facts(pool)['message']}" if rest else use


def _unselected(pool: PoolInventory, node: Node) -> str:
    if not (asked := unmet(pool.spec, node)):
        return f"it has no {pool.spec.resource}"
    key, values = asked.key, ",".join(asked.values)
    has = "no such label" if (value := label_of(node, key)) is None else f"{key}={value}"
    if asked not in pool.spec.node_expressions:
        return f"spec.nodeSelector asks for {key}={values}, and it has {has}"
    expression = f"{key} {asked.operator} {values}".rstrip()
    return f"spec.nodeExpressions asks for {expression}, and it has {has}"


def workload_names(snapshot: Snapshot) -> set[str]:
    running = {borrower.workload for borrower in snapshot.ledger.borrowers() if borrower.workload}
    return running.union(snapshot.resources.served(InferenceWorkload))


def workloads_of_model(snapshot: Snapshot, model: str) -> set[str]:
    """By its source or a served name, in any case, and with or without what comes before a /."""
    served = snapshot.resources.served(InferenceWorkload)
    names = {name: {each.spec.model or ""} for name, each in served.items()}
    for name, wanted in snapshot.desired.wanted.items():  # with their profiles
        names[name] = {wanted.workload.model, *wanted.workload.served_names}
    for borrower in snapshot.ledger.borrowers():
        if borrower.workload and borrower.workload not in served:
            names[borrower.workload] = {borrower.model, *borrower.served_names}
    exact = {name for name, its in names.items() if model in its}
    return exact or {
        name
        for name, its in names.items()
        if any(f"/{each}".lower().endswith(f"/{model}".lower()) for each in its)
    }


def workload_summary(snapshot: Snapshot, name: str, resource: InferenceWorkload | None) -> str:
    if not resource:
        return "it has no InferenceWorkload: a remote control plane sets it, or it was deleted"
    summary = stored_message(resource, "Ready") or "no status yet"
    for cause in (stored_message(resource, "ReplicaFailure"), resource.status.get("unplaced")):
        if cause and cause.removeprefix(_BACKING_OFF) not in summary:
            summary += f"; {cause}"
    return snapshot.desired.broken.get(name, summary)


def explain_workload(snapshot: Snapshot, name: str) -> Json:
    borrowers = _borrowers(each for each in snapshot.ledger.borrowers() if each.workload == name)
    resource = snapshot.resources.served(InferenceWorkload).get(name)
    summary = workload_summary(snapshot, name, resource)
    if not resource:
        return {"summary": summary, "borrowers": borrowers}
    stored, wanted = resource.status, snapshot.desired.wanted.get(name)
    return {
        "summary": summary,
        "desiredReplicas": stored.get("desiredReplicas"),
        "readyReplicas": stored.get("readyReplicas"),
        "recommendedReplicas": stored.get("recommendedReplicas"),
        "recommendedResources": stored.get("recommendedResources"),
        "usage": stored.get("usage"),
        "lastError": stored.get("lastError"),
        "lastErrorTime": stored.get("lastErrorTime"),
        "profile": resource.spec.profile,
        "effectiveSpec": wanted and unstructure(wanted.workload.spec),
        "conditions": _stored(resource, *_CONDITIONS),
        "hardware": _hardware(snapshot, wanted.workload) if wanted else [],
        "borrowers": borrowers,
        "advice": [*map(attrs.asdict, _advice(snapshot, wanted.workload))] if wanted else [],
    }


def _advice(snapshot: Snapshot, workload: Workload) -> Iterator[Problem]:
    yield from advise_sizes(workload.spec)
    pools = (each for each in snapshot.pools.values() if workload.pool in (None, each.name))
    sizes = (
        snapshot.sizer.size(workload, p.record, n.record) for p in pools for n in p.nodes.values()
    )
    products = {each.device.product for each in sizes if isinstance(each, Size)}
    yield from percent_over_cards(workload.spec, products - {""})
    yield from _together(snapshot)[workload.name]


def _together(snapshot: Snapshot) -> Mapping[str, list[Problem]]:
    return advise_together([each.workload for each in snapshot.desired.wanted.values()])


def _hardware(snapshot: Snapshot, workload: Workload) -> list[Json]:
    """A row for each kind of node in each pool."""
    rows: dict[Hashable, Json] = {}
    for pool in snapshot.pools.values():
        for name, node in sorted(pool.nodes.items()):
            fit = _fit(snapshot, workload, pool, node.record)  # a template may rule out only some
            if (kind := (pool, node.hardware, fit)) not in rows:
                rows[kind] = {"pool": pool.name, "like": name, "nodes": 0, "free": 0, "fit": fit}
            rows[kind]["nodes"] += 1
            rows[kind]["free"] += node_facts(pool, node)["gpus"]["free"]
    return list(rows.values())


def _fit(snapshot: Snapshot, workload: Workload, pool: PoolInventory, node: Node) -> str:
    if workload.pool not in (None, pool.name):
        return f"spec.pool ties it to pool {workload.pool}"
    if isinstance(size := snapshot.sizer.size(workload, pool.record, node), Size):
        if why := NodeFilter(snapshot.ledger).objection(
            workload, pool, pool.nodes[node.name], size
        ):
            return str(why)
        card = size.device.product or pool.spec.resource
        if size.share:
            return f"fits {size.share.per_card} times on one {card}"
        return f"fits on {size.gpus} x {card}"
    return str(size.cause)


def _borrowers(borrowers: Iterable[Borrower]) -> list[Json]:
    return [
        {"name": b.name, "node": b.node, "gpus": b.gpus, "state": _state(b), "error": b.error}
        | {"sharedCard": b.share and b.claim}
        for b in sorted(borrowers, key=lambda each: each.name)
    ]


def _state(borrower: Borrower) -> str:
    if borrower.deleting:
        return "Draining"
    if borrower.prefetches and not borrower.error:
        return "Prefetching"
    if borrower.failed:
        return "Failed"
    if not borrower.bound:
        return "SchedulingGated" if borrower.gates else "Pending"
    return "Ready" if borrower.ready else "Starting"


def _stored(resource: CustomResource, field: str, *columns: str) -> list[Json]:
    """A list in the status, whose keys the API server would otherwise put in its own order."""
    return [{key: row[key] for key in columns} for row in resource.status.get(field) or ()]
