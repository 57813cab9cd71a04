"""Raw calls to the API server, with the time-outs, errors and retries that the transport lacks."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path

import aiohttp
import msgspec
import structlog

from gpupoold.api import Json
from gpupoold.kube.credentials import Credentials
from gpupoold.kube.library import Configuration, RESTClientObject
from gpupoold.settings.errors import UserError

log = structlog.get_logger(__name__)

Query = Mapping[str, str | int]

TIMEOUT = 10.0
_TOKEN_REFRESH = 60.0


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

    def __init__(self, configuration: Configuration, credentials: Credentials) -> None:
        self.server = str(configuration.host).rstrip("/")
        self._credentials = credentials
        self._token = configuration.api_key.get("BearerToken", "")
        self._refreshing = asyncio.Lock()
        self._refreshed = -math.inf
        # Connections are unlimited, so an urgent write never waits for one. Writes have a pool of
        # their own, which lease renewals keep open and no list or watch takes from.
        self._reads, self._writes = (RESTClientObject(configuration, maxsize=0) for _ in range(2))
        hooks = aiohttp.TraceConfig()
        hooks.on_request_headers_sent.append(_check_allowed)
        hooks.freeze()
        self._writes.pool_manager.trace_configs.append(hooks)

    @classmethod
    @asynccontextmanager
    async def connect(cls, kubeconfig: Path | None) -> AsyncIterator["Client"]:
        credentials = Credentials(kubeconfig)
        configuration = await credentials.load()
        try:
            client = cls(configuration, credentials)
        except OSError as error:
            raise UserError(f"cannot use the kubeconfig's certificates: {error}") from None
        refresher = asyncio.create_task(client._keep_token_fresh())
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

        async def send() -> aiohttp.ClientResponse:
            if not allowed():
                raise Fenced
            _allowed.set(allowed)
            headers = {"User-Agent": "gpupoold", "Accept-Encoding": "identity"}
            if self._token:
                headers["Authorization"] = self._token.strip()
            if method == "PATCH":
                kind = "json" if isinstance(body, list) else "merge"
                headers["Content-Type"] = f"application/{kind}-patch+json"
            transport = self._reads if method == "GET" else self._writes
            response: aiohttp.ClientResponse = await transport.request(
                method, self.server + path, dict(query), headers, body, None, False, timeout
            )
            return response

        try:
            response = await send()
            if response.status == 401:
                response.release()
                await self._refresh_token()
                response = await send()
            async with response:
                if response.status >= 300:
                    raise await _refusal(response)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, str(error) or "timed out") from error

    async def _keep_token_fresh(self) -> None:
        while self._token:
            await asyncio.sleep(_TOKEN_REFRESH)
            await self._refresh_token()

    async def _refresh_token(self) -> None:
        async with self._refreshing:
            if time.monotonic() - self._refreshed < 1:  # many requests fail together
                return
            try:
                async with asyncio.timeout(TIMEOUT):
                    configuration = await self._credentials.load()
                if str(configuration.host).rstrip("/") != self.server:
                    raise UserError("the kubeconfig's context now names another server")
                token = configuration.api_key.get("BearerToken", "")
                if self._token and not token.removeprefix("Bearer").strip():
                    raise UserError("it is empty")  # its file may be half written
                self._token = token
            except (UserError, TimeoutError) as error:
                log.warning("cannot refresh the token", cause=str(error) or "timed out")
            self._refreshed = time.monotonic()


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    try:
        message = str(msgspec.json.decode(await response.read())["message"])
    except (ValueError, KeyError, TypeError):
        message = f"{response.status} {response.reason}"
    wait = response.headers.get("Retry-After", "")
    return ApiError(response.status, message, min(float(wait), 60) if wait.isdecimal() else 0)
