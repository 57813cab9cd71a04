"""Calls the gateway for a batch's submitter, and says what each answer means for the line."""

import json
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from enum import StrEnum
from typing import NamedTuple

import aiohttp
import msgspec

from gpupoold.batch.budget import Budget
from gpupoold.batch.records import Batch, Submitter
from gpupoold.batch.results import is_json
from gpupoold.gateway.auth.authenticator import BATCH_KEY, CALLER_HEADER
from gpupoold.gateway.auth.keys import ClientKeys
from gpupoold.gateway.call import BATCH_HEADER
from gpupoold.gateway.errors import ENGINE_BUSY, NO_SPARE_CAPACITY, engine_error
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.net.client import FAILURES, cause_of, status_name
from gpupoold.settings.proxy import proxy_for

MAX_REPLY = 64 << 20
_HELD_REPLIES = 32 << 20  # bytes that have been read and are not recorded yet
_LEAST_HELD = 16 << 10
# The gateway gives up on an engine by itself. This is for a gateway whose node has vanished.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=3600)


class Retry(StrEnum):
    """Why a line is to be sent again."""

    NO_CAPACITY = "no_capacity"
    UNAVAILABLE = "unavailable"
    RATE_LIMITED = "rate_limited"
    UNAUTHORIZED = "unauthorized"
    MODEL_NOT_FOUND = "model_not_found"
    ENGINE_FAILED = "engine_failed"
    STORAGE = "storage"


class Reply(NamedTuple):
    retry: Retry | None
    cause: str = ""  # in our own words, for the log
    status: int = 0  # if there was a whole answer
    body: bytes = b""
    request_id: str = ""
    retry_after: int = 0


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


_REVOKED = Reply(Retry.UNAUTHORIZED, "no key has the submitter's name any more")


class GatewayClient:
    def __init__(self, url: str, session: aiohttp.ClientSession, keys: ClientKeys | None) -> None:
        self._url = url
        self._proxy = proxy_for(url)
        self._session = session
        self._keys = keys
        self._replies = Budget(_HELD_REPLIES)

    async def models(self, submitter: Submitter) -> set[str] | Reply:
        """Those that the submitter may use."""
        timeout = aiohttp.ClientTimeout(total=10)
        async with self._call(submitter, "/v1/models", None, {BATCH_HEADER: "1"}, timeout) as reply:
            with suppress(ValueError):
                return {each.id for each in msgspec.json.decode(reply.body, type=_Models).data}
            return reply._replace(cause=reply.cause or "its /v1/models is not a list of models")

    def send(
        self, batch: Batch, body: memoryview, backlog: int
    ) -> AbstractAsyncContextManager[Reply]:
        """The reply counts toward a limit on memory until the block ends."""
        headers = {BATCH_HEADER: str(backlog), "Content-Type": "application/json"}
        return self._call(batch.submitter, batch.endpoint, body, headers, _TIMEOUT)

    @asynccontextmanager
    async def _call(
        self,
        submitter: Submitter,
        path: str,
        body: memoryview | None,
        headers: dict[str, str],
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[Reply]:
        if (credentials := self._credentials(submitter)) is None:
            yield _REVOKED
            return
        async with AsyncExitStack() as stack:
            try:
                async with self._session.request(
                    "GET" if body is None else "POST",
                    self._url + path.removeprefix("/v1"),
                    data=body,
                    headers={**headers, **credentials, "Accept-Encoding": "identity"},
                    allow_redirects=False,
                    proxy=self._proxy,
                    timeout=timeout,
                    read_bufsize=_LEAST_HELD,
                ) as response:
                    size = response.content_length
                    await stack.enter_async_context(self._replies.hold(max(size or 0, _LEAST_HELD)))
                    reply = _judge(response, await read_capped(response.content, MAX_REPLY, size))
            except BodyTooLarge:
                reply = Reply(None, f"its answer is larger than {MAX_REPLY >> 20} MiB")
            except aiohttp.SocketTimeoutError:
                reply = Reply(Retry.ENGINE_FAILED, "it had no answer after an hour")
            except FAILURES as error:
                reply = Reply(Retry.UNAVAILABLE, cause_of(error))
            yield reply

    def _credentials(self, submitter: Submitter) -> dict[str, str] | None:
        """Our own key if there is one, and otherwise one of the submitter's name."""
        keys, by_key = self._keys, submitter.claimed is None
        theirs = keys.key_of(submitter.name) if keys and by_key else None
        if keys and by_key and not theirs:
            return None
        if keys and (own := keys.key_of(BATCH_KEY)):
            caller = json.dumps([submitter.name, submitter.claimed])  # which is ASCII
            return {"Authorization": f"Bearer {own}", CALLER_HEADER: caller}
        return {"Authorization": f"Bearer {theirs}"} if theirs else {}


def _judge(response: aiohttp.ClientResponse, body: bytes) -> Reply:
    status, headers = response.status, response.headers
    wait = headers.get("Retry-After", "")
    return Reply(
        retry_for(status, body),
        "" if status == 200 else f"the gateway answered {status_name(status)}",
        status,
        body,
        ascii(headers.get("X-Request-Id", "")[:128])[1:-1],
        int(wait) if wait.isdecimal() and len(wait) < 10 else 0,
    )


def retry_for(status: int, body: bytes) -> Retry | None:
    """None for an answer that is the line's result. One from a proxy on the way never is."""
    if status == 200:
        return None if is_json(body) else Retry.UNAVAILABLE
    code = engine_error(status, body).code
    if status == 500 or code == "engine_failed":
        return Retry.ENGINE_FAILED
    if status in (401, 403):
        return Retry.UNAUTHORIZED
    if status == 404:
        return Retry.MODEL_NOT_FOUND
    if status == 429 or code == ENGINE_BUSY:  # either may concern only this team
        return Retry.RATE_LIMITED
    if status == 503 and code in (NO_SPARE_CAPACITY, "no_replica", "overloaded"):
        return Retry.NO_CAPACITY
    return None if 400 <= status < 500 and status != 408 else Retry.UNAVAILABLE
