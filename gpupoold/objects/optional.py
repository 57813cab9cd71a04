"""Watches objects that a cluster may not have, in the newest version that it serves."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpupoold.kube.client import ApiError, Client
from gpupoold.kube.informer import Informer
from gpupoold.objects.unreadable import read_unreadable

_DISCOVERY_KEPT = 4.0  # seconds: less than an absent resource's wait between looks


class Source(NamedTuple):
    group: str
    resource: str
    versions: tuple[str, ...]  # newest first
    wire: Any
    record: Callable[..., object]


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


def optional_informers(
    client: Client, on_change: Callable[[Any, Any], None], on_health: Callable[[], None]
) -> Callable[[Source], Informer[Any]]:
    """Returns a function that makes them."""
    discovery = _Discovery(client)
    watch = partial(Informer, client, on_change=on_change, optional=True, on_health=on_health)

    def informer(of: Source) -> Informer[Any]:
        newest = f"/apis/{of.group}/{of.versions[0]}/{of.resource}"
        kind = re.sub("(?<=ss)es$|s$", "", re.sub("ies$", "y", of.resource))
        unreadable = partial(read_unreadable, f"{kind}.{of.group}")
        discover = partial(discovery.served_path, of)
        return watch(newest, of.wire, of.record, discover=discover, unreadable=unreadable)

    return informer
