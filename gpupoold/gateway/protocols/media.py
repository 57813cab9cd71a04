"""Finds media URLs, which an engine would fetch from inside the cluster."""

import re
from itertools import repeat
from typing import Any

from gpupoold.gateway.errors import RequestError

_SCHEME = re.compile(r"[\x00-\x20]*[a-z][a-z0-9+.\-\t\r\n]*:", re.IGNORECASE)
_PATH = re.compile(r"/(?!9j/)|[^.]{0,4096}+\.")  # a JPEG's base64 begins with /9j/
_FILE_KEYS = ("image", "video")  # in SGLang's embeddings, where they can also name a local file
_MEDIA_KEYS = ("url", "data", *_FILE_KEYS)
_CONTENT_KEYS = ("content", "reasoning")  # vLLM takes a part in a message's reasoning too


def remote_media(param: str) -> RequestError:
    cause = "Remote media URLs are switched off here. Send the media in the request, as base64."
    return RequestError(400, "remote_media", cause, param)


def has_remote_media(field: Any, is_content: bool) -> bool:
    """Engines accept many shapes of content part, so this looks at every one, at any depth.

    Unless all of the field `is_content`, only a message's content and reasoning count.
    """
    pending: list[tuple[str, Any, bool]] = [("", [field], is_content)]
    while pending:
        key, value, in_content = pending.pop()
        for name, item in value.items() if type(value) is dict else zip(repeat(key), value):
            inside = in_content or name in _CONTENT_KEYS
            if type(item) is str:
                if inside and _is_remote(name, item):
                    return True
            elif item and (type(item) is dict or type(item) is list):
                pending.append((name, item, inside))
    return False


def _is_remote(key: str, value: str) -> bool:
    if not key.endswith(_MEDIA_KEYS) or value[:5].lower() == "data:":
        return False
    is_path = key in _FILE_KEYS and _PATH.match(value)
    return key.endswith("url") or bool(is_path or _SCHEME.match(value))
