"""What `gpupoold batch run` asks of the Batch API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, BinaryIO

import aiohttp

from gpupoold.api import Json
from gpupoold.api.schema.checks import printable
from gpupoold.gateway.errors import MAX_ERROR, RequestError, engine_error
from gpupoold.net.client import FAILURES, cause_of, status_name
from gpupoold.settings.errors import UserError
from gpupoold.settings.proxy import proxy_for

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)


class Unreachable(UserError):
    """It may work in a moment."""


class BatchClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self._session = session
        self._url = url
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def upload(self, path: Path) -> str:
        with path.open("rb") as file:
            form = aiohttp.FormData({"purpose": "batch"})
            form.add_field("file", file, filename=printable(path.name))
            return str((await self.call("POST", "/files", data=form))["id"])

    async def find(self, name: str, value: str) -> Json | None:
        """The batch with that entry in its metadata."""
        query = {"limit": "100"}
        while True:
            page = await self.call("GET", "/batches", params=query)
            for batch in page["data"]:
                if (batch.get("metadata") or {}).get(name) == value:
                    return dict(batch)
            if not page["has_more"]:
                return None
            query["after"] = page["last_id"]

    async def download(self, file_id: str, into: BinaryIO) -> None:
        async with self._request("GET", f"/files/{file_id}/content") as response:
            async for piece in response.content.iter_any():
                try:
                    into.write(piece)
                except OSError as error:  # or it would pass for a fault of the network
                    raise UserError(f"cannot write the results: {error.strerror}") from None

    async def call(self, method: str, path: str, **options: Any) -> Json:
        async with self._request(method, path, **options) as response:
            return dict(await response.json())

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
