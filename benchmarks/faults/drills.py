"""One long fault on a settled cluster, during which a tenant comes and goes.

In a storm nobody can say what the operator knew. Here it has shown that it knows, so the tenant
must get its GPUs while the fault lasts, and they must not be lent again until it is over.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from benchmarks.faults import tenants
from benchmarks.faults.catalogue import injected, start_operator, stuck_drains
from benchmarks.faults.history import Doubt
from benchmarks.faults.layout import WORKLOADS
from benchmarks.faults.rig import Rig
from tests.support import proxy

OUTAGE = "both operators down"
_TEMPTATION = 1.0  # seconds for which freed GPUs stand idle before the fault ends


@asynccontextmanager
async def _operators_down(rig: Rig) -> AsyncIterator[bool]:
    await asyncio.gather(*(replica.daemon.kill() for replica in rig.operators))
    yield True
    await asyncio.gather(*(start_operator(rig, replica) for replica in rig.operators))


@asynccontextmanager
async def _nodes_unwatched(rig: Rig) -> AsyncIterator[bool]:
    def of_nodes(call: proxy.Call) -> bool:
        return call.path.endswith("/nodes")

    with ExitStack() as stack:
        rules = []
        for replica in rig.operators:
            rules.append(stack.enter_context(injected(replica, proxy.refuse(503), of_nodes)))
            replica.proxy.cut(of_nodes)
        yield await rig.until(lambda: all(rule.hits > 1 for rule in rules))


@asynccontextmanager
async def _hub_lost(rig: Rig) -> AsyncIterator[bool]:
    async def shown(connection: str) -> bool:
        statuses = [await rig.cluster.status(pool) for pool in rig.owner.pools.values()]
        return all(status.get("connection") == connection for status in statuses)

    await rig.until(lambda: shown("Connected"))
    await rig.hub.kill()
    yield await rig.until(lambda: shown("Degraded"))
    await rig.hub.start()


@asynccontextmanager
async def _spec_broken(rig: Rig) -> AsyncIterator[bool]:
    """All of them, or another would rightly take the GPUs that must be seen to stand idle."""
    broken = [await rig.cluster.patch(each, spec={"profile": "missing"}) for each in WORKLOADS]

    async def noticed() -> bool:
        seen = [(await rig.cluster.status(each)).get("observedGeneration") for each in broken]
        return seen == [each["metadata"]["generation"] for each in broken]

    yield await rig.until(noticed)
    for each in WORKLOADS:
        await rig.owner.patch(each, spec={"profile": None})


DRILLS = {
    "nodes cannot be watched": _nodes_unwatched,
    "hub lost": _hub_lost,
    "broken workload": _spec_broken,
    OUTAGE: _operators_down,
}


def drills_for(rig: Rig) -> list[str]:
    """A tenant with a claim needs an operator, so under DRA there is none without one."""
    left_out = "broken workload" if rig.hub else "hub lost", OUTAGE * rig.owner.dra
    return [kind for kind in DRILLS if kind not in left_out]


async def drill(rig: Rig, kind: str) -> None:
    witness, outage = rig.witness, kind == OUTAGE
    world, began = witness.world, time.time()
    if not (lent := [pod.node for pod in world.staying() if pod.node]):
        return
    node = max(lent, key=lent.count)
    async with DRILLS[kind](rig) as noticed:
        known = time.time()
        # Two borrowers have to go, and neither leaves before both have been told to.
        sizes = [pod.gpus for pod in witness.world.staying(node=node)]
        gpus = witness.world.room(node) + max(sizes, default=0) + (len(sizes) > 1)
        with stuck_drains(rig, node) as slow:
            name = await rig.owner.submit(tenants.pinned, gpus, node, preempts=outage)
            await witness.catch_up()
            await rig.until(
                lambda: witness.world.pods[name].node or witness.world.room(node) >= gpus
            )
        if await rig.until(lambda: witness.world.pods[name].node):
            await rig.owner.dismiss_all()
            await rig.until(lambda: name not in witness.world.pods)
            await asyncio.sleep(0 if outage else _TEMPTATION)
        if noticed:
            doubt = Doubt(kind, known, time.time(), witness.revision, outage, name, slow)
            rig.history.doubts.append(doubt)
    rig.note(kind, began, noticed)
