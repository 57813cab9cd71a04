"""Storms of overlapping faults, each followed by a calm spell in which all must come right."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from copy import copy
from random import Random

import attrs
import structlog

from benchmarks.faults.catalogue import FAULTS, WATCHED, start_operator, watch_of
from benchmarks.faults.check import check, unmet
from benchmarks.faults.clients import keep_asking, uncounted
from benchmarks.faults.history import KEPT_FOR_NEXT_TRY, Calm, History, Verdict
from benchmarks.faults.layout import MODELS, POOLS
from benchmarks.faults.rig import Rig
from tests.support.audit import audit_log

log = structlog.get_logger(__name__)

_AT_ONCE = 5
_IN_A_ROW = 3  # of faults that wait for each other, or a storm would end in a long, thin tail
_OWNERS_PACE = 0.6  # the longest pause between two things that the owner does


def draw(rig: Rig, chance: Random, count: int) -> list[str]:
    absent = "workloads" if rig.hub else "hub"
    kinds = [kind for kind in FAULTS if FAULTS[kind].takes != absent]
    drawn: list[str] = []
    while len(drawn) < count:
        (kind,) = chance.choices(kinds, [FAULTS[kind].weight for kind in kinds])
        takes = FAULTS[kind].takes
        if not takes or sum(FAULTS[each].takes == takes for each in drawn) < _IN_A_ROW:
            drawn.append(kind)
    return drawn


@asynccontextmanager
async def clients(rig: Rig) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as tasks:
        asking = tasks.create_task(keep_asking(rig))
        yield
        asking.cancel()


async def storm(rig: Rig, kinds: Sequence[str], chance: Random) -> None:
    """The seed fixes what is tried, and in which order. How it interleaves is up to the machine."""
    lanes, locks = asyncio.Semaphore(_AT_ONCE), defaultdict(asyncio.Lock)
    taken: set[str] = set()

    async def inject(kind: str, seed: float) -> None:
        takes = FAULTS[kind].takes
        async with locks[takes or seed], lanes:
            if not takes:  # these need a server that answers, at least at first
                await rig.until(lambda: "plane" not in taken)
            began = time.time()
            taken.add(takes)
            rig.note(kind, began, await FAULTS[kind].inject(rig, Random(seed)))
            taken.discard(takes)

    owners_chance = Random(chance.random())
    async with asyncio.TaskGroup() as tasks:
        faults = [tasks.create_task(inject(kind, chance.random())) for kind in kinds]
        while not all(fault.done() for fault in faults):
            await rig.owner.act(owners_chance)
            await asyncio.sleep(owners_chance.uniform(0, _OWNERS_PACE))
    for replica in rig.operators:
        await start_operator(rig, replica)


async def calm(rig: Rig) -> None:
    """Lasts until nothing is amiss, or patience runs out. The checker judges how it ended."""
    began, witness = time.monotonic(), rig.witness

    async def counted() -> bool:
        return not await uncounted(rig)

    async def settled() -> bool:
        await witness.catch_up()
        return not any(unmet(witness.world))

    async def routed() -> bool:
        known = await rig.gateway.metric("gpupoold_gateway_replicas")
        return await settled() and known == sum(pod.ready for pod in witness.world.staying())

    seconds, since = rig.patience, rig.history.last_calm(witness.revision).since
    if await rig.until(settled):
        seconds, heard = time.monotonic() - began, witness.revision
        if await _all_heard(rig) and await rig.until(lambda: _nothing_owed(rig)):
            since = heard
        await rig.until(routed)
    revision = witness.revision
    missing = 0 if await rig.until(counted) else await uncounted(rig)
    log.info("calm", settled_in=round(seconds, 1), took=round(time.monotonic() - began, 1))
    rig.history.calms.append(Calm(since, revision, time.time(), seconds, missing))


async def reopen(rig: Rig) -> bool:
    """Takes every tenant and limit away. Returns whether each pool and workload resumes."""
    await rig.owner.dismiss_all()
    await rig.owner.limit(*POOLS)
    await rig.witness.catch_up()

    def resumed() -> bool:
        ready = [pod for pod in rig.witness.world.staying() if pod.ready]
        return {name for pod in ready for name in (pod.pool, pod.workload)} == {*POOLS, *MODELS}

    return await rig.until(resumed, rig.patience + KEPT_FOR_NEXT_TRY)


async def judge(rig: Rig) -> Verdict:
    await rig.witness.catch_up()
    rig.history.writes = audit_log(rig.cluster.plane).writes()
    # It can take seconds, and the proxies, engines and clients all need the event loop.
    fields = attrs.asdict(rig.history, recurse=False)
    return await asyncio.to_thread(check, History(**{k: copy(v) for k, v in fields.items()}))


async def _all_heard(rig: Rig) -> bool:
    """A watch that is cut resumes from the last change that its operator has taken in."""
    touched = dict(rig.witness.touched)
    marks = [len(replica.proxy.calls) for replica in rig.operators]

    def behind() -> Iterator:
        for replica, mark in zip(rig.operators, marks, strict=True):
            for resource in touched.keys() & set(WATCHED):
                watches = filter(watch_of(resource), replica.proxy.calls[mark:])
                if all(int(w.query["resourceVersion"]) < touched[resource] for w in watches):
                    yield replica, resource

    async def heard() -> bool:
        for replica, resource in behind():
            replica.proxy.cut(watch_of(resource))
        return await rig.until(lambda: not any(behind()), 1)

    return await rig.until(heard)


async def _nothing_owed(rig: Rig) -> bool:
    """Whether there is a leader, and every drain that it has decided on has ended."""
    leader = rig.leader()
    return bool(leader) and not await leader.daemon.metric("gpupoold_gpus", state="draining")
