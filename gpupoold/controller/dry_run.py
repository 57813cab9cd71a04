"""Stands in for the cluster in a dry run: writes become log lines and imaginary borrowers."""

import time
from collections.abc import Callable

import attrs
import structlog

from gpupoold.api import Json
from gpupoold.api.names import QoS
from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.start import Start
from gpupoold.borrower.record import as_borrower
from gpupoold.controller.informers import Informers
from gpupoold.kube.client import Fenced

log = structlog.get_logger(__name__)

_IMAGINARY = "imaginary"


class DryRunWriter:
    dry_run = True

    def __init__(self, informers: Informers) -> None:
        self._observe = informers.observe
        for priority_class in QoS:  # these need not be installed either
            self._observe(None, priority_class)

    async def is_current(self, pool: GPUPool) -> bool:
        return True

    async def create(self, start: Start, still_right: Callable[[], bool]) -> None:
        if not still_right():
            raise Fenced
        # It is never bound, so a tenant that the scheduler puts in its place counts as a reclaim.
        borrower = as_borrower(start, time.time())
        self._observe(None, attrs.evolve(borrower, uid=_IMAGINARY, ready=True))

    async def exists(self, borrower: str) -> bool:
        return False

    async def delete(self, borrower: Borrower, *, force: bool, timeout: float) -> None:
        if borrower.uid == _IMAGINARY:
            self._observe(borrower, None)

    async def status(self, resource: GPUPool | InferenceWorkload, status: Json) -> None:
        kind = type(resource).__name__
        log.info("would set status", kind=kind, name=resource.name, status=status)

    async def event(self, event: Json) -> None:
        """The recorder has logged it already."""
