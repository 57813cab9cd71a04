"""Watches other schedulers' objects, in the newest version that the cluster serves, if any."""

import asyncio
import math
import time
from collections.abc import Callable

from gpupoold.api.records.schedulers import SchedulerObject
from gpupoold.kube.client import ApiError, Client
from gpupoold.kube.informer import Informer
from gpupoold.kube.wire import Page
from gpupoold.objects.schedulers.integrations import SOURCES
from gpupoold.objects.schedulers.wire import Source

OnChange = Callable[[SchedulerObject | None, SchedulerObject | None], None]

_DISCOVERY_KEPT = 4.0  # seconds: less than an absent resource's wait between looks


class _Discovery:
    """One request answers for every source, since most clusters have none of them."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._asking = asyncio.Lock()
        self._asked = -math.inf
        self._served: set[str] = set()

    async def served_path(self, source: Source) -> str:
        """Anyone may read discovery, so a 403 after it is about something that really is there."""
        async with self._asking:
            if time.monotonic() - self._asked > _DISCOVERY_KEPT:
                groups = (await self._client.get("/apis")).get("groups", ())
                self._served = {v["groupVersion"] for group in groups for v in group["versions"]}
                self._asked = time.monotonic()
        apis = (f"{source.group}/{version}" for version in source.versions)
        for api in [each for each in apis if each in self._served]:
            listing = await self._client.get(f"/apis/{api}")
            if any(each["name"] == source.resource for each in listing.get("resources") or ()):
                return f"/apis/{api}/{source.resource}"
        raise ApiError(404, f"{source.resource}.{source.group} is not served")


class _Discovering(Informer[SchedulerObject]):
    def __init__(
        self,
        client: Client,
        discovery: _Discovery,
        source: Source,
        on_change: OnChange,
        on_health: Callable[[], None],
    ) -> None:
        group, resource, versions, wire, record = source
        path = f"/apis/{group}/{versions[0]}/{resource}"
        super().__init__(client, path, wire, record, on_change, optional=True, on_health=on_health)
        self._discovery = discovery
        self._source = source

    async def _page(self, token: str) -> Page:
        if not token:
            self.path = await self._discovery.served_path(self._source)
        return await super()._page(token)


def scheduler_informers(
    client: Client, on_change: OnChange, on_health: Callable[[], None]
) -> list[Informer[SchedulerObject]]:
    discovery = _Discovery(client)
    return [_Discovering(client, discovery, source, on_change, on_health) for source in SOURCES]
