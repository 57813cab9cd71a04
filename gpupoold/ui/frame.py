"""All that the page shows of the cluster at one moment. It is copied out, so it can be kept."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime

import attrs

from gpupoold.api import Json
from gpupoold.api.records.demand import Demand
from gpupoold.api.resources.schedule import DAYS, Schedule, zone
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.report.explain import workload_names, workload_summary
from gpupoold.policy.report.overview import pool_facts
from gpupoold.policy.state.pool_inventory import PoolInventory
from gpupoold.ui.drains import RecentDrains
from gpupoold.ui.nodes import node_rows, total_gpus

_TENANTS = 20
_TIME = "%a %Y-%m-%d %H:%M"

OpenHours = Callable[[Schedule], dict[str, list[str]]]


@attrs.frozen
class Frame:
    overview: Json  # which every browser gets whole
    nodes: Sequence[Json]


def frame_of(
    view: Snapshot,
    demands: Iterable[Demand],
    drains: RecentDrains,
    warnings: Sequence[str],
    open_hours: OpenHours,
) -> Frame:
    nodes, by_pool = node_rows(view), defaultdict[str, list[Json]](list)
    for node in nodes:
        by_pool[node["pool"]].append(node)
    pools = [
        pool_facts(pool)
        | {"nodes": len(by_pool[name]), "states": total_gpus(by_pool[name])}
        | {"week": week_of(view, pool, open_hours)}
        for name, pool in sorted(view.pools.items())
    ]
    if forbidden := ", ".join(view.watches.forbidden):
        unseen = f"not allowed to list {forbidden}, so the page may be incomplete"
        warnings = [*warnings, f"{unseen}; grant list and watch"]
    overview = {
        "time": view.wall,
        "warnings": warnings,
        "states": total_gpus(nodes),
        "pools": pools,
        "workloads": [*workload_rows(view)],
        "tenants": waiting_tenants(view, demands),
        "drains": {"rows": drains.rows(), "problem": drains.problem},
    }
    return Frame(overview, nodes)


def week_of(view: Snapshot, pool: PoolInventory, open_hours: OpenHours) -> Json | None:
    """Its times are in the pool's zone. An invalid pool's schedule may not be what was written."""
    if pool.record.problem and not pool.record.only_template_invalid:
        return None
    schedule, availability, turn = pool.spec.schedule, view.availability[pool.name], None
    now = datetime.fromtimestamp(view.wall, zone(schedule.timezone))
    if availability.next_change:
        at = datetime.fromtimestamp(availability.next_change, now.tzinfo)
        turn = f"{'closes' if availability.closes_at else 'opens'} {at:{_TIME}}"
    return {
        "timezone": schedule.timezone,
        "days": open_hours(schedule),
        "now": {"day": DAYS[now.weekday()], "clock": f"{now:%H:%M}"},
        "next": turn,
        "blackouts": [
            f"{each.start:{_TIME}} to {each.end:{_TIME}}"
            for each in sorted(schedule.blackouts, key=lambda each: each.start)
            if each.end > now.replace(tzinfo=None)
        ],
    }


def workload_rows(view: Snapshot) -> Iterator[Json]:
    resources, live = view.resources.served(InferenceWorkload), view.ledger.live.values()
    ready = Counter(each.workload for each in live if each.ready)
    models = {each.workload: each.model for each in live}  # of those that a hub sets, too
    models |= {name: each.workload.model for name, each in view.desired.wanted.items()}
    for name in sorted(workload_names(view)):
        resource = resources.get(name)
        yield {
            "name": name,
            "model": models.get(name),
            "ready": ready[name],
            "desired": resource and resource.status.get("desiredReplicas"),
            "invalid": name in view.desired.broken,
            "summary": workload_summary(view, name, resource),
        }


def waiting_tenants(view: Snapshot, demands: Iterable[Demand]) -> Json:
    """Those that want GPUs, or that the operator has written of. The latter come first."""
    notes = (note for pool in view.pools.values() for note in pool.record.status.get("tenants", ()))
    said = {note["name"]: note["message"] for note in notes}
    waiting = [
        each
        for each in demands
        if each.name in said
        or _gpus(view, each)
        or any(
            pods.whole_node or view.ledger.asks_for_devices(pods.shape) for pods in each.pod_sets
        )
    ]
    first = heapq.nsmallest(_TENANTS, waiting, lambda d: (d.name not in said, -d.priority, d.name))
    rows = [
        {
            "kind": each.name.rpartition(" ")[0],
            "name": each.name.rpartition(" ")[2],
            "pods": each.pods,
            "gpus": _gpus(view, each),
            "message": said.get(each.name),
        }
        for each in first
    ]
    return {"rows": rows, "total": len(waiting)}


def _gpus(view: Snapshot, demand: Demand) -> int:
    return sum(
        each.count * each.shape.requests.get(resource, 0)
        for each in demand.pod_sets
        for resource in view.ledger.gpu_resources
    )
