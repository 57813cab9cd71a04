"""The HTTP routes of files and batches."""

import time
from collections.abc import Mapping, Sequence

import msgspec
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from gpupoold.api import Json
from gpupoold.batch import parameters
from gpupoold.batch.batches import MAX_UNFINISHED, Batches, TooManyBatches
from gpupoold.batch.directory import NoRoom, StorageError
from gpupoold.batch.files import Files
from gpupoold.batch.lifecycle import Lifecycle
from gpupoold.batch.objects import Page, R
from gpupoold.batch.owners import Access, access_of
from gpupoold.batch.records import Batch, File, Status
from gpupoold.batch.upload import CLIENT_TIMEOUT, receive_file
from gpupoold.gateway.auth.authenticator import Authenticator
from gpupoold.gateway.errors import RequestError, invalid
from gpupoold.gateway.limits import Limit
from gpupoold.gateway.replies import end_after_upload, error_reply
from gpupoold.gateway.request_body import read_request, timed_out
from gpupoold.gateway.settings import Team

log = structlog.get_logger(__name__)

_ACCESS = web.RequestKey("access", Access)
_MAX_BODY = 128 << 10
_MAX_UPLOADS = 64


class Server:
    def __init__(
        self, auth: Authenticator, files: Files, batches: Batches, lifecycle: Lifecycle
    ) -> None:
        self.teams: Mapping[str, Team] = {}
        self._auth = auth
        self._files = files
        self._batches = batches
        self._lifecycle = lifecycle
        self._uploads = Limit(_MAX_UPLOADS, "uploads at once")
        self.app = web.Application(middlewares=[self._around_requests])
        self.app.add_routes(
            [
                web.post("/v1/files", self._upload),
                web.get("/v1/files", self._list_files),
                web.get("/v1/files/{id}", self._get_file),
                web.delete("/v1/files/{id}", self._delete_file),
                web.get("/v1/files/{id}/content", self._download),
                web.post("/v1/batches", self._create),
                web.get("/v1/batches", self._list_batches),
                web.get("/v1/batches/{id}", self._get_batch),
                web.post("/v1/batches/{id}/cancel", self._cancel),
            ]
        )

    @web.middleware
    async def _around_requests(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            request[_ACCESS] = access_of(self.teams, await self._auth.identify(request.headers))
            return await handler(request)
        except (
            RequestError,
            web.HTTPClientError,
            StorageError,
            TimeoutError,
            ConnectionError,
        ) as error:
            reply = error_reply(request, _for_the_client(error))
        if _ACCESS in request:
            await end_after_upload(request, reply)
        return reply

    async def _find(self, kind: type[R], http: web.Request) -> R:
        """Another team's gets the very answer of one that does not exist."""
        if found := await self._files.find(kind, http[_ACCESS].sees, http.match_info["id"]):
            return found
        raise _not_found(kind)

    async def _list(self, kind: type[R], http: web.Request, page: Page) -> web.Response:
        found: Sequence[R] = await self._files.page(kind, http[_ACCESS].sees, page)
        data = [each.shown() for each in found[: page.limit]]
        # The specification wants strings, even of an empty list.
        ends = {
            "first_id": data[0]["id"] if data else "",
            "last_id": data[-1]["id"] if data else "",
        }
        return _json({"object": "list", "data": data, **ends, "has_more": len(found) > page.limit})

    async def _upload(self, http: web.Request) -> web.Response:
        owner = http[_ACCESS].submitter.owner
        with self._uploads.hold(1, owner):
            return _json((await receive_file(http, self._files, owner)).shown())

    async def _list_files(self, http: web.Request) -> web.Response:
        return await self._list(File, http, parameters.page_of(http.query, 10_000, 10_000))

    async def _get_file(self, http: web.Request) -> web.Response:
        return _json((await self._find(File, http)).shown())

    async def _delete_file(self, http: web.Request) -> web.Response:
        file = await self._find(File, http)
        await self._files.delete(file.id)
        return _json({"id": file.id, "object": "file", "deleted": True})

    async def _download(self, http: web.Request) -> web.StreamResponse:
        return web.FileResponse(self._files.path_of((await self._find(File, http)).id))

    async def _create(self, http: web.Request) -> web.Response:
        access = http[_ACCESS]
        body = await read_request(http, _MAX_BODY, CLIENT_TIMEOUT)
        batch = parameters.new_batch(body, access.submitter, int(time.time()))
        try:
            if not await self._batches.create(batch, access.sees):
                raise invalid("input_file_id", "is not a file of yours with the purpose batch")
        except TooManyBatches:
            message = f"Your team is at its limit of {MAX_UNFINISHED} batches that have not ended."
            raise RequestError(429, "rate_limit_exceeded", message, retry_after=60) from None
        log.info("a batch was created", batch=batch.id, team=access.submitter.team)
        self._lifecycle.start(batch)
        return _json(batch.shown())

    async def _list_batches(self, http: web.Request) -> web.Response:
        page = parameters.page_of(http.query, 20, 100)._replace(purpose=None)
        return await self._list(Batch, http, page)

    async def _get_batch(self, http: web.Request) -> web.Response:
        return _json((await self._find(Batch, http)).shown())

    async def _cancel(self, http: web.Request) -> web.Response:
        batch = await self._batches.cancel((await self._find(Batch, http)).id)
        if batch.status not in (Status.CANCELLING, Status.CANCELLED):
            message = f"The batch has ended as {batch.status}, so it cannot be cancelled."
            raise RequestError(409, "batch_not_cancellable", message)
        self._lifecycle.wake(batch.id)
        return _json(batch.shown())


def _for_the_client(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, web.HTTPClientError):
        message = "The routes are those of OpenAI's /v1/files and /v1/batches."
        return RequestError(error.status, "unknown_url", message)
    if isinstance(error, StorageError):
        log.warning("cannot store what a client sent", cause=str(error))
        code = "storage_full" if isinstance(error, NoRoom) else "storage_failed"
        return RequestError(507, code, f"Nothing was changed: {error}.")
    return timed_out()


def _not_found(kind: type[R]) -> RequestError:
    name = kind.__name__.lower()
    return RequestError(404, f"{name}_not_found", f"That {name} does not exist.", f"{name}_id")


def _json(body: Json) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")
