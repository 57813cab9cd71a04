"""Lets pages of the listed origins call the API. No cookie counts here, so none is allowed."""

import re
from collections.abc import Collection, Mapping

_HEADER_NAMES = re.compile(r"[\w, -]{1,2048}", re.ASCII)


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    return method == "OPTIONS" and "Access-Control-Request-Method" in headers


def cors_headers(
    origins: Collection[str], method: str, headers: Mapping[str, str]
) -> dict[str, str]:
    origin = "*" if "*" in origins else headers.get("Origin")
    if origin is None or origin not in origins:
        return {"Vary": "Origin"}
    allowed = {"Vary": "Origin", "Access-Control-Allow-Origin": origin}
    if not is_preflight(method, headers):
        return allowed | {"Access-Control-Expose-Headers": "*"}
    # A wildcard would not cover Authorization, and each client library has headers of its own.
    if _HEADER_NAMES.fullmatch(asked := headers.get("Access-Control-Request-Headers", "")):
        allowed["Access-Control-Allow-Headers"] = asked
    return allowed | {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Max-Age": "600",
    }
