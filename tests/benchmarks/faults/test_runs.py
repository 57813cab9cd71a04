"""Short runs of the fault benchmark, on control planes of their own."""

from random import Random

import pytest

from benchmarks.faults import tenants
from benchmarks.faults.campaign import calm, clients, judge, reopen, storm
from benchmarks.faults.catalogue import FAULTS
from benchmarks.faults.drills import drill, drills_for
from benchmarks.faults.history import Ending
from benchmarks.faults.layout import CAP, NODES, POOLS
from benchmarks.faults.rig import assemble
from benchmarks.faults.traps import JOBS, TIED, spring
from benchmarks.faults.world import total
from tests.support import eventually

PATIENCE = 120

pytestmark = pytest.mark.timeout(900)


async def test_no_promise_is_broken_by_a_storm_of_every_fault(binaries):
    chance = Random(1)
    async with assemble(binaries, remote=True, patience=PATIENCE) as rig, clients(rig):

        async def ran():
            return (await judge(rig)).judged["tenants that ran"]

        for trap in (TIED, JOBS):
            assert await reopen(rig)
            await spring(rig, trap)
        await eventually(ran, 1 + 5 + 2)  # the impostor, and those of each trap that can
        assert await reopen(rig)
        await calm(rig)
        await storm(rig, chance.sample(list(FAULTS), len(FAULTS)), chance)
        await calm(rig)
        for kind in drills_for(rig):
            assert await reopen(rig), "lending did not resume"
            await drill(rig, kind)
        verdict = await judge(rig)

        assert verdict.violations == []
        assert rig.crashes() == []
        # The other faults need a moment that may not come.
        certain = {"operator kill -9", "leader frozen until deposed", *drills_for(rig)}
        certain |= {kind for kind in FAULTS if kind.endswith(" restart")}
        assert certain <= {fault.kind for fault in rig.history.faults if fault.hit}
        assert all(verdict.judged[it] for it in ("starts", "drains", f"requests {Ending.COMPLETE}"))


async def test_the_checker_catches_an_operator_that_is_broken_in_four_ways(binaries):
    sabotage = "ignores-the-cap", "touches-nodes", "empties-the-node", "ignores-volumes"
    async with assemble(binaries, remote=False, patience=PATIENCE, sabotage=sabotage) as rig:

        async def broken():
            return {violation.promise for violation in (await judge(rig)).violations}

        await eventually(lambda: total(rig.witness.world.staying(pool="pool-2")) > CAP)
        await eventually(broken, {4})

        await rig.owner.limit(*POOLS, cap=8)
        await eventually(lambda: any(map(rig.witness.world.free, NODES)), False)
        await calm(rig)
        nodes = [pod.node for pod in rig.witness.world.staying()]
        await rig.owner.submit(tenants.pinned, 1, max(nodes, key=nodes.count))
        await eventually(broken, {1, 3, 4})

        # It takes the free node in zone c or b for room, so it drains nothing in zone a.
        await rig.owner.dismiss_all()
        await rig.owner.limit("pool-2", closed="brake")
        await eventually(lambda: rig.witness.world.borrowers(pool="pool-2"), [])
        await eventually(lambda: any(map(rig.witness.world.free, ("gpu-1", "gpu-6"))), False)
        name = await rig.owner.submit(tenants.zonal_volume, 3, "gpu-1")
        await eventually(lambda: rig.witness.world.pods[name].unschedulable)
        rig.patience = 3  # no wait would be long enough
        await calm(rig)
        assert await broken() == {1, 2, 3, 4}

        # The real scheduler agrees that only lending was in its way.
        await rig.owner.limit(*POOLS, closed="brake")
        await eventually(lambda: rig.witness.world.pods[name].ready)
