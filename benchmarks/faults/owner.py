"""The cluster's owner: runs tenants, changes the pool's limits, and never gives up on a write."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

from benchmarks.faults.witness import Witness
from gpupoold.api import names
from gpupoold.api.schema.convert import merge_patch
from gpupoold.kube.client import ApiError
from gpupoold.sandbox import objects
from gpupoold.sandbox.cluster import Cluster

NODES = {f"gpu-{number}": 4 for number in (1, 2, 3, 4)}
CAP = 12
GRACE = 8
WORKLOAD = objects.workload("chat", replicas=sum(NODES.values()))
MODEL = WORKLOAD["spec"]["model"]
# It has all the marks of a borrower but the owner, and keeps its node from ever being empty.
IMPOSTOR = objects.tenant(
    "impostor",
    namespace=names.DEFAULT_NAMESPACE,
    labels={
        names.MANAGED_BY: names.MANAGER,
        names.POOL_LABEL: "pool",
        names.WORKLOAD_LABEL: "chat",
    },
    nodeName="gpu-1",
)
_MOST_TENANTS = 4


class Owner:
    def __init__(self, cluster: Cluster, witness: Witness, *, embedded: bool) -> None:
        self.pool = objects.pool(capacity={"maxGPUs": CAP}, preemption={"gracePeriod": f"{GRACE}s"})
        self.resources = [WORKLOAD] if embedded else []
        self._cluster = cluster
        self._witness = witness
        self._tenants: list[dict] = []
        self._numbers = itertools.count(1)

    async def open(self) -> None:
        nodes = (objects.node(name, gpus) for name, gpus in NODES.items())
        await self.create(*nodes, IMPOSTOR, self.pool, *self.resources)

    async def create(self, *manifests: dict) -> None:
        for manifest in manifests:
            await _insist(lambda each=manifest: self._cluster.create(each), done=409)

    async def delete(self, manifest: dict, grace: int | None = None) -> None:
        await _insist(lambda: self._cluster.delete(manifest, grace), done=404)

    async def patch(self, manifest: dict, **patch: object) -> None:
        await _insist(lambda: self._cluster.patch(manifest, **patch), done=404)

    async def submit(self, gpus: int, *, preempts: bool = False, node: str = "") -> str:
        name = f"tenant-{next(self._numbers)}"
        pin = {"kubernetes.io/hostname": node} if node else None
        self._tenants.append(
            tenant := objects.tenant(name, gpus, preempts=preempts, nodeSelector=pin)
        )
        await self.create(tenant)
        return name

    async def dismiss_all(self) -> None:
        while self._tenants:
            await self.delete(self._tenants.pop())

    async def limit(self, *, cap: int = CAP, closed: str = "") -> None:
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
        self.pool = merge_patch(self.pool, patch)
        await self.patch(self.pool, **patch)

    async def provoke(self, chance: random.Random, *, drain: bool) -> None:
        """Gives the operator a reason to drain a borrower, or else to replace one."""
        world = self._witness.world
        ready = [pod for pod in world.staying() if pod.ready]
        if not (borrower := ready and chance.choice(ready)):
            await self.limit()
        elif drain:
            await self.submit(max(world.room(borrower.node), 0) + 1, node=borrower.node)
        else:
            await self.delete(objects.tenant(borrower.name, namespace=names.DEFAULT_NAMESPACE))

    async def act(self, chance: random.Random) -> None:
        """One thing that an owner might do."""
        draw = chance.random()
        if draw < 0.06:
            await self.limit(closed=chance.choice(("brake", "inference", "blackout")))
        elif draw < 0.3 or (draw < 0.5 and _is_closed(self._witness)):
            await self.limit(cap=chance.choice((4, 8, 10, CAP, CAP, 16, 16)))
        elif len(self._tenants) >= chance.randint(1, _MOST_TENANTS):
            await self.delete(self._tenants.pop(chance.randrange(len(self._tenants))))
        else:
            unschedulable = [(5, ""), (4, IMPOSTOR["spec"]["nodeName"])]
            pinned = chance.randint(1, 3), chance.choice(list(NODES))
            gpus, node = chance.choice(
                [*unschedulable, pinned, pinned, *((n, "") for n in (1, 2, 3, 4, 4))]
            )
            await self.submit(gpus, preempts=chance.random() < 0.4, node=node)


def _is_closed(witness: Witness) -> bool:
    return bool(witness.world.pool and witness.world.pool.closed)


async def _insist(request: Callable[[], Awaitable[object]], done: int) -> None:
    while True:
        try:
            await request()
            return
        except ApiError as error:
            if error.status == done:
                return
            if error.status in (400, 422):
                raise
        await asyncio.sleep(0.1)
