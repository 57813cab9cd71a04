"""Finds media URLs, which an engine would fetch from inside the cluster."""

import re
from typing import Any

_SCHEME = re.compile(r"[\x00-\x20]*[a-z][a-z0-9+.\-\t\r\n]*:", re.IGNORECASE)


def has_remote_media(messages: Any) -> bool:
    """Engines accept many shapes of content part, so this looks at every one, at any depth."""
    pending = [("", messages, False)]
    while pending:
        key, value, in_content = pending.pop()
        if isinstance(value, dict):
            pending += [(k, item, in_content or key == "content") for k, item in value.items()]
        elif isinstance(value, list):
            pending += [(key, item, in_content) for item in value]
        elif in_content and isinstance(value, str) and _is_remote(key, value):
            return True
    return False


def _is_remote(key: str, value: str) -> bool:
    if value[:5].lower() == "data:":
        return False
    return key.endswith("url") or (key.endswith("data") and bool(_SCHEME.match(value)))
