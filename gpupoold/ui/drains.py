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
# As controller/recorder.py writes them.
_MESSAGE = re.compile(r"(\S+) on (\S+): (.*)", re.DOTALL)
_WAITED = re.compile(r"([^/]+/\S+) .*: (.*)")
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
    tenant: str | None  # NAMESPACE/NAME, which is in the cause
    borrower: str


class _Waited(NamedTuple):
    tenant: str  # with its kind, as in "pod team/train-0"
    borrowers: tuple[str, ...]


def _read(event: _Event) -> _Drain | _Waited | None:
    if event.reason == "TenantWaited" and (wait := _WAITED.match(event.message[:_MAX_MESSAGE])):
        return _Waited(wait[1], tuple(each.partition(" ")[0] for each in wait[2].split(", ")))
    parts = _MESSAGE.fullmatch(event.message[:_MAX_MESSAGE])
    if not (parts and event.last_timestamp and event.reason in _REASONS):
        return None
    borrower, node, cause = parts.groups()
    time, pool = event.last_timestamp.timestamp(), event.involved_object.name
    tenant = _FOR_TENANT.match(cause)
    return _Drain(time, pool, node, event.reason, cause, tenant and tenant[1], borrower)


def _with_tenant(drain: _Drain, waited: str | None) -> _Drain:
    """The scheduler does not say whom it preempts for, but the record of a wait does."""
    if drain.tenant or not waited:
        return drain
    cause = f"{drain.cause}; {waited} waited for it"
    return drain._replace(cause=cause, tenant=waited.rpartition(" ")[2])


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
        events = self._events.records.values()
        waited = {n: e.tenant for e in events if isinstance(e, _Waited) for n in e.borrowers}
        together = defaultdict[_Drain, list[str]](list)
        for each in events:
            if isinstance(each, _Drain):
                drain = _with_tenant(each, waited.get(each.borrower))
                together[drain._replace(borrower="")].append(each.borrower)
        return [
            {
                "time": each.time,
                "pool": each.pool,
                "node": each.node,
                "reason": each.reason,
                "cause": each.cause,
                "tenant": each.tenant,
                "borrowers": sorted(together[each]),
            }
            for each in heapq.nlargest(_ROWS, together)
        ]
