"""A row of facts for each pool and node, for `status` and `explain`.

Those commands count who holds which GPU themselves. What only the operator can remember, such as
cooldowns, comes from the status that it wrote.
"""

from gpupoold.api import Json
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.conditions import stored_message
from gpupoold.policy.report.gpus import held, node_gpus, pool_gpus
from gpupoold.policy.report.overlap import lost_nodes
from gpupoold.policy.state.pool_inventory import PoolInventory, PoolNode

_REMEMBERED = {"Kept": "kept", "Cooling": "cooling", "Recovering": "cooling", "Resting": "skipped"}
_MAY_PASS = Why.NODE_NOT_READY, Why.NODE_PRESSURE, Why.TAINTED


def pool_facts(pool: PoolInventory) -> Json:
    record, gpus = pool.record, pool.gpus
    borrowers = (each for node in pool.nodes.values() for each in node.info.live.values())
    notes = record.status.get("nodes", ())
    resting = pool.nodes.keys() & {each["name"] for each in notes if each["reason"] == "Resting"}
    held_back = (pool.nodes[name].gpus for name in resting)
    skipped = gpus.skipped + sum(each.free + each.cooling + each.kept for each in held_back)
    usable = pool.idle - skipped - pool.spec.capacity.reserve_gpus
    states = pool_gpus(pool, pool.nodes)
    return {
        "name": pool.name,
        "phase": record.status.get("phase", "Unknown"),
        "gpus": pool.allocatable,
        "idle": pool.idle,
        "lent": held(states),
        "pending": states["pending"],
        "limit": max(0, min(pool.cap, usable)),
        "workloads": sum(b.pool_uid == record.uid and not b.prefetches for b in borrowers),
        "connection": record.status.get("connection"),
        "nextScheduleChange": record.status.get("nextScheduleChange"),
        "message": stored_message(record, "Lending") or record.problem or "no status yet",
        "overlap": lost_nodes(pool) or None,
    }


def recovery_of(pool: PoolInventory, node: str) -> str:
    """What the operator says of a node that has, or has just had, a fault."""
    notes = (each for each in pool.record.status.get("nodes", ()) if each["name"] == node)
    return next((each["message"] for each in notes if each["reason"] == "Recovering"), "")


def node_facts(pool: PoolInventory, node: PoolNode) -> Json:
    gpus, note = node_gpus(node), str(node.skip or "")
    if node.skip and node.skip.why in _MAY_PASS:
        note = recovery_of(pool, node.name) or note
    gpus["free"] += gpus.pop("cooling")  # this process has not been watching for long enough
    gpus["cooling"] = 0
    for stored in () if node.skip else pool.record.status.get("nodes", ()):
        if stored["name"] == node.name and (state := _REMEMBERED.get(stored["reason"])):
            part = gpus["free"] if state == "skipped" else min(max(0, stored["gpus"]), gpus["free"])
            gpus["free"] -= part
            gpus[state] += part
            note = stored["message"]
    replicas = (each for each in node.info.live.values() if not each.prefetches)
    served = sorted({each.workload for each in replicas if each.pool == pool.name})
    return {"name": node.name, "pool": pool.name, "gpus": gpus, "workloads": served, "note": note}
