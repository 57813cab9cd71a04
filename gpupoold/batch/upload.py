"""Receives a file from a multipart form, a piece at a time."""

import asyncio
import time
from collections.abc import AsyncIterator

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from gpupoold.batch.files import Files
from gpupoold.batch.input_file import MAX_FILE
from gpupoold.batch.parameters import kept_for
from gpupoold.batch.records import File
from gpupoold.gateway.errors import RequestError, invalid

CLIENT_TIMEOUT = 60.0  # seconds for each piece
_PIECE = 256 << 10
_MAX_PARTS = 16
_MAX_FIELD = 256  # bytes, and the characters of a file's name
_MAX_FORM = MAX_FILE + (1 << 20)
# aiohttp's reader of forms raises all of these for one that is malformed.
_MALFORMED = (
    ValueError,
    RuntimeError,
    AssertionError,
    HttpProcessingError,
    web.RequestPayloadError,
)


async def receive_file(http: web.Request, files: Files, owner: str) -> File:
    if http.content_type != "multipart/form-data":
        raise invalid("file", "must be sent as multipart/form-data")
    if (declared := http.content_length or 0) > _MAX_FORM:
        raise _too_large()
    await files.check_room(owner, declared)
    form, name, size = dict[str, str](), None, 0
    async with files.uploading() as id:
        try:
            async for part in _parts(http):
                if part.name != "file":
                    form[part.name or ""] = await _field(part)
                elif name is None:
                    name, size = part.filename or "file", await _store(part, files, id, owner)
                else:
                    raise invalid("file", "must be given once")
        except _MALFORMED:
            raise RequestError(
                400, "invalid_request", "The form is malformed or cut short."
            ) from None
        seconds = kept_for(form)
        if not (name and size):
            raise invalid("file", "is empty" if name else "is required")
        name, now = name.encode(errors="replace").decode()[:_MAX_FIELD], int(time.time())
        await files.accept(file := File(id, owner, name, "batch", size, now, now + seconds))
    return file


async def _parts(http: web.Request) -> AsyncIterator[BodyPartReader]:
    reader = await http.multipart()
    for _ in range(_MAX_PARTS + 1):
        async with asyncio.timeout(CLIENT_TIMEOUT):
            part = await reader.next()
        if part is None:
            return
        if not isinstance(part, BodyPartReader):
            break
        yield part
    raise RequestError(400, "invalid_request", f"A form may have {_MAX_PARTS} plain fields.")


async def _pieces(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        async with asyncio.timeout(CLIENT_TIMEOUT):
            piece = await part.read_chunk(_PIECE)
        yield piece


async def _field(part: BodyPartReader) -> str:
    data = b""
    async for piece in _pieces(part):
        if len(data := data + piece) > _MAX_FIELD:
            message = f"A field other than `file` is longer than {_MAX_FIELD} bytes."
            raise RequestError(400, "invalid_request", message)
    return data.decode()


async def _store(part: BodyPartReader, files: Files, id: str, owner: str) -> int:
    size = 0
    async for piece in _pieces(part):
        if (size := size + len(piece)) > MAX_FILE:
            raise _too_large()
        await files.append(id, owner, piece)
    return size


def _too_large() -> RequestError:
    message = f"The file is larger than {MAX_FILE >> 20} MiB: split it."
    return RequestError(413, "file_too_large", message, "file")
