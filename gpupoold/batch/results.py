"""The lines of a batch's output file and of its error file."""

from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from gpupoold.batch.input_file import Line
from gpupoold.batch.records import Status, Usage, new_id

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)] | None
_NOT_RUN = {
    Status.CANCELLED: "The batch was cancelled before this request had been answered.",
    Status.EXPIRED: "The completion window ended before this request had been answered.",
}


class Result(NamedTuple):
    line: Line
    succeeded: bool
    parts: tuple[bytes, ...]  # of one line of JSON; joining them would copy a large reply
    usage: Usage = Usage()

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


class _Details(msgspec.Struct, frozen=True):
    cached_tokens: _Count = None
    reasoning_tokens: _Count = None


class _Counts(msgspec.Struct, frozen=True):
    """The Responses API has names of its own."""

    prompt_tokens: _Count = None
    input_tokens: _Count = None
    completion_tokens: _Count = None
    output_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Reply(msgspec.Struct):
    usage: _Counts | None = None


def answered(line: Line, status: int, request_id: str, body: bytes) -> Result:
    if not is_json(body):
        return unanswered(
            line, "invalid_response", f"The answer, with status {status}, is not JSON."
        )
    response = {"status_code": status, "request_id": request_id}
    start = msgspec.json.encode({**_identity(line), "error": None, "response": response})
    # In JSON, a line end can only be white space.
    one_line = body.replace(b"\n", b" ").replace(b"\r", b" ")
    parts = start.removesuffix(b"}}"), b',"body":', one_line, b"}}\n"
    return Result(line, status == 200, parts, _usage(body))


def unanswered(line: Line, code: str, message: str) -> Result:
    fields = {**_identity(line), "error": {"code": code, "message": message}, "response": None}
    return Result(line, False, (msgspec.json.encode(fields), b"\n"))


def not_run(line: Line, status: Status) -> Result:
    return unanswered(line, f"batch_{status}", _NOT_RUN[status])


def is_json(body: bytes) -> bool:
    try:
        msgspec.json.decode(body if body.isascii() else body.decode(), type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def _identity(line: Line) -> dict[str, str]:
    return {"id": new_id("batch_req_"), "custom_id": line.custom_id}


def _usage(body: bytes) -> Usage:
    counts = _Counts()
    with suppress(ValueError):
        counts = msgspec.json.decode(body, type=_Reply).usage or counts
    prompt = counts.prompt_tokens_details or counts.input_tokens_details or _Details()
    answer = counts.completion_tokens_details or counts.output_tokens_details or _Details()
    return Usage(
        counts.prompt_tokens or counts.input_tokens or 0,
        prompt.cached_tokens or 0,
        counts.completion_tokens or counts.output_tokens or 0,
        answer.reasoning_tokens or 0,
    )
