"""Serves POST /v1/sync: it authenticates a cluster, and limits what its reports can cost."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import msgspec
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from gpupoold.api.sync import MAX_REPORT_BYTES, SYNC_PATH, Malformed, decode_report
from gpupoold.hub.fleet import Fleet
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.telemetry.metrics import Metrics

# These limit each cluster's syncs a second. An operator sends four at most, while it drains.
_RATE, _BURST = 20, 40
# Of our CPU time, for each cluster. An operator spends half as much of its own on building reports.
_CPU_SHARE = 0.1
_AT_ONCE = 4  # an operator sends one, but those that it gave up on may linger
_READ_TIMEOUT = 10.0
_OUTCOMES = {
    200: "ok",
    400: "malformed",
    401: "unauthorized",
    403: "forbidden",
    408: "timeout",
    413: "too_large",
    429: "too_fast",
}
_HEADERS = {401: {hdrs.WWW_AUTHENTICATE: "Bearer"}, 429: {hdrs.RETRY_AFTER: "1"}}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 10)


@attrs.define
class _Refused(Exception):
    status: int
    message: str


class SyncServer:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet = fleet
        self._due: dict[str, float] = {}  # when each cluster's bucket is full again
        self._arriving = Counter[str]()
        self._syncs = metrics.counter("gpupoold_hub_syncs", "Syncs heard", _OUTCOMES.values())
        self._duration = metrics.histogram(
            "gpupoold_hub_sync_duration_seconds", "From a sync's headers to its reply", _BUCKETS
        )
        self.app = web.Application()
        self.app.router.add_post(SYNC_PATH, self._handle)

    async def _handle(self, request: web.Request) -> web.Response:
        began = time.monotonic()
        try:
            status, reply = 200, await self._sync(request)
        except _Refused as refusal:
            status, reply = refusal.status, {"error": refusal.message}
        self._syncs.add(1, {"outcome": _OUTCOMES[status]})
        self._duration.record(time.monotonic() - began)
        body = msgspec.json.encode(reply)
        return web.json_response(body=body, status=status, headers=_HEADERS.get(status))

    async def _sync(self, request: web.Request) -> dict[str, object]:
        cluster = self._caller(request)
        with self._admitted(cluster):
            body = await _read(request)
        self._rate_limit(cluster, 0)  # one that arrived beside it may have used up the time
        began = time.thread_time()
        try:
            report = decode_report(body)
            # We check again, because the configuration may have changed while the body arrived.
            if report.cluster != self._caller(request):
                raise _Refused(403, "the token is another cluster's")
            return {"workloads": self._fleet.sync(report, time.monotonic())}
        except Malformed as error:
            raise _Refused(400, str(error)) from None
        finally:
            self._due[cluster] = self._next_due(cluster, (time.thread_time() - began) / _CPU_SHARE)

    def _caller(self, request: web.Request) -> str:
        scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        cluster = self._fleet.config.cluster_of(token.strip())
        if scheme.lower() != "bearer" or not cluster:
            raise _Refused(401, "the bearer token is missing or unknown")
        return cluster

    @contextmanager
    def _admitted(self, cluster: str) -> Iterator[None]:
        if self._arriving[cluster] >= _AT_ONCE:
            raise _Refused(429, f"more than {_AT_ONCE} syncs at once")
        self._rate_limit(cluster, 1 / _RATE)
        self._arriving[cluster] += 1
        try:
            yield
        finally:
            self._arriving[cluster] -= 1

    def _rate_limit(self, cluster: str, cost: float) -> None:
        due = self._next_due(cluster, cost)
        if due - time.monotonic() > _BURST / _RATE:
            rule = f"more than {_RATE} syncs a second, or {_CPU_SHARE:.0%} of the hub's time"
            raise _Refused(429, rule)
        self._due[cluster] = due

    def _next_due(self, cluster: str, cost: float) -> float:
        return max(time.monotonic(), self._due.get(cluster, 0)) + cost


async def _read(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(_READ_TIMEOUT):
            return await read_capped(request.content, MAX_REPORT_BYTES, request.content_length)
    except BodyTooLarge:
        raise _Refused(413, f"a report is at most {MAX_REPORT_BYTES >> 20} MiB") from None
    except TimeoutError:
        raise _Refused(408, f"the report did not arrive within {_READ_TIMEOUT:.0f}s") from None
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise _Refused(400, "the report was cut short") from None
