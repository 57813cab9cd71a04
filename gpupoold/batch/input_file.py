"""Reads a batch's requests, one line at a time, and says what is wrong with a line."""

import codecs
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec import Raw

from gpupoold.batch.records import ENDPOINTS, Problem

MAX_FILE = 200 << 20
MAX_REQUESTS = 50_000
MAX_LINE = 16 << 20
MAX_PROBLEMS = 100  # that are reported
_MAX_CUSTOM_ID = 512  # bytes
_MAX_LINES = 10 * MAX_REQUESTS  # with the blank ones
_MAX_MODEL = 2048
_SHOWN = 80  # characters of a name
# From about one of vLLM's blocks to 190 KiB, each a quarter longer than the one before.
_CUTS = tuple(int(128 * 1.25**n) for n in range(34))


class Line(NamedTuple):
    model: str
    prefix: bytes  # sorting by it brings together the prompts that begin alike
    number: int
    custom_id: str
    offset: int
    length: int


class _Body(msgspec.Struct):
    """Only what we need. The gateway and the engine judge the rest."""

    model: str
    stream: bool | None = None
    tools: Raw = Raw()
    instructions: Raw = Raw()
    messages: Raw = Raw()
    prompt: Raw = Raw()
    input: Raw = Raw()


class _Request(msgspec.Struct):
    custom_id: str
    method: str
    url: str
    body: _Body


class _Sent(msgspec.Struct):
    body: Raw


class InputFile:
    def __init__(self, path: Path, endpoint: str | None, models: Container[str] | None) -> None:
        """With no `endpoint` the first line gives it. With no `models`, any is taken."""
        self.endpoint = endpoint
        self._path = path
        self._models = models

    def read(self) -> Iterator[Line | Problem]:
        """Repeated ids are left to the caller, who has somewhere to keep them."""
        requests = offset = 0
        # Latin-1 gives each byte one character, so offsets are exact for any kind of line end.
        with self._path.open(encoding="latin-1", newline="") as file:
            for number, text in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
                data = text.encode("latin-1").removeprefix(codecs.BOM_UTF8)
                offset += len(text)
                requests += (is_request := bool(data) and not data.isspace())
                if problem := _past_a_limit(number, requests, len(text)):
                    yield problem
                    return
                if is_request:
                    yield self._line(data, number, offset - len(data))
        if not requests:
            yield Problem("empty_file", "The file holds no request.")

    def _line(self, data: bytes, number: int, offset: int) -> Line | Problem:
        if isinstance(request := _decode(data), Problem):
            return request._replace(line=number)
        if problem := self._check(request):
            return problem._replace(line=number)
        body = request.body
        return Line(body.model, _prefix(body), number, request.custom_id, offset, len(data))

    def _check(self, request: _Request) -> Problem | None:
        model = request.body.model
        if not 0 < len(request.custom_id.encode()) <= _MAX_CUSTOM_ID:
            message = f"custom_id must have from 1 to {_MAX_CUSTOM_ID} bytes."
            return Problem("invalid_custom_id", message, "custom_id")
        if request.method.upper() != "POST":
            return Problem("invalid_method", "method must be POST.", "method")
        if request.url not in ENDPOINTS:
            return Problem("invalid_url", f"url must be one of {', '.join(ENDPOINTS)}.", "url")
        self.endpoint = self.endpoint or request.url
        if request.url != self.endpoint:
            message = f"url is {request.url}, but the batch's endpoint is {self.endpoint}."
            return Problem("mismatched_endpoint", message, "url")
        if request.body.stream:
            return Problem(
                "invalid_request", "A batch's replies cannot be streamed.", "body.stream"
            )
        if len(model) > _MAX_MODEL or (self._models is not None and model not in self._models):
            message = (
                f"The model {model[:_SHOWN]!r} does not exist. /v1/models lists those that do."
            )
            return Problem("model_not_found", message, "body.model")
        return None


def repeated(line: Line, first: int) -> Problem:
    message = f"The custom_id {line.custom_id[:_SHOWN]!r} is already that of line {first}."
    return Problem("duplicate_custom_id", message, "custom_id", line.number)


def read_body(path: Path, line: Line) -> memoryview:
    """As its author wrote it."""
    with path.open("rb") as file:
        file.seek(line.offset)
        return memoryview(msgspec.json.decode(file.read(line.length), type=_Sent).body)


def _past_a_limit(number: int, requests: int, length: int) -> Problem | None:
    if length > MAX_LINE:
        message = f"The line is longer than {MAX_LINE >> 20} MiB."
        return Problem("line_too_long", message, None, number)
    if requests > MAX_REQUESTS or number > _MAX_LINES:
        message = f"A file may hold {MAX_REQUESTS:,} requests, in {_MAX_LINES:,} lines: split it."
        return Problem("too_many_requests", message, None, number)
    return None


def _decode(data: bytes) -> _Request | Problem:
    try:
        if "\0" in data.decode():  # as in UTF-16
            raise UnicodeError
        return msgspec.json.decode(data, type=_Request)
    except UnicodeError:
        cause = "is not UTF-8 text: save the file as UTF-8, and do not compress it"
    except RecursionError:
        cause = "is nested too deeply"
    except msgspec.ValidationError as error:  # which names the field, and quotes no value
        if data.lstrip().startswith(b"{"):
            return Problem("invalid_request", f"{error}.".replace("$.", ""), field_of(error))
        cause = "is not a JSON object: write one request on each line, with no list around them"
    except msgspec.DecodeError as error:
        cause = f"is not one whole JSON object: {error}"
    return Problem("invalid_json_line", f"The line {cause}.")


def field_of(error: Exception) -> str | None:
    message, _, path = str(error).partition(" - at `$.")
    missing = message.partition("missing required field `")[2]
    return ".".join(part.rstrip("`") for part in (path, missing) if part) or None


def _prefix(body: _Body) -> bytes:
    """The checksums of ever longer starts of the prompt, in the order of a chat template."""
    fields = body.tools, body.instructions, body.messages, body.prompt, body.input
    text = b"".join(memoryview(each)[: _CUTS[-1]] for each in fields)
    sums, checksum, start = bytearray(), 0, 0
    for cut in _CUTS:
        if cut > len(text):
            break
        checksum, start = crc32(text[start:cut], checksum), cut
        sums += checksum.to_bytes(4)[:2]  # a collision costs only a cache miss
    return bytes(sums)
