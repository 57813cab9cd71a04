"""One long fault on a settled cluster, during which a tenant comes and goes.

In a storm nobody can say what the operator knew. Here it has shown that it knows, so the tenant
must get its GPUs while the fault lasts, and they must not be lent again until it is over.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from benchmarks.faults.catalogue import injected, start_operator, stuck_drains
from benchmarks.faults.history import Doubt
from benchmarks.faults.owner import WORKLOAD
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
    async def noticed() -> bool:
        return (await rig.cluster.status(rig.owner.pool)).get("connection") == "Degraded"

    async def connected() -> bool:
        return (await rig.cluster.status(rig.owner.pool)).get("connection") == "Connected"

    await rig.until(connected)
    await rig.hub.kill()
    yield await rig.until(noticed)
    await rig.hub.start()


@asynccontextmanager
async def _spec_broken(rig: Rig) -> AsyncIterator[bool]:
    broken = await rig.cluster.patch(WORKLOAD, spec={"profile": "missing"})

    async def noticed() -> bool:
        status = await rig.cluster.status(WORKLOAD)
        return status.get("observedGeneration") == broken["metadata"]["generation"]

    yield await rig.until(noticed)
    await rig.owner.patch(WORKLOAD, spec={"profile": None})


DRILLS = {
    "nodes cannot be watched": _nodes_unwatched,
    "hub lost": _hub_lost,
    "broken workload": _spec_broken,
    OUTAGE: _operators_down,
}


def drills_for(rig: Rig) -> list[str]:
    return [kind for kind in DRILLS if kind != ("broken workload" if rig.hub else "hub lost")]


async def drill(rig: Rig, kind: str) -> None:
    witness, outage = rig.witness, kind == OUTAGE
    world, began = witness.world, time.time()
    if not (lent := [pod.node for pod in world.staying() if pod.node]):
        return
    node = max(lent, key=lent.count)
    async with DRILLS[kind](rig) as noticed:
        known = time.time()
        # Two borrowers have to go, and neither leaves before both have been told to.
        gpus = witness.world.room(node) + min(lent.count(node), 2)
        with stuck_drains(rig, node) as slow:
            name = await rig.owner.submit(gpus, preempts=outage, node=node)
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
