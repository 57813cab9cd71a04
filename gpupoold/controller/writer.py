"""Every write that the operator makes, but for its lease."""

import time
from collections.abc import Callable
from typing import Protocol

import msgspec

from gpupoold.api import Json
from gpupoold.api.names import DRA_API
from gpupoold.api.resources.crds import POOL, WORKLOAD
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.start import Start
from gpupoold.borrower.claim import claim_manifest, has_claim, owner_patch
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.controller.env_sources import check_env_sources
from gpupoold.kube.client import ApiError, Client, path_of
from gpupoold.objects.resources import CustomObject, read_pool
from gpupoold.policy.state.ledger import Drain
from gpupoold.policy.state.resources import same_but_for_status


class ClaimFailed(Exception):
    """A borrower's pod was created, and its claim may not have been, or not have become its own."""


class Writer(Protocol):
    dry_run: bool

    async def is_current(self, pool: GPUPool) -> bool: ...
    async def create(self, start: Start, still_right: Callable[[], bool]) -> None: ...
    async def exists(self, borrower: str) -> bool: ...
    async def delete(self, drain: Drain, *, force: bool, timeout: float) -> None: ...
    async def status(self, resource: GPUPool | InferenceWorkload, status: Json) -> None: ...
    async def event(self, event: Json) -> None: ...
    async def config_map(self, manifest: Json) -> None: ...


class ClusterWriter:
    dry_run = False

    def __init__(self, client: Client, namespace: str, leading: Callable[[], bool]) -> None:
        self._client = client
        self._namespace = namespace
        self._pods = path_of("v1", "pods", namespace)
        self._leading = leading

    async def is_current(self, pool: GPUPool) -> bool:
        """Asks the server, since a watch that has just gone silent looks like a quiet one."""
        path = path_of(POOL.api_version, POOL.plural, pool.namespace, pool.name)
        stored = await self._unless_gone("GET", path)
        now = stored and read_pool(msgspec.convert(stored, CustomObject))
        return bool(now and same_but_for_status(now, pool))

    async def create(self, start: Start, still_right: Callable[[], bool]) -> None:
        manifest = borrower_manifest(start, time.time())
        await check_env_sources(self._client, manifest, start.workload)
        pod = await self._client.call(
            "POST", self._pods, manifest, allowed=lambda: self._leading() and still_right()
        )
        if has_claim(start):
            # This is not fenced: the pod exists, and a new leader would only have to drain it.
            path, uid = path_of(DRA_API, "resourceclaims", self._namespace), pod["metadata"]["uid"]
            try:
                if start.joins:
                    await self._client.patch(f"{path}/{start.joins}", owner_patch(start, uid))
                else:
                    await self._client.create(path, claim_manifest(start, uid))
            except ApiError as error:
                raise ClaimFailed(error) from None

    async def exists(self, borrower: str) -> bool:
        return bool(await self._unless_gone("GET", f"{self._pods}/{borrower}"))

    async def delete(self, drain: Drain, *, force: bool, timeout: float) -> None:
        """It names the UID, so that it cannot hit another pod that has taken the name."""
        options: Json = {"preconditions": {"uid": drain.borrower.uid}}
        if force or drain.grace:
            options["gracePeriodSeconds"] = 0 if force else drain.grace
        path = f"{self._pods}/{drain.borrower.name}"
        await self._unless_gone("DELETE", path, options, timeout)

    async def status(self, resource: GPUPool | InferenceWorkload, status: Json) -> None:
        kind = POOL if isinstance(resource, GPUPool) else WORKLOAD
        path = path_of(kind.api_version, kind.plural, resource.namespace, resource.name)
        patch: list[Json] = [
            {"op": "test", "path": "/metadata/uid", "value": resource.uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        await self._unless_gone("PATCH", f"{path}/status", patch)

    async def event(self, event: Json) -> None:
        await self._unless_gone("POST", path_of("v1", "events", self._namespace), event)

    async def config_map(self, manifest: Json) -> None:
        """Replaces the one that its metadata was read from, or else creates it."""
        meta = manifest["metadata"]
        method, name = ("PUT", meta["name"]) if "resourceVersion" in meta else ("POST", "")
        path = path_of("v1", "configmaps", self._namespace, name)
        await self._client.call(method, path, manifest, allowed=self._leading)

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
