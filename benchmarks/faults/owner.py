"""The cluster's owner: runs tenants, changes the pools' limits, and never gives up on a write."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks.faults import layout, tenants
from benchmarks.faults.layout import CAP, GPUS, HOSTNAME, IMPOSTOR, NODES, POOLS, WORKLOADS
from benchmarks.faults.witness import Witness
from gpupoold.api import names
from gpupoold.api.schema.convert import merge_patch
from gpupoold.kube.client import ApiError, path_of
from gpupoold.sandbox import devices, objects
from gpupoold.sandbox.cluster import Cluster

_MOST_TENANTS = 8
_NO_SCHEDULER = tenants.names_its_node, tenants.gang  # none that could allocate their claims
_KINDS = {  # with their weights
    tenants.anywhere: 3,
    partial(tenants.anywhere, preempts=True): 3,
    tenants.pinned: 1,
    partial(tenants.pinned, preempts=True): 1,
    tenants.zonal_volume: 2,
    tenants.late_volume: 2,
    tenants.spread: 2,
    tenants.names_its_node: 2,
    tenants.gang: 2,
    partial(tenants.gang, count=3): 1,
    tenants.queued: 3,
    tenants.over_quota: 1,
    tenants.odd_fields: 1,
    tenants.odd_requests: 1,
    tenants.odd_counts: 1,
}


class Owner:
    def __init__(self, cluster: Cluster, witness: Witness, *, embedded: bool, dra: bool) -> None:
        self.dra = dra
        self.pools = {name: layout.pool(name) for name in POOLS}
        self.workloads = WORKLOADS if embedded else []
        self._cluster = cluster
        self._witness = witness
        self._tenants: dict[str, list[dict]] = {}
        self._numbers = itertools.count(1)

    async def open(self) -> None:
        impostor = IMPOSTOR
        if self.dra:  # only a scheduler allocates a claim, so its pod cannot name a node
            pin = {"nodeName": None, "nodeSelector": {HOSTNAME: IMPOSTOR["spec"]["nodeName"]}}
            impostor, own = (
                merge_patch(IMPOSTOR, {"spec": pin}),
                devices.template("gpus-1", devices.request()),
            )
            own["metadata"]["namespace"] = names.DEFAULT_NAMESPACE
            await self.create(*devices.installation(), own)
        await self.create(*map(layout.node, NODES), impostor, *self.pools.values(), *self.workloads)

    async def create(self, *manifests: dict) -> None:
        for manifest in devices.with_claims(*manifests) if self.dra else manifests:
            await insist(partial(self._cluster.create, manifest), 409)

    async def delete(self, manifest: dict, grace: int | None = None) -> None:
        await insist(partial(self._cluster.delete, manifest, grace), 404)

    async def patch(self, manifest: dict, **patch: object) -> None:
        await insist(partial(self._cluster.patch, manifest, **patch), 404)

    def new_name(self) -> str:
        return f"tenant-{next(self._numbers)}"

    async def submit(self, kind: Callable, gpus: int, node: str = "", **fields: object) -> str:
        """`kind` is a function of `tenants`."""
        name = self.new_name()
        if self.dra and getattr(kind, "func", kind) in _NO_SCHEDULER:
            kind = tenants.pinned if node else tenants.anywhere
        self._tenants[name] = kind(name, gpus, node, **fields)
        await self.create(*self._tenants[name])
        return name

    async def dismiss(self, name: str) -> None:
        for manifest in reversed(self._tenants.pop(name)):
            await self.delete(manifest)
        await self._delete_pods(f"{tenants.JOB}={name}")

    async def dismiss_all(self) -> None:
        for name in list(self._tenants):
            await self.dismiss(name)
        await self._delete_pods("")  # a controller may have made one more as its job was deleted

    async def _delete_pods(self, selector: str) -> None:
        path, query = path_of("v1", "pods", "default"), {"labelSelector": selector}
        await insist(partial(self._cluster.client.call, "DELETE", path, query=query))

    async def limit(self, *pools: str, cap: int = CAP, closed: str = "") -> None:
        """`closed` is "brake", "inference" or "blackout"."""
        # So long that no jump of a clock leaves it.
        days = (datetime.now(UTC) + timedelta(days=offset) for offset in (-3, 3))
        start, end = (f"{day:%Y-%m-%d}T00:00" for day in days)
        patch = {
            "metadata": {"annotations": {names.PAUSED: "true" if closed == "brake" else None}},
            "spec": {
                "capacity": {"maxGPUs": cap},
                "workloads": {"inference": closed != "inference"},
                "schedule": {
                    "blackouts": [{"start": start, "end": end}] if closed == "blackout" else None
                },
            },
        }
        for name in pools:
            self.pools[name] = merge_patch(self.pools[name], patch)
            await self.patch(self.pools[name], **patch)

    async def provoke(self, chance: random.Random, *, drain: bool) -> None:
        """Gives the operator a reason to drain a borrower, or else to replace one."""
        world = self._witness.world
        ready = [pod for pod in world.staying() if pod.ready]
        if not (borrower := ready and chance.choice(ready)):
            await self.limit(*POOLS)
        elif drain:
            await self.submit(tenants.pinned, max(world.room(borrower.node), 0) + 1, borrower.node)
        else:
            await self.delete(objects.tenant(borrower.name, namespace=names.DEFAULT_NAMESPACE))

    async def act(self, chance: random.Random) -> None:
        """One thing that an owner might do."""
        draw, pool = chance.random(), chance.choice(POOLS)
        closed = [name for name, each in self._witness.world.pools.items() if each.closed]
        if draw < 0.06:
            await self.limit(pool, closed=chance.choice(("brake", "inference", "blackout")))
        elif draw < 0.25:
            await self.limit(*closed or [pool], cap=chance.choice((2, 4, 5, CAP, CAP, 8, 8)))
        elif draw < 0.28 and self.workloads:
            spoiled = {"stableSpec": {"replicas": "many"}}
            await self.patch(chance.choice(self.workloads), status=spoiled)
        elif len(self._tenants) >= chance.randint(2, _MOST_TENANTS):
            await self.dismiss(chance.choice(list(self._tenants)))
        else:
            (kind,) = chance.choices(list(_KINDS), list(_KINDS.values()))
            gpus = chance.choice((1, 1, 2, 2, 3, 3, GPUS, GPUS, GPUS + 1))
            await self.submit(kind, gpus, chance.choice(list(NODES)))


async def insist(request: Callable[[], Awaitable[object]], *done: int) -> None:
    """Repeats it until it succeeds, or gets one of the statuses in `done`."""
    while True:
        try:
            await request()
            return
        except ApiError as error:
            if error.status in done:
                return
            if error.status in (400, 422):
                raise
        await asyncio.sleep(0.1)
