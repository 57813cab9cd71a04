"""Every write that the operator makes, but for its lease."""

import time
from collections.abc import Callable
from typing import Protocol

import attrs
import msgspec

from gpupoold.api import names
from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.start import Start
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.kube.client import ApiError, Client, Json, path_of
from gpupoold.objects.resources import CustomObject, read_pool


def same_terms(one: GPUPool, other: GPUPool) -> bool:
    return attrs.evolve(one, status=other.status) == other


class Writer(Protocol):
    async def is_current(self, pool: GPUPool) -> bool: ...
    async def create(self, start: Start, still_right: Callable[[], bool]) -> None: ...
    async def exists(self, borrower: str) -> bool: ...
    async def delete(self, borrower: Borrower, *, force: bool, timeout: float) -> None: ...
    async def status(self, resource: GPUPool | InferenceWorkload, status: Json) -> None: ...
    async def event(self, event: Json) -> None: ...


class ClusterWriter:
    def __init__(self, client: Client, namespace: str, leading: Callable[[], bool]) -> None:
        self._client = client
        self._namespace = namespace
        self._pods = path_of("v1", "pods", namespace)
        self._leading = leading

    async def is_current(self, pool: GPUPool) -> bool:
        """Asks the server, since a watch that has just gone silent looks like a quiet one."""
        path = path_of(names.POOL_API, "gpupools", pool.namespace, pool.name)
        stored = await self._unless_gone("GET", path)
        return stored is not None and same_terms(
            read_pool(msgspec.convert(stored, CustomObject)), pool
        )

    async def create(self, start: Start, still_right: Callable[[], bool]) -> None:
        manifest = borrower_manifest(start, time.time())
        await self._client.call(
            "POST", self._pods, manifest, allowed=lambda: self._leading() and still_right()
        )

    async def exists(self, borrower: str) -> bool:
        return bool(await self._unless_gone("GET", f"{self._pods}/{borrower}"))

    async def delete(self, borrower: Borrower, *, force: bool, timeout: float) -> None:
        """The UID keeps a pod that has taken its name safe."""
        options: Json = {"preconditions": {"uid": borrower.uid}}
        if force:
            options["gracePeriodSeconds"] = 0
        path = f"{self._pods}/{borrower.name}"
        await self._unless_gone("DELETE", path, options, timeout)

    async def status(self, resource: GPUPool | InferenceWorkload, status: Json) -> None:
        if isinstance(resource, GPUPool):
            path = path_of(names.POOL_API, "gpupools", resource.namespace, resource.name)
        else:
            path = path_of(
                names.WORKLOAD_API, "inferenceworkloads", resource.namespace, resource.name
            )
        patch: list[Json] = [
            {"op": "test", "path": "/metadata/uid", "value": resource.uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        await self._unless_gone("PATCH", f"{path}/status", patch)

    async def event(self, event: Json) -> None:
        await self._unless_gone("POST", path_of("v1", "events", self._namespace), event)

    async def _unless_gone(
        self, method: str, path: str, body: Json | list[Json] | None = None, timeout: float = 10
    ) -> Json | None:
        try:
            return await self._client.call(
                method, path, body, timeout=timeout, allowed=self._leading
            )
        except ApiError as error:
            if error.status in (404, 409):
                return None
            raise
