"""Watches other schedulers' objects, in the newest version that the cluster serves, if any."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from gpupoold.api.records import Unreadable
from gpupoold.api.records.schedulers import SchedulerObject
from gpupoold.kube.client import ApiError, Client
from gpupoold.kube.informer import Informer
from gpupoold.objects.schedulers.integrations import SOURCES
from gpupoold.objects.schedulers.wire import Source
from gpupoold.objects.unreadable import read_unreadable

_Record = SchedulerObject | Unreadable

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


def scheduler_informers(
    client: Client,
    on_change: Callable[[_Record | None, _Record | None], None],
    on_health: Callable[[], None],
) -> list[Informer[_Record]]:
    discovery = _Discovery(client)
    watch = partial(Informer, client, on_change=on_change, optional=True, on_health=on_health)
    informers: list[Informer[Any]] = []
    for each in SOURCES:
        newest = f"/apis/{each.group}/{each.versions[0]}/{each.resource}"
        discover = partial(discovery.served_path, each)
        kind = re.sub("ies$", "y", each.resource).removesuffix("s")
        unreadable = partial(read_unreadable, f"{kind}.{each.group}")
        informers.append(
            watch(newest, each.wire, each.record, discover=discover, unreadable=unreadable)
        )
    return informers
