"""Asks with dry-run creates whether admission still gates, rewrites or refuses our pods."""

import time
from contextlib import suppress

from gpupoold.api import Json
from gpupoold.api.start import Start
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.controller.informers import Act
from gpupoold.kube.client import ApiError, Client, path_of
from gpupoold.kube.queue import WorkQueue
from gpupoold.objects.pods import read_admitted
from gpupoold.policy.core import Core
from gpupoold.policy.lending.recheck import Recheck, quota_rechecks, rechecks

_INTERVAL = 15.0


async def recheck_admission(client: Client, core: Core, act: Act) -> None:
    # A webhook may treat dry runs differently, so a pass counts again only after a fail.
    passed = set[str]()

    async def recheck(_: str) -> None:
        unbound = {each.workload for each in core.ledger.borrowers() if not each.bound}
        troubled = unbound | core.observed.health.errors.keys()
        # Between one pod and the next, a workload looks untroubled without being mended.
        bound = {each.workload for each in core.ledger.borrowers() if each.bound}
        passed.intersection_update(troubled | (core.leadership.desired.wanted.keys() - bound))
        for each in list(rechecks(core.view(time.monotonic(), time.time()))) if troubled else ():
            workload = each.start.workload.name
            with suppress(ApiError, ValueError):  # neither says what it would do to a pod
                if not await _passes(client, each):
                    passed.discard(workload)
                elif workload not in passed:
                    passed.add(workload)
                    act(core.admission_mended(workload, time.monotonic(), time.time()))
        if core.observed.health.quota_questions(time.monotonic()):
            await _recheck_quotas(client, core, act)
        queue.add_after("all", _INTERVAL)

    queue = WorkQueue("rechecks")
    queue.add_after("all", _INTERVAL)
    await queue.run(recheck)


async def _passes(client: Client, recheck: Recheck) -> bool:
    pod = await _dry_run(client, recheck.start, recheck.wall)
    return recheck.is_passed_by(read_admitted(pod, recheck.start.pool.namespace))


async def _recheck_quotas(client: Client, core: Core, act: Act) -> None:
    for start in list(quota_rechecks(core.view(time.monotonic(), time.time()))):
        try:
            await _dry_run(client, start, time.time())
            core.quota_answered(start, None, time.monotonic())
        except ApiError as error:
            core.quota_answered(start, str(error), time.monotonic())
        act([])


async def _dry_run(client: Client, start: Start, wall: float) -> Json:
    path, manifest = path_of("v1", "pods", start.pool.namespace), borrower_manifest(start, wall)
    return await client.call("POST", path, manifest, query={"dryRun": "All"})
