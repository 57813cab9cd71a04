"""Watches other schedulers' objects, in the newest version that the cluster serves, if any."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from gpupoold.api.records.schedulers import SchedulerObject
from gpupoold.kube.client import ApiError, Client
from gpupoold.kube.informer import Informer
from gpupoold.kube.wire import Page
from gpupoold.objects.schedulers import gangs, kueue, volcano

OnChange = Callable[[SchedulerObject | None, SchedulerObject | None], None]


class Source(NamedTuple):
    group: str
    versions: tuple[str, ...]  # newest first
    resource: str
    wire: Any
    record: Callable[[Any], SchedulerObject | None]

    def path(self, version: str) -> str:
        return f"/apis/{self.group}/{version}/{self.resource}"


_KUEUE = "kueue.x-k8s.io", ("v1", "v1beta2", "v1beta1")
_VOLCANO = "scheduling.volcano.sh", ("v1beta1",)
_VOLCANO_JOBS = "batch.volcano.sh", ("v1alpha1",)
_COSCHEDULING = "scheduling.x-k8s.io", ("v1alpha1",)
_KAI = "scheduling.run.ai", ("v2alpha2",)
_NATIVE = "scheduling.k8s.io", ("v1", "v1beta1", "v1alpha3", "v1alpha2")
_NATIVE_1_35 = "scheduling.k8s.io", ("v1alpha1",)

SOURCES = (
    Source(*_KUEUE, "workloads", kueue.KueueWorkload, kueue.read_kueue_workload),
    Source(*_KUEUE, "resourceflavors", kueue.KueueFlavor, kueue.read_kueue_flavor),
    Source(*_VOLCANO, "podgroups", volcano.VolcanoGroup, volcano.read_volcano_group),
    Source(*_VOLCANO, "queues", volcano.VolcanoQueue, volcano.read_volcano_queue),
    Source(*_VOLCANO_JOBS, "jobs", volcano.VolcanoJob, volcano.read_volcano_job),
    Source(*_COSCHEDULING, "podgroups", gangs.CoschedulingGroup, gangs.read_coscheduling_group),
    Source(*_KAI, "podgroups", gangs.KaiGroup, gangs.read_kai_group),
    Source(*_NATIVE, "podgroups", gangs.NativeGroup, gangs.read_native_group),
    Source(*_NATIVE_1_35, "workloads", gangs.NativeWorkload, gangs.read_native_workload),
)


_DISCOVERY_KEPT = 4.0  # seconds: less than an absent resource's wait between looks


class _Discovery:
    """One request answers for every source, since most clusters have none of them."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._asking = asyncio.Lock()
        self._asked = -math.inf
        self._served: set[str] = set()

    async def versions(self, source: Source) -> list[str]:
        async with self._asking:
            if time.monotonic() - self._asked > _DISCOVERY_KEPT:
                groups = (await self._client.get("/apis")).get("groups", ())
                self._served = {v["groupVersion"] for group in groups for v in group["versions"]}
                self._asked = time.monotonic()
        return [each for each in source.versions if f"{source.group}/{each}" in self._served]


class _Discovering(Informer[SchedulerObject]):
    def __init__(
        self,
        client: Client,
        discovery: _Discovery,
        source: Source,
        on_change: OnChange,
        on_health: Callable[[], None],
    ) -> None:
        path, wire, record = source.path(source.versions[0]), source.wire, source.record
        super().__init__(client, path, wire, record, on_change, optional=True, on_health=on_health)
        self._discovery = discovery
        self._source = source

    async def _page(self, token: str) -> Page:
        if not token:
            self.path = self._source.path(await self._served_version())
        return await super()._page(token)

    async def _served_version(self) -> str:
        """Anyone may read discovery, so a 403 after it is about something that really is there."""
        group, resource = self._source.group, self._source.resource
        for version in await self._discovery.versions(self._source):
            listing = await self._client.get(f"/apis/{group}/{version}")
            if any(each["name"] == resource for each in listing.get("resources") or ()):
                return version
        raise ApiError(404, f"{resource}.{group} is not served")


def scheduler_informers(
    client: Client, on_change: OnChange, on_health: Callable[[], None]
) -> list[Informer[SchedulerObject]]:
    discovery = _Discovery(client)
    return [_Discovering(client, discovery, source, on_change, on_health) for source in SOURCES]
