"""Tenants that need lent GPUs although other GPUs are free, with no fault to blame for a wait.

A storm seldom ends with such a tenant waiting, so each kind is also tried here.
"""

from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.faults import tenants
from benchmarks.faults.campaign import calm
from benchmarks.faults.check import unmet
from benchmarks.faults.layout import GPUS
from benchmarks.faults.rig import Rig

# Zone a is gpu-1 and gpu-6. Each tenant has a kind, GPUs for each pod, and a node.
Trap = Sequence[tuple[Callable, int, str]]
TIED: Trap = (
    (tenants.zonal_volume, 1, "gpu-1"),
    (tenants.spread, 1, "gpu-1"),
    (tenants.late_volume, 1, "gpu-1"),
    (tenants.names_its_node, 1, "gpu-6"),
    (tenants.odd_fields, 1, "gpu-6"),
    (tenants.odd_requests, 1, ""),
)
JOBS: Trap = (
    (tenants.over_quota, GPUS, ""),
    (tenants.odd_counts, 1, ""),
    (tenants.queued, GPUS, ""),
    (partial(tenants.gang, count=3), 3, ""),
)
HARMFUL: Trap = (
    (tenants.names_its_node, GPUS + 1, "gpu-6"),  # it must not have that node drained
    (tenants.odd_and_bound, 0, "gpu-3"),  # nor this keep the gang off its node
    (partial(tenants.gang, count=5), GPUS, ""),
)


async def spring(rig: Rig, trap: Trap) -> None:
    """Pool 2 lends nothing, so that zones b and c have a free node each. The others lend all."""
    await rig.owner.limit("pool-2", cap=0)
    await rig.owner.limit("pool-1", "pool-3", cap=2 * GPUS)
    await calm(rig)
    for tenant in trap:  # one at a time, or one could slip into room that was freed for another
        await rig.until(lambda: not any(map(rig.witness.world.free, ("gpu-1", "gpu-6"))))
        await rig.owner.submit(*tenant)
        await calm(rig)
        if any(unmet(rig.history.at(rig.history.calms[-1].revision))):
            return  # every later calm spell would wait for the same tenant
