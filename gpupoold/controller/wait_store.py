"""Keeps the records of tenants' waits in a ConfigMap, which outlives Events, pods and leaders."""

import asyncio
import time
from contextlib import suppress

import msgspec
import structlog

from gpupoold.api import Json, names
from gpupoold.api.records.waits import Wait
from gpupoold.controller.writer import Writer
from gpupoold.kube.client import ApiError, Client, path_of
from gpupoold.kube.queue import WorkQueue
from gpupoold.objects.wait_log import CONFIG_MAP, MAX_BYTES, WaitLog
from gpupoold.policy.actions import TenantWaited
from gpupoold.settings.units import format_time

log = structlog.get_logger(__name__)

# Seconds between two writes, from an empty ConfigMap to a full one: etcd keeps each for minutes.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 5.0
_AFTER_A_REFUSAL = 30.0
_LAST_WRITE = 3.0  # seconds for which it may hold up a shutdown
_EPOCH = format_time(0)


def dated(waited: TenantWaited, wall: float) -> Wait:
    """Adds the time before this leader saw the tenant ask for room, such as that in a queue."""
    ended, seconds = wall - waited.ago, waited.wait.waited_seconds
    if waited.since > 0:  # which Kubernetes has rounded down to a second
        seconds = max(seconds, round(ended - waited.since - 1, 3))
    return msgspec.structs.replace(waited.wait, ended=format_time(ended), waited_seconds=seconds)


async def fetch_config_map(client: Client, namespace: str) -> Json | None:
    try:
        return await client.get(path_of("v1", "configmaps", namespace, CONFIG_MAP))
    except ApiError as error:
        if error.status != 404:
            raise
        return None


class WaitStore:
    def __init__(self, client: Client, writer: Writer, namespace: str) -> None:
        self._client = client
        self._writer = writer
        self._namespace = namespace
        self._queue = WorkQueue("waits")
        self._since = format_time(time.time())  # of the records, if there are no earlier ones
        self._new: list[Wait] = []
        self._unwritten = WaitLog(_EPOCH)  # which bounds them while writes fail
        self._refused = False

    def add(self, wait: Wait) -> None:
        self._new.append(wait)
        self._queue.add(CONFIG_MAP)

    async def run(self) -> None:
        self._queue.add(CONFIG_MAP)  # so that it says from when on no tenant has waited
        await self._queue.run(self._write)

    async def flush(self) -> None:
        """Call this once `run` has ended."""
        if self._new or self._unwritten.waits:
            with suppress(ApiError, TimeoutError):  # the log has them too
                await asyncio.wait_for(self._write(CONFIG_MAP), _LAST_WRITE)

    async def _write(self, key: str) -> float:
        self._unwritten.add(self._new)
        self._new = []
        try:
            size = await self._merge()
        except ApiError as error:
            if error.status not in (400, 403, 422):
                raise
            if not self._refused:
                advice = "`gpupoold explain` will not find them; the Helm chart lists the rights"
                log.warning("cannot store tenants' waits", cause=str(error), detail=advice)
            self._refused = True
            self._queue.add(key)
            return _AFTER_A_REFUSAL
        self._unwritten, self._refused = WaitLog(_EPOCH), False
        self._since = format_time(time.time())
        return size and max(_SHORTEST_PAUSE, _LONGEST_PAUSE * size / MAX_BYTES)

    async def _merge(self) -> int:
        """Returns the size of the records that it wrote. A conflict is an error, and is retried."""
        stored = await fetch_config_map(self._client, self._namespace) or {}
        waits, damage = WaitLog(self._since), ""
        try:
            waits = WaitLog.read(stored.get("data", {})) if stored else waits
        except ValueError as error:
            damage = str(error)
        waits.extend(self._unwritten)
        if (data := waits.data) == stored.get("data"):
            return 0
        new = {"name": CONFIG_MAP, "labels": {names.MANAGED_BY: names.MANAGER}}
        await self._writer.config_map({"metadata": stored.get("metadata", new), "data": data})
        if damage:
            log.warning("replaced the damaged records of waits", name=CONFIG_MAP, cause=damage)
        return len(data["waits"])
