"""What `gpupoold batch run` asks of the Batch API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import aiohttp
import msgspec

from gpupoold.api.schema.checks import printable
from gpupoold.gateway.errors import MAX_ERROR, RequestError, engine_error
from gpupoold.net.client import FAILURES, cause_of, status_name
from gpupoold.settings.errors import UserError
from gpupoold.settings.proxy import proxy_for

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)


T = TypeVar("T")


class _Object(msgspec.Struct):
    id: str


class Counts(msgspec.Struct):
    total: int
    completed: int
    failed: int


class Error(msgspec.Struct):
    message: str
    line: int | None = None


class _Errors(msgspec.Struct):
    data: list[Error] = []


class RemoteBatch(_Object):
    status: str
    input_file_id: str
    request_counts: Counts
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: _Errors | None = None
    metadata: dict[str, str] | None = None

    @property
    def result_files(self) -> list[str]:
        return list(filter(None, (self.output_file_id, self.error_file_id)))


class _Page(msgspec.Struct):
    data: list[RemoteBatch]


class Unreachable(UserError):
    """It may work in a moment."""


class BatchClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self._session = session
        self._url = url
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def submit(self, path: Path, **fields: object) -> RemoteBatch:
        with path.open("rb") as file:
            form = aiohttp.FormData({"purpose": "batch"})
            form.add_field("file", file, filename=printable(path.name))
            uploaded = await self._call(_Object, "POST", "/files", data=form)
        body = {"input_file_id": uploaded.id, **fields}
        return await self._call(RemoteBatch, "POST", "/batches", json=body)

    async def batch(self, id: str) -> RemoteBatch:
        return await self._call(RemoteBatch, "GET", f"/batches/{id}")

    async def find(self, name: str, value: str) -> RemoteBatch | None:
        """The batch with that entry in its metadata."""
        query = {"limit": "100"}
        while (page := await self._call(_Page, "GET", "/batches", params=query)).data:
            for batch in page.data:
                if (batch.metadata or {}).get(name) == value:
                    return batch
            query["after"] = page.data[-1].id
        return None

    async def delete(self, file_id: str) -> None:
        await self._call(_Object, "DELETE", f"/files/{file_id}")

    async def download(self, file_id: str, into: BinaryIO) -> None:
        async with self._request("GET", f"/files/{file_id}/content") as response:
            async for piece in response.content.iter_any():
                try:
                    into.write(piece)
                except OSError as error:  # or it would pass for a fault of the network
                    raise UserError(f"cannot write the results: {error.strerror}") from None

    async def _call(self, kind: type[T], method: str, path: str, **options: Any) -> T:
        async with self._request(method, path, **options) as response:
            body = await response.read()
        try:
            return msgspec.json.decode(body, type=kind)
        except ValueError:
            raise UserError(f"{self._url} does not answer as the Batch API does") from None

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._url + path
        options |= {"headers": self._headers, "proxy": proxy_for(url), "timeout": _TIMEOUT}
        try:
            async with self._session.request(
                method, url, allow_redirects=False, **options
            ) as reply:
                if (status := reply.status) != 200:
                    error = engine_error(status, await reply.content.read(MAX_ERROR))
                    kind = Unreachable if status in (500, 502, 503, 504) else UserError
                    raise kind(f"{url} answered {status_name(status)}: {_advice(error)}")
                yield reply
        except FAILURES as error:
            raise Unreachable(f"{self._url}: {cause_of(error)}") from None


def _advice(error: RequestError) -> str:
    if error.code == "unknown_url":
        return "the gateway has no batch service. Start it with --batch-url."
    hint = " Set OPENAI_API_KEY." if error.status == 401 else ""
    return printable(error.message) + hint
