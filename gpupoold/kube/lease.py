"""Leader election on a Lease. No process compares its clock with another's.

With the default duration of 15 s, counted from when the leader's last good renewal was sent:

     2 s  the leader renews, and goes on trying
     9 s  `held` turns false, which leaves the writes already sent 4 s to land
    13 s  the earliest that a standby takes over; it counts from when it saw that renewal
    14 s  the latest, since it polls every second
"""

import asyncio
import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

import structlog

from gpupoold.api import Json
from gpupoold.kube.client import ApiError, Client, path_of

log = structlog.get_logger(__name__)

NAME = "gpupoold"
_API = "coordination.k8s.io/v1"

# Shares of the lease's duration.
_POLL = 1 / 15
_RENEW = 2 / 15
_REQUEST = 4 / 15  # so that one hung request does not lose the lease
_HOLD = 9 / 15
_TAKE_OVER = 13 / 15


class Lease:
    """One contender. No two live processes may share an `identity`."""

    def __init__(self, client: Client, namespace: str, identity: str, duration: float) -> None:
        self._client = client
        self._leases = path_of(_API, "leases", namespace)
        self._path = f"{self._leases}/{NAME}"
        self._identity = identity
        self._duration = duration
        self._held_until = -math.inf
        self._seen: Json = {}
        self._written: Json | None = None  # the Lease, if our last write is known to have succeeded
        self._free_at = -math.inf
        self._failure = ""

    def held(self) -> bool:
        """Reads the clock, so it is right even in a process that has just woken from a freeze."""
        return time.monotonic() < self._held_until

    async def try_acquire(self) -> bool:
        """Takes or renews the lease if it may. A failure is logged, not raised."""
        try:
            await self._acquire_or_renew()
            self._failure = ""
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT and str(error) != self._failure:
                self._failure = str(error)
                log.warning("cannot claim the lease", cause=self._failure)
        return self.held()

    async def acquire(self) -> None:
        while not await self.try_acquire():  # noqa: ASYNC110 - the server is what is polled
            await asyncio.sleep(self._duration * _POLL)

    async def keep(self) -> None:
        """Renews the lease, and returns as soon as it is no longer held."""
        while self.held():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._held_until - time.monotonic()):
                    await asyncio.sleep(self._duration * _RENEW)
                    if self.held():
                        await self.try_acquire()

    async def release(self) -> None:
        """Lets a standby take over at once. Stop all writes before calling it."""
        self._held_until = -math.inf
        for _ in range(2):  # a renewal that was cancelled may still land, and conflict
            try:
                lease = await self._read()
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._write(lease, {**lease["spec"], "holderIdentity": ""})
                return
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT:
                    log.warning("cannot release the lease, so it will run out", cause=str(error))
                    return

    async def _acquire_or_renew(self) -> None:
        # A renewal needs no read, since it conflicts if anyone has written meanwhile.
        written, self._written = self._written, None
        if written:
            try:
                return await self._hold(written, written["spec"])
            except ApiError as error:
                if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    raise
        lease = await self._read()
        # Deleting the Lease does not stop its holder, so what was last seen stands.
        spec: Json = lease["spec"] if lease else self._seen
        holder = spec.get("holderIdentity")
        if spec != self._seen:
            if holder and holder not in (self._identity, self._seen.get("holderIdentity")):
                log.info("another replica leads", leader=holder)
            duration = spec.get("leaseDurationSeconds", self._duration)
            self._seen, self._free_at = spec, time.monotonic() + duration * _TAKE_OVER
        if holder and holder != self._identity:
            self._held_until = -math.inf
            if time.monotonic() < self._free_at:
                return None
        return await self._hold(lease, spec)

    async def _hold(self, lease: Json | None, spec: Json) -> None:
        sent = time.monotonic()
        self._written = await self._write(lease, self._ours(spec))
        self._seen = self._written["spec"]
        self._held_until = sent + self._duration * _HOLD

    def _ours(self, spec: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")  # only ever compared for change
        if spec.get("holderIdentity") != self._identity:
            spec = {
                "holderIdentity": self._identity,
                "acquireTime": now,
                "leaseTransitions": spec.get("leaseTransitions", -1) + 1,
            }
        return {**spec, "renewTime": now, "leaseDurationSeconds": math.ceil(self._duration)}

    async def _read(self) -> Json | None:
        try:
            return await self._call("GET", self._path)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def _write(self, lease: Json | None, spec: Json) -> Json:
        """Conflicts if the Lease has changed since it was read."""
        if lease:
            return await self._call("PUT", self._path, {**lease, "spec": spec})
        new = {"apiVersion": _API, "kind": "Lease", "metadata": {"name": NAME}, "spec": spec}
        return await self._call("POST", self._leases, new)

    async def _call(self, method: str, path: str, body: Json | None = None) -> Json:
        return await self._client.call(method, path, body, timeout=self._duration * _REQUEST)
