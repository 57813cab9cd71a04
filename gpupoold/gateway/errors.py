"""Errors for the client, and failures of an upstream."""

from typing import Any

import attrs
import msgspec

_MAX_MESSAGE = 2000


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


def engine_error(status: int, body: bytes) -> RequestError:
    """Reads an engine's error reply, whose shape differs between engines and versions."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        fields = {}
    inner = fields.get("error")
    fields = inner if isinstance(inner, dict) else {"message": inner, **fields}
    texts = {key: value for key, value in fields.items() if isinstance(value, str)}
    message = texts.get("message") or texts.get("detail") or "The engine refused the request."
    code = texts.get("code", "invalid_request")
    return RequestError(status, code, message[:_MAX_MESSAGE], texts.get("param"))


class UpstreamError(Exception):
    """The upstream did not finish. The message is logged, so it never quotes the upstream."""


class Unavailable(UpstreamError):
    """The upstream did not begin, so the request cannot be what went wrong."""


class Unreachable(Unavailable):
    """No connection could be made."""
