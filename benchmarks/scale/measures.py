"""Each measurement that is made on a rig."""

import asyncio
import gc
import time
from datetime import UTC, datetime

from benchmarks.scale.rig import cpu_seconds, until
from gpupoold.api import names
from gpupoold.api.records import Shape
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.controller.informers import Informers
from gpupoold.kube.client import path_of
from gpupoold.policy.core import Core
from gpupoold.policy.reclaim.search import find_room
from gpupoold.policy.settings import OperatorSettings
from tests.support.audit import audit_log

NAMESPACE = names.DEFAULT_NAMESPACE
_PATIENCE = 600
_PODS_LISTED = '"path": "/api/v1/pods", "records"'  # in the operator's log


async def idle(rig, seconds):
    """Percent of a core, and writes other than to the lease."""
    audit = audit_log(rig.cluster.plane)

    async def quiet():
        return not await rig.operator.metric("gpupoold_queue_depth")

    await until(quiet)
    await asyncio.sleep(20)  # the operator checks on each start after this long
    audit.forget()
    before = cpu_seconds(rig.operator)
    await asyncio.sleep(seconds)
    used = cpu_seconds(rig.operator) - before
    return 100 * used / seconds, sum(w.resource != "leases" for w in audit.writes(user="gpupoold"))


async def _probe_while(rig, going):
    """One at a time, or the scheduler would bind one in the room that was freed for another."""
    probes = []
    while going(probes):
        await rig.bound(pod := await rig.reclaim())
        probes.append(pod["metadata"]["name"])
    return probes


def _delays(rig, probes):
    """Milliseconds from the API server's receipt of each verdict to its receipt of our DELETE."""
    verdicts, deletes = {}, {}
    for write in audit_log(rig.cluster.plane).writes(resource="pods"):
        if write.user == "scheduler" and write.subresource == "status":
            verdicts.setdefault(write.name, write.received)
        elif write.user == "gpupoold" and write.verb == "delete":
            deletes[write.name] = write.received
    drains = rig.operator.lines("drain")
    victims = {line["detail"].rpartition("/")[2]: line["borrower"] for line in drains}
    # One that finds a GPU between two borrowers needs no drain, and gives no sample.
    delays = [
        (deletes[victims[name]] - verdicts[name]) * 1000 for name in probes if name in victims
    ]
    assert min(delays) > 0, "the scheduler was so slow that a drain came before its verdict"
    return delays


async def reclaim_while(rig, going):
    audit_log(rig.cluster.plane).forget()
    return _delays(rig, await _probe_while(rig, going))


async def reclaim_under_churn(rig, rate, count):
    """The delays, and the pod events a second that the operator really saw."""
    audit_log(rig.cluster.plane).forget()

    async def events():
        return await rig.operator.metric("gpupoold_watch_events_total", resource="pods")

    async with rig.churn(rate):
        before, began = await events(), time.monotonic()
        probes = await _probe_while(rig, lambda probes: len(probes) < count)
        seen = (await events() - before) / (time.monotonic() - began)
    return _delays(rig, probes), seen


async def reclaim_during_relists(rig, count):
    """A new leader lists afresh, so the lease is taken away until there are samples."""
    audit_log(rig.cluster.plane).forget()
    lease = path_of("coordination.k8s.io/v1", "leases", NAMESPACE, "gpupoold")
    stolen = {"spec": {"holderIdentity": "someone-else", "leaseDurationSeconds": 1}}

    def logged(text):
        return rig.operator.output.count(text)

    async def probe_through_one():
        takeovers, lists = logged('"leading"'), logged(_PODS_LISTED)

        async def leads_again():
            return logged('"leading"') > takeovers

        await rig.cluster.client.patch(lease, stolen)
        await until(leads_again, 0.05)
        probes = await _probe_while(rig, lambda _: logged(_PODS_LISTED) == lists)
        return probes[:-1]  # the list may have ended before the last one's verdict

    probes = []
    async with asyncio.timeout(_PATIENCE):
        while len(probes) < count:
            probes += await probe_through_one()
    return _delays(rig, probes)


async def gang_search(rig, gpus):
    """Milliseconds for each of 20 searches, on a ledger filled from this API server."""
    core = Core(NAMESPACE, OperatorSettings())
    informers = Informers(rig.cluster.client, core)
    watching = asyncio.create_task(informers.run())
    await informers.synced()
    watching.cancel()
    gc.freeze()  # as the operator does
    shape = Shape({"pods": 1, "cpu": 8000, names.NVIDIA_GPU: 8})
    gang = Demand("gang", "gang", "gang", (PodSet(shape, gpus // 8),))
    times = []
    for _ in range(20):
        began = time.perf_counter()
        room = find_room(core.ledger, gang)
        times.append((time.perf_counter() - began) * 1000)
        assert sum(victim.gpus for victim in room.victims) == gpus
    gc.unfreeze()
    return times


async def close_window(rig):
    """Borrowers at the start, seconds to spare at the close, and tenants' waits meanwhile."""
    cluster = rig.cluster
    borrowers = (await rig.status())["workloads"]
    close = -(-(time.time() + 40 + borrowers / 20) // 60) * 60
    start, end = (
        datetime.fromtimestamp(t, UTC).strftime("%Y-%m-%dT%H:%M") for t in (close, close + 86400)
    )
    await cluster.patch(rig.pool, spec={"schedule": {"blackouts": [{"start": start, "end": end}]}})

    async def draining():
        return (await rig.status())["phase"] != "Active"

    async def empty():
        return not (await cluster.client.get(path_of("v1", "pods", NAMESPACE), {"limit": 1}))[
            "items"
        ]

    async def wait_of_a_tenant():
        began = time.monotonic()
        await rig.bound(await rig.reclaim())
        return time.monotonic() - began

    await until(draining, 0.1)
    waits = []
    while not await empty():
        waits.append(asyncio.create_task(wait_of_a_tenant()))
        await asyncio.sleep(1)
    return borrowers, close - time.time(), await asyncio.gather(*waits)
