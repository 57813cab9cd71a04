"""Raw calls to the API server, with time-outs, one kind of error, and credentials kept fresh."""

import asyncio
import json
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import urlencode

import aiohttp
import msgspec
import structlog
from aiohttp.http import HttpProcessingError

from gpupoold.api import Json
from gpupoold.kube.credentials import Access, Credentials
from gpupoold.kube.wire import Status
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.net.client import cause_of, new_session
from gpupoold.settings.errors import UserError

log = structlog.get_logger(__name__)

Query = Mapping[str, str | int]

TIMEOUT = 10.0
_LOGIN_TIMEOUT = 300.0  # an exec plugin may wait for someone to sign in
_REFRESH, _REFRESH_TIMEOUT = 60.0, 10.0
_MAX_REFUSAL = 4 << 20  # it can quote a whole object
_MAX_MESSAGE = 4096  # it goes into logs, Events and status
_HEADERS = {"Accept-Encoding": "identity", "Content-Type": "application/json"}


class ApiError(Exception):
    """Status 0 means that no answer came, so the request may have been carried out."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class Fenced(ApiError):
    """A write that was never sent, because its `allowed` check failed."""

    def __init__(self) -> None:
        super().__init__(423, "withdrawn before it was sent")


_allowed = ContextVar[Callable[[], bool]]("allowed")


async def _check_allowed(*_: object) -> None:
    """Runs just before the headers leave: a slow connect can outlast a lease."""
    if not _allowed.get()():
        raise Fenced


def path_of(api_version: str, plural: str, namespace: str = "", name: str = "") -> str:
    root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{root}{scope}/{plural}" + (f"/{name}" if name else "")


class Client:
    """Callers do their own retries, and honour `retry_after`.

    A request is repeated once after a 401. aiohttp also repeats a GET, PUT or DELETE once if its
    connection breaks, so a 404 or a 409 may be the work of the first try.
    """

    def __init__(self, access: Access, credentials: Credentials) -> None:
        self.server = access.server
        self._access = access
        self._credentials = credentials
        self._refreshing = asyncio.Lock()
        self._refreshed = -math.inf
        hooks = aiohttp.TraceConfig()
        hooks.on_request_headers_sent.append(_check_allowed)
        # Connections are unlimited, so an urgent write never waits for one. Writes have a pool of
        # their own, which lease renewals keep open and no list or watch takes from.
        self._reads, self._writes = (
            new_session(read_bufsize=2 << 20, trace_configs=each) for each in ([], [hooks])
        )

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, kubeconfig: Path | None, context: str | None = None
    ) -> AsyncIterator["Client"]:
        credentials = Credentials(kubeconfig, context)
        client = cls(await credentials.load(_LOGIN_TIMEOUT, interactive=os.isatty(0)), credentials)
        refresher = asyncio.create_task(client._keep_fresh())
        try:
            yield client
        finally:
            refresher.cancel()
            await client._reads.close()
            await client._writes.close()

    async def get(self, path: str, query: Query | None = None) -> Json:
        return await self.call("GET", path, query=query)

    async def create(self, path: str, body: Json) -> Json:
        return await self.call("POST", path, body)

    async def patch(self, path: str, body: Json | list[Json]) -> Json:
        """Sends a map as a merge patch, and a list as a JSON patch."""
        return await self.call("PATCH", path, body)

    async def delete(self, path: str, options: Json | None = None) -> Json:
        return await self.call("DELETE", path, options)

    async def call(
        self,
        method: str,
        path: str,
        body: Json | list[Json] | None = None,
        *,
        query: Query | None = None,
        timeout: float = TIMEOUT,
        allowed: Callable[[], bool] = lambda: True,
    ) -> Json:
        """Raises `Fenced` if `allowed` returns false at the last moment before sending."""
        # The server gets the time-out too, so that it gives up when we do.
        query = {"timeout": f"{timeout}s", **(query or {})}
        limit = aiohttp.ClientTimeout(total=timeout)
        async with self.open(method, path, query, limit, body, allowed) as response:
            data = await response.read()
        try:
            return msgspec.json.decode(data, type=Json)
        except (ValueError, RecursionError):
            raise ApiError(0, "the reply is not a JSON object") from None

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        query: Query,
        timeout: aiohttp.ClientTimeout,
        body: Json | list[Json] | None = None,
        allowed: Callable[[], bool] = lambda: True,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response, unread. Any failure, also in reading, is an ApiError."""

        # As Go spells it. A claim's opaque parameters are stored as they are sent, and any patch
        # spells them anew, which would count as a change to its immutable spec.
        data = None if body is None else json.dumps(body, sort_keys=True, separators=(",", ":"))

        async def send() -> aiohttp.ClientResponse:
            if not allowed():
                raise Fenced
            _allowed.set(allowed)
            access, headers = self._access, dict(_HEADERS)
            if access.authorization:
                headers["Authorization"] = access.authorization
            if method == "PATCH":
                kind = "json" if isinstance(body, list) else "merge"
                headers["Content-Type"] = f"application/{kind}-patch+json"
            return await (self._reads if method == "GET" else self._writes).request(
                method,
                f"{self.server}{path}?{urlencode(query)}",
                headers=headers,
                data=data,
                timeout=timeout,
                ssl=access.tls,
                server_hostname=access.server_name,
                proxy=access.proxy,
            )

        try:
            response = await send()
            if response.status == 401:
                response.release()
                await self._refresh()
                response = await send()
            async with response:
                if response.status >= 300:
                    raise await _refusal(response)
                yield response
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise ApiError(0, cause_of(error)) from None

    async def _keep_fresh(self) -> None:
        while True:
            # A proxy may refuse an expired certificate in the handshake, and so give no 401.
            left = max(self._access.expires - time.time(), 0)
            await asyncio.sleep(min(left + 1, _REFRESH))
            await self._refresh()

    async def _refresh(self) -> None:
        async with self._refreshing:
            if time.monotonic() - self._refreshed < 1:  # many requests fail together
                return
            try:
                access = await self._credentials.load(_REFRESH_TIMEOUT)
                if access.server != self.server:
                    raise UserError("the kubeconfig's context now names another server")
                if access.anonymous and not self._access.anonymous:
                    raise UserError("they are gone")  # their file may be half written
                self._access = access
            except UserError as error:
                log.warning("cannot renew the credentials", cause=str(error))
            self._refreshed = time.monotonic()


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    try:
        body = await read_capped(response.content, _MAX_REFUSAL)
    except BodyTooLarge:
        body = b""
    wait = response.headers.get("Retry-After", "")
    return read_refusal(response.status, response.reason or "", body, wait)


def read_refusal(status: int, reason: str, body: bytes, retry_after: str) -> ApiError:
    try:
        message = msgspec.json.decode(body, type=Status).message
    except (ValueError, RecursionError):
        message = ""
    wait = min(float(retry_after), 60) if retry_after.isdecimal() else 0
    return ApiError(status, (message or f"{status} {reason}")[:_MAX_MESSAGE], wait)
