"""What all APIs have in common: decoding a body, checking it, and the shape of an error."""

from collections.abc import Mapping
from typing import Any

import msgspec

from gpupoold.api import Json
from gpupoold.gateway.errors import RequestError, invalid
from gpupoold.gateway.protocols import chunks
from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.encoded import EncodedObject, Pieces
from gpupoold.gateway.protocols.media import has_remote_media, remote_media
from gpupoold.gateway.protocols.request import InferenceRequest

MAX_VALUES = 2_000_000  # in one body, which bounds the time and the memory of decoding it
_MAX_MODEL = 2048
_LONG_BODY = 1 << 17  # whose length alone is too much for one turn
_EXPECTED = {
    int: "a whole number",
    bool: "true or false",
    dict: "an object",
    list: "a list",
    str: "a string",
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiProtocol:
    """One API. A subclass names its route and overrides whatever differs."""

    route: str  # upstream: below /v1, unless it begins with a slash
    media_fields: tuple[str, ...] = ("messages", "input")  # which are searched for remote URLs
    has_template = False  # which an engine puts around the text of a continuation
    read_reply = staticmethod(chunks.read_reply)

    @property
    def path(self) -> str:
        """Where clients send it."""
        return self.route if self.route.startswith("/") else f"/v1/{self.route}"

    def cost_of_parsing(self, data: bytes) -> int:
        return cost_of_parsing(data)

    def prepare(self, body: Json) -> None:
        """Checks the fields that only this API has, and fills in its defaults."""

    def choice_saying(self, texts: Mapping[str, str]) -> Json:
        """The fields of an event's choice, given its `content` or reasoning."""
        raise NotImplementedError

    def continue_from(self, fields: Mapping[str, bytes], progress: Progress) -> dict[str, Pieces]:
        """The changes that add the answer so far to the prompt."""
        raise NotImplementedError

    @staticmethod
    def error_body(error: RequestError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        fields = {"message": error.message, "type": _ERROR_TYPES.get(error.status, kind)}
        return {"error": {**fields, "param": error.param, "code": error.code}}

    def parse(
        self, data: bytes, allow_remote_media: bool = False, content_type: str = ""
    ) -> InferenceRequest:
        """Checks only what the gateway itself relies on. The engine judges the rest."""
        try:
            return self.accept(_decode(data), allow_remote_media)
        except RecursionError:  # nothing decodes the body again, so a move cannot meet this
            raise RequestError(400, "invalid_json", "The body is nested too deeply.") from None

    def accept(self, body: Json, allow_remote_media: bool) -> InferenceRequest:
        model = model_of(body)
        self.prepare(body)
        if body.get("encoding_format") in ("bytes", "bytes_only"):  # the reply would not be JSON
            raise invalid("encoding_format", "must be float or base64")
        for name in () if allow_remote_media else self.media_fields:
            if has_remote_media(body.get(name), is_content=name != "messages"):
                raise remote_media(name)
        return self.request(model, body)

    def request(self, model: str, body: Json) -> InferenceRequest:
        """It is encoded again so that the engine sees what we checked, even if a key came twice."""
        return InferenceRequest(self, model, EncodedObject.of(body, ("model", "priority")))


def model_of(body: Json) -> str:
    if not (model := field(body, "model", str)):
        raise invalid("model", "is required")
    if len(model) > _MAX_MODEL:
        raise invalid("model", f"is longer than {_MAX_MODEL} characters")
    return str(model)


def is_list_of(items: Any, kind: type) -> bool:
    return isinstance(items, list) and all(isinstance(item, kind) for item in items)


def cost_of_parsing(data: bytes, per_value: int = 1) -> int:
    """As the pacer counts. The slowest bytes are those of a number with thousands of digits."""
    return len(data) // 8 + (per_value * _most_values(data) if len(data) < _LONG_BODY else 0)


def _most_values(data: bytes) -> int:
    return sum(map(data.count, (b",", b"[", b"{")))


def _decode(data: bytes) -> Json:
    if len(data) > MAX_VALUES and _most_values(data) > MAX_VALUES:
        raise RequestError(413, "request_too_large", f"The body has more than {MAX_VALUES} values.")
    try:
        return msgspec.json.decode(data, type=Json)
    except UnicodeError:  # whose message quotes the body
        cause = "it is not UTF-8"
    except ValueError as error:
        cause = str(error)
    raise RequestError(400, "invalid_json", f"The body is not a JSON object: {cause}.")


def field(body: Json, name: str, kind: type, within: str = "") -> Any:
    """`within` is the path to `body`, with its last dot."""
    value = body.get(name)
    if kind is int and type(value) is float and value.is_integer():
        value = body[name] = int(value)
    if value is not None and type(value) is not kind:
        raise invalid(within + name, f"must be {_EXPECTED[kind]}")
    if isinstance(value, int) and abs(value) >= 1 << 31:
        raise invalid(within + name, "is out of range")
    return value
