"""Finds media URLs, which an engine would fetch from inside the cluster."""

import re
from itertools import repeat
from typing import Any

_SCHEME = re.compile(r"[\x00-\x20]*[a-z][a-z0-9+.\-\t\r\n]*:", re.IGNORECASE)


def has_remote_media(messages: list[Any]) -> bool:
    """Engines accept many shapes of content part, so this looks at every one, at any depth."""
    pending: list[tuple[str, Any, bool]] = [("", messages, False)]
    while pending:
        key, value, in_content = pending.pop()
        for name, item in value.items() if type(value) is dict else zip(repeat(key), value):
            inside = in_content or name == "content"
            if type(item) is str:
                if inside and _is_remote(name, item):
                    return True
            elif item and (type(item) is dict or type(item) is list):
                pending.append((name, item, inside))
    return False


def _is_remote(key: str, value: str) -> bool:
    if not key.endswith(("url", "data")) or value[:5].lower() == "data:":
        return False
    return key.endswith("url") or bool(_SCHEME.match(value))
