"""Fills a core of its own from the cluster, for the commands that only read."""

import asyncio
import math
import signal
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from gpupoold.api.resources.pool import GPUPool
from gpupoold.cli import options
from gpupoold.controller.informers import Informers
from gpupoold.controller.preflight import check_reads, read_problem
from gpupoold.kube.client import ApiError, Client, path_of
from gpupoold.kube.credentials import own_namespace
from gpupoold.kube.lease import NAME as LEASE
from gpupoold.policy.core import Core
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.errors import UserError
from gpupoold.telemetry.logs import configure_logs

T = TypeVar("T")

timeout_option = options.duration_option(
    "--timeout", "2m", "How long reading the cluster may take."
)

_CLOCK_SKEW = 60
_LEASE_KEPT = 3  # seconds, so that a busy cluster is not asked for it at every change
_NAMED = 5  # of the objects that are set aside


def run_once(work: Coroutine[Any, Any, T]) -> T:
    """SIGTERM, as from `timeout`, unwinds `work`, or an exec plugin that hangs would outlive us."""

    async def main() -> T:
        task = asyncio.create_task(work)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None


class Observer:
    def __init__(self, client: Client, namespace: str, settings: OperatorSettings) -> None:
        self.namespace = namespace
        self.core = Core(namespace, settings)
        self.informers = Informers(client, self.core)
        self.client = client
        self.changed = asyncio.Event()
        self._about_lease, self._lease_read = list[str](), -math.inf
        self._watching = asyncio.create_task(self.informers.run())
        self._watching.add_done_callback(lambda _: self.changed.set())
        self.informers.act = lambda _: self.changed.set()

    @classmethod
    @asynccontextmanager
    async def watch(
        cls,
        kubeconfig: Path | None,
        context: str | None,
        namespace: str | None,
        settings: OperatorSettings,
    ) -> AsyncIterator["Observer"]:
        """Yields at once, and never gives up on the cluster. `problem` says how that is going."""
        configure_logs("error")
        async with Client.connect(kubeconfig, context) as client:
            observer = cls(client, namespace or own_namespace(), settings)
            try:
                yield observer
            finally:
                observer._watching.cancel()
                await asyncio.wait([observer._watching])

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        kubeconfig: Path | None,
        context: str | None,
        namespace: str | None,
        timeout: float,
        settings: OperatorSettings,
    ) -> AsyncIterator["Observer"]:
        """Yields once the cluster has been read."""
        async with cls.watch(kubeconfig, context, namespace, settings) as observer:
            await observer._read(timeout)
            yield observer

    async def next_change(self, at_most: float) -> None:
        await self._wait(at_most)
        self.core.observed.tidy(time.monotonic())

    async def _wait(self, at_most: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(at_most):
                await self.changed.wait()
        self.changed.clear()
        if self._watching.done():
            self._watching.result()

    def view(self) -> Snapshot:
        return self.core.view(time.monotonic(), time.time())

    async def _read(self, timeout: float) -> None:
        informers = self.informers
        try:
            async with asyncio.timeout(timeout):
                await check_reads(self.client, informers)
                while not all(each.synced.is_set() for each in informers.all) or self.stale:
                    for each in informers.required:
                        if each.error and each.error.status == 403:
                            raise UserError(f"not allowed to watch {each.name}; grant that too")
                    await self._wait(0.1)
        except TimeoutError:
            cause = next((f" ({each.error})" for each in informers.required if each.error), "")
            raise UserError(
                f"cannot read {self.client.server} in time{cause}; raise --timeout"
            ) from None

    @property
    def stale(self) -> bool:
        return not all(each.fresh for each in self.informers.required)

    def problem(self) -> str:
        """Why it is stale, unless it is only still reading."""
        server = self.client.server
        errors = {each.name: each.error for each in self.informers.required if each.error}
        forbidden = ", ".join(name for name, error in errors.items() if error.status == 403)
        for name, error in errors.items():
            problem = read_problem(server, forbidden if error.status == 403 else name, error)
            return problem or f"cannot read {name} from {server} ({error})"
        return ""

    async def warnings(self) -> list[str]:
        """Why what is shown may not be what is happening."""
        if self.stale:
            return [f"the connection to {self.client.server} is lost; this is the last state seen"]
        return [*self._about_pools(), *self._set_aside(), *await self._about_the_operator()]

    def _set_aside(self) -> Iterator[str]:
        notes = sorted(self.core.observed.set_aside.notes(), key=lambda note: note.name)
        yield from (f"{note.name} is set aside: {note.cause}" for note in notes[:_NAMED])
        if more := len(notes[_NAMED:]):
            yield f"{more} more objects are set aside"

    def _about_pools(self) -> Iterator[str]:
        for pool in self.core.observed.resources.by_uid.values():
            if not isinstance(pool, GPUPool):
                continue
            if pool.namespace != self.namespace:
                yield (
                    f"pool {pool.name} is in namespace {pool.namespace}: move it, or if gpupoold"
                    f" runs there, pass -n {pool.namespace}"
                )
            elif pool.status.get("observedGeneration") != pool.generation:
                yield f"the operator has not reported on the present spec of pool {pool.name}"

    async def _about_the_operator(self) -> list[str]:
        if time.monotonic() > self._lease_read + _LEASE_KEPT:
            self._about_lease, self._lease_read = await self._read_lease(), time.monotonic()
        return self._about_lease

    async def _read_lease(self) -> list[str]:
        path = path_of("coordination.k8s.io/v1", "leases", self.namespace, LEASE)
        try:
            lease = (await self.client.get(path))["spec"]
            renewed = datetime.fromisoformat(lease["renewTime"]).timestamp()
            expired = time.time() > renewed + lease["leaseDurationSeconds"] + _CLOCK_SKEW
        except (ApiError, KeyError, TypeError, ValueError):  # no election, no right, or no time
            return []
        if lease.get("holderIdentity") and not expired:
            return []
        return ["no operator holds the Lease, so phases and reasons may be out of date"]
