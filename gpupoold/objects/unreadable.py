"""Makes the record of an object that its own reader has failed on."""

from typing import Any

import msgspec

from gpupoold.api.records import Unreadable
from gpupoold.kube.wire import Wire


class _Parts(Wire):
    metadata: dict[str, Any]
    spec: Any = None
    status: Any = None


def read_unreadable(kind: str, raw: msgspec.Raw, cause: str) -> Unreadable:
    parts = msgspec.json.decode(raw, type=_Parts)
    uid, namespace, name = (_text(parts.metadata, key) for key in ("uid", "namespace", "name"))
    holds_room = kind == "pod" and _text(parts.status, "phase") not in ("Failed", "Succeeded")
    node = _text(parts.spec, "nodeName") if holds_room else ""
    return Unreadable(uid, kind, namespace, name, cause, node)


def _text(part: Any, key: str) -> str:
    return found if isinstance(part, dict) and isinstance(found := part.get(key), str) else ""
