"""Stands in for the cluster in a dry run: writes become log lines and imaginary borrowers."""

import time
from collections.abc import Callable

import attrs
import structlog

from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.start import Start
from gpupoold.borrower.record import as_borrower
from gpupoold.controller.informers import Cluster
from gpupoold.kube.client import Fenced, Json

log = structlog.get_logger(__name__)

_IMAGINARY = "imaginary"


class DryRunWriter:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def is_current(self, pool: GPUPool) -> bool:
        return True

    async def create(self, start: Start, still_right: Callable[[], bool]) -> None:
        if not still_right():
            raise Fenced
        # Never bound, so a tenant that the scheduler puts in its place counts as a reclaim.
        borrower = as_borrower(start, time.time())
        self._cluster.pod_changed(None, attrs.evolve(borrower, uid=_IMAGINARY, ready=True))

    async def exists(self, borrower: str) -> bool:
        return False

    async def delete(self, borrower: Borrower, *, force: bool, timeout: float) -> None:
        if borrower.uid == _IMAGINARY:
            self._cluster.pod_changed(borrower, None)

    async def status(self, resource: GPUPool | InferenceWorkload, status: Json) -> None:
        kind = type(resource).__name__
        log.info("would set status", kind=kind, name=resource.name, status=status)

    async def event(self, event: Json) -> None:
        """Whatever makes an event has logged it already."""
