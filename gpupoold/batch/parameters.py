"""Checks what a client sends beside a file's bytes."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from gpupoold.batch.input_file import field_of
from gpupoold.batch.objects import Page
from gpupoold.batch.records import ENDPOINTS, KEPT_FOR, Batch, Submitter, new_id
from gpupoold.gateway.errors import RequestError, invalid
from gpupoold.settings.units import parse_duration

_LONGEST_WINDOW = 30 * 24 * 3600
_LEAST_KEPT = 3600


class _Expiry(msgspec.Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=_LEAST_KEPT, le=KEPT_FOR)]


_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class _Create(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: _Expiry | None = None


def new_batch(body: bytes, submitter: Submitter, now: int) -> Batch:
    try:
        asked = msgspec.json.decode(body, type=_Create)
    except msgspec.ValidationError as error:
        message = f"{error!s:.300}.".replace("$.", "")
        raise RequestError(400, "invalid_request", message, field_of(error)) from None
    except (ValueError, RecursionError):
        raise RequestError(400, "invalid_json", "The body is not a JSON object.") from None
    if asked.endpoint not in ENDPOINTS:
        raise invalid("endpoint", f"must be one of {', '.join(ENDPOINTS)}")
    try:
        window = window_seconds(asked.completion_window)
    except ValueError as error:
        raise invalid("completion_window", str(error)) from None
    return Batch(
        new_id("batch_"),
        submitter,
        asked.endpoint,
        asked.input_file_id,
        asked.completion_window,
        now,
        now + window,
        asked.metadata,
        asked.output_expires_after.seconds if asked.output_expires_after else KEPT_FOR,
    )


def window_seconds(text: str) -> int:
    days = re.fullmatch("([0-9]{1,6})d", text)
    try:
        seconds = int(days[1]) * 24 * 3600 if days else parse_duration(text)
    except ValueError:
        seconds = 0
    if not 1 <= seconds <= _LONGEST_WINDOW:
        raise ValueError("must be a duration such as 24h, 90m or 7d, from 1s to 30d")
    return math.ceil(seconds)


def kept_for(form: Mapping[str, str]) -> int:
    """Checks an upload's fields, and returns the seconds until its file expires."""
    if form.get("purpose") != "batch":
        raise invalid("purpose", "must be batch, since files here are for nothing else")
    if not any(name.startswith("expires_after") for name in form):
        return KEPT_FOR
    if form.get("expires_after[anchor]") != "created_at":
        raise invalid("expires_after[anchor]", "must be created_at")
    return _whole_number(form, "expires_after[seconds]", _LEAST_KEPT, KEPT_FOR)


def page_of(query: Mapping[str, str], default: int, most: int) -> Page:
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise invalid("order", "must be asc or desc")
    limit = _whole_number(query, "limit", 1, most) if "limit" in query else default
    return Page(limit, query.get("after") or None, order == "asc", query.get("purpose") or None)


def _whole_number(fields: Mapping[str, str], name: str, least: int, most: int) -> int:
    text = fields.get(name, "")
    if not (re.fullmatch("[0-9]{1,12}", text) and least <= int(text) <= most):
        raise invalid(name, f"must be a whole number from {least} to {most}")
    return int(text)
