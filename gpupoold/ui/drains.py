"""Recent drains, as the Events on the pools tell of them."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from gpupoold.api import Json
from gpupoold.api.names import DrainReason
from gpupoold.api.resources.crds import POOL
from gpupoold.kube.client import Client, path_of
from gpupoold.kube.informer import Informer
from gpupoold.kube.wire import Meta, Wire

_ROWS = 12
_REASONS = frozenset(DrainReason)
_MESSAGE = re.compile(r"(\S+) on (\S+): (.*)", re.DOTALL)  # as controller/recorder.py writes it
_FOR_TENANT = re.compile(r"for (?:\S+ )+?([^\s,]+/[^\s,]+)")
_MAX_MESSAGE = 1000


class _Subject(Wire):
    name: str = ""


class _Event(Wire):
    metadata: Meta
    involved_object: _Subject
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None


class _Drain(NamedTuple):
    time: float
    pool: str
    node: str
    reason: str
    cause: str
    borrower: str


def _read(event: _Event) -> _Drain | None:
    parts = _MESSAGE.fullmatch(event.message[:_MAX_MESSAGE])
    if not (parts and event.last_timestamp and event.reason in _REASONS):
        return None
    borrower, node, cause = parts.groups()
    time, pool = event.last_timestamp.timestamp(), event.involved_object.name
    return _Drain(time, pool, node, event.reason, cause, borrower)


class RecentDrains:
    def __init__(self, client: Client, namespace: str, on_change: Callable[[], None]) -> None:
        self._namespace = namespace
        self._events = Informer(
            client,
            path_of("v1", "events", namespace),
            _Event,
            _read,
            lambda _old, _new: on_change(),
            query={"fieldSelector": f"involvedObject.kind={POOL.name}"},
            optional=True,
            on_health=on_change,
        )

    async def run(self) -> None:
        await self._events.run()

    @property
    def problem(self) -> str:
        error = self._events.error
        if error and error.status == 403:
            return f"not allowed to list events in {self._namespace}; grant list and watch"
        return f"cannot read events ({error})" if error else ""

    def rows(self) -> list[Json]:
        """Newest first. Borrowers that left one node together, for one cause, share a row."""
        together = defaultdict[_Drain, list[str]](list)
        for each in self._events.records.values():
            together[each._replace(borrower="")].append(each.borrower)
        return [
            {
                "time": each.time,
                "pool": each.pool,
                "node": each.node,
                "reason": each.reason,
                "cause": each.cause,
                "tenant": (tenant := _FOR_TENANT.match(each.cause)) and tenant[1],
                "borrowers": sorted(together[each]),
            }
            for each in heapq.nlargest(_ROWS, together)
        ]
