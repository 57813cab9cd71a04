"""What a new leader can tell, from the pools' status and borrowers, of what it did not see."""

from contextlib import suppress

from gpupoold.api.records import Labels, Node, gpus_of
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.policy.drains import REST
from gpupoold.policy.observed import Observed
from gpupoold.policy.reasons import Why
from gpupoold.policy.state.flaps import is_discovered
from gpupoold.policy.state.pool_inventory import PoolInventory
from gpupoold.policy.state.resources import condition_since
from gpupoold.policy.state.selection import requirements
from gpupoold.settings.units import parse_duration

_ILL = str(Why.NODE_NOT_READY()), str(Why.NODE_PRESSURE(""))


def resume_from_status(observed: Observed, now: float, wall: float) -> None:
    """Call this after `resume_flaps`, once the nodes have been counted again."""
    _resume_cooldowns(observed, now)
    _resume_startups(observed, now, wall)
    pools = observed.resources.served(GPUPool).values()
    observed.health.warm.resume(pools, observed.ledger.nodes, wall)


def _resume_cooldowns(observed: Observed, now: float) -> None:
    """Restarts what an earlier leader's status shows, since it does not show for how long."""
    for pool in observed.inventory.pools.values():
        stored, notes = pool.record.status, pool.record.status.get("nodes", ())
        recovering = sum(n.get("gpus", 0) for n in notes if n.get("reason") == "Recovering")
        cooling = stored.get("cooling", 0) > recovering or _noted(pool.record, "Cooling")
        # Nor does it show which GPUs were cooling, or which ones tenants have left since.
        if cooling or pool.idle > stored.get("idle", pool.idle):
            for node in pool.with_room.values():
                observed.ledger.start_cooldown(node.info, {node.resource: node.gpus.free}, now)
    for record in observed.resources.served(GPUPool).values():
        for name in _noted(record, "Resting"):
            observed.ledger.rest(name, now + REST)


def _resume_startups(observed: Observed, now: float, wall: float) -> None:
    """There may be no borrower left to tell how long a start takes."""
    for name, workload in observed.resources.served(InferenceWorkload).items():
        stored = workload.status
        with suppress(ValueError):
            seconds = parse_duration(stored.get("startupTime", ""))
            # Or every restart would renew an estimate that keeps all replicas from starting.
            age = max(0, wall - (condition_since(workload, "Ready", holds=False) or wall))
            observed.startups.add(name, stored.get("model", ""), seconds, now - age)


def resume_flaps(observed: Observed, now: float) -> None:
    """Marks the nodes to count again. A standby that has watched for long learns nothing."""
    flaps, inventory, nodes = observed.flaps, observed.inventory, observed.ledger.nodes
    touched = set[str]()
    for borrower in observed.ledger.live.values():
        pool, info = inventory.pools.get(borrower.pool), nodes[borrower.node]
        if not (pool and info.node) or info.name in touched:
            continue
        touched.add(info.name)
        flaps.assume_was_ready(info.name)
        if borrower.resource not in info.node.allocatable:
            lent = gpus_of((*info.live.values(), *info.draining.values()))
            held = lent + info.tenants_hold(borrower.resource)
            flaps.assume_had_gpus(info.name, borrower.resource, held)
        if _is_unedited(pool) and (labels := _missing_labels(pool, info.node)):
            flaps.assume_had_labels(info.name, labels)
    for pool in inventory.pools.values():
        ill = _noted(pool.record, "Skipped", _ILL)
        for name in (ill | _noted(pool.record, "Recovering")) & nodes.keys():
            touched.add(name)
            flaps.assume_was_ready(name)
            flaps.assume_recovering(name)
        if _is_unedited(pool):  # a node with no borrower shows only in the pool's total
            settings = flaps.settings
            patience = settings.label_patience if _asked_labels(pool) else settings.patience
            if now < (until := flaps.watching_since + patience):
                inventory.assume_gpus(pool, pool.record.status.get("gpus", 0), until)
    observed.sampling.start_over(touched)
    inventory.recount(touched)


def _noted(pool: GPUPool, reason: str, beginnings: tuple[str, ...] = ("",)) -> set[str]:
    notes = (note for note in pool.status.get("nodes", ()) if note.get("reason") == reason)
    return {note.get("name") for note in notes if note.get("message", "").startswith(beginnings)}


def _is_unedited(pool: PoolInventory) -> bool:
    return bool(pool.record.status.get("observedGeneration") == pool.record.generation)


def _asked_labels(pool: PoolInventory) -> Labels:
    """The discovered labels that it asks for, each with a value that would do."""
    asked = (each for each in requirements(pool.spec) if each.operator in ("In", "Exists"))
    return {r.key: next(iter(r.values), "true") for r in asked if is_discovered(r.key)}


def _missing_labels(pool: PoolInventory, node: Node) -> Labels:
    """Those that the node must have had, to be given a borrower of the pool."""
    asked = {} if node.name in pool.nodes else _asked_labels(pool)
    return {key: asked[key] for key in asked.keys() - node.labels.keys()}
