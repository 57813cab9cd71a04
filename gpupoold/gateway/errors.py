"""Errors for the client, and failures of an upstream."""

import re
from typing import Any

import attrs
import msgspec

NO_SPARE_CAPACITY = "no_spare_capacity"
ENGINE_BUSY = "engine_busy"
MAX_ERROR = 64 << 10  # bytes of an engine's error that are read
_MAX_MESSAGE = 2000
_NAME = re.compile(r"[\w.\[\]-]{1,128}", re.ASCII)
# As much of a message as is there, in whole characters.
_MESSAGE_START = re.compile(
    r'"(?:message|detail|error)"\s*+:\s*+("(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]'
    r"|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}"
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+)"
)


@attrs.define
class RequestError(Exception):
    """An error reply. The request's protocol puts it in the format that the client expects."""

    status: int
    code: str
    message: str
    param: str | None = None
    retry_after: int = 0


def invalid(param: str, cause: str) -> RequestError:
    return RequestError(400, "invalid_request", f"{param} {cause}.", param)


def no_spare_capacity() -> RequestError:
    message = "No replica has room for batch work just now."
    return RequestError(503, NO_SPARE_CAPACITY, message, retry_after=1)


def engine_error(status: int, body: bytes) -> RequestError:
    """Reads an engine's error reply, whose shape differs between engines and versions.

    vLLM's can repeat the whole request, so one that is too long still gives its message.
    """
    text = body[:MAX_ERROR].decode(errors="replace")
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError):
        start = _MESSAGE_START.search(text)
        fields = {"message": msgspec.json.decode(f'{start[1]}"')} if start else {}
    inner = fields.get("error")
    fields = inner if isinstance(inner, dict) else {"message": inner, **fields}
    texts = {key: value for key, value in fields.items() if isinstance(value, str)}
    message = texts.get("message") or texts.get("detail") or "The engine refused the request."
    # The code is logged, so it cannot be free text.
    names = {key: texts[key] for key in ("code", "param") if _NAME.fullmatch(texts.get(key, ""))}
    code = names.get("code", "invalid_request")
    return RequestError(status, code, message[:_MAX_MESSAGE], names.get("param"))


class UpstreamError(Exception):
    """The upstream did not finish. The message is logged, so it never quotes the upstream."""


class Unavailable(UpstreamError):
    """The upstream did not begin, so the request cannot be what went wrong."""


class Busy(Unavailable):
    """It answered 429 or 503."""


class NoRoute(Unavailable):
    """The upstream lacks this API, which says nothing of how it serves the others."""


class Unreachable(Unavailable):
    """No connection could be made."""
