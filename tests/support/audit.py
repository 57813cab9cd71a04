"""Reads the API server's own record of who wrote what."""

from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import attrs
import msgspec


@attrs.frozen
class Write:
    """A request to change something, whether or not it was granted."""

    user: str
    verb: str
    api_version: str
    resource: str
    subresource: str
    namespace: str
    name: str
    code: int
    received: float  # Unix time
    request: Any = attrs.field(repr=False)  # neither body is kept for admin
    response: Any = attrs.field(repr=False)

    @property
    def granted(self) -> bool:
        return self.code < 300


class AuditLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._start = 0

    def forget(self) -> None:
        """Later calls see only what is written from now on."""
        self._start += len(self._whole_lines())

    def writes(self, **fields: object) -> list[Write]:
        """Those with the given fields, as in `writes(verb="delete", resource="pods")`.

        They are in the order of their receipt. The file has them in the order of their replies.
        """
        writes = sorted(map(_read, self._whole_lines().splitlines()), key=lambda w: w.received)
        return [w for w in writes if all(getattr(w, key) == fields[key] for key in fields)]

    def _whole_lines(self) -> bytes:
        with self.path.open("rb") as log:
            log.seek(self._start)
            data = log.read()
        return data[: data.rfind(b"\n") + 1]


@cache
def audit_log(plane):
    return AuditLog(plane.audit_file)


def _read(line: bytes) -> Write:
    entry = msgspec.json.decode(line)
    target = entry.get("objectRef", {})
    return Write(
        user=entry["user"].get("username", ""),
        verb=entry["verb"],
        api_version="/".join(filter(None, (target.get("apiGroup"), target.get("apiVersion")))),
        resource=target.get("resource", ""),
        subresource=target.get("subresource", ""),
        namespace=target.get("namespace", ""),
        name=target.get("name", ""),
        code=entry.get("responseStatus", {}).get("code", 500),
        received=datetime.fromisoformat(entry["requestReceivedTimestamp"]).timestamp(),
        request=entry.get("requestObject"),
        response=entry.get("responseObject"),
    )
