"""Short runs of the fault benchmark, on control planes of their own."""

from random import Random

import pytest

from benchmarks.faults.campaign import calm, clients, judge, reopen, storm
from benchmarks.faults.catalogue import FAULTS
from benchmarks.faults.drills import drill, drills_for
from benchmarks.faults.history import Ending
from benchmarks.faults.rig import assemble
from tests.support import eventually

PATIENCE = 120

pytestmark = pytest.mark.timeout(900)


async def test_no_promise_is_broken_by_a_storm_of_every_fault(binaries):
    chance = Random(1)
    async with assemble(binaries, remote=True, patience=PATIENCE) as rig, clients(rig):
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


async def test_the_checker_catches_an_operator_that_is_broken_in_three_ways(binaries):
    sabotage = "ignores-the-cap", "touches-nodes", "empties-the-node"
    async with assemble(binaries, remote=False, patience=PATIENCE, sabotage=sabotage) as rig:

        async def broken():
            return {violation.promise for violation in (await judge(rig)).violations}

        await eventually(lambda: sum(pod.ready for pod in rig.witness.world.staying()), 15)
        await eventually(broken, {4})

        await rig.owner.limit(cap=16)
        await calm(rig)
        await rig.owner.submit(1, preempts=False, node="gpu-2")
        await eventually(broken, {1, 3, 4})
