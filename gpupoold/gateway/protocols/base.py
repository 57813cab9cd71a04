"""A parsed request, and what OpenAI's APIs have in common."""

from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from gpupoold.api import Json
from gpupoold.gateway.errors import RequestError, invalid
from gpupoold.gateway.protocols import chunks
from gpupoold.gateway.protocols.encoded import EncodedObject, Pieces, encode
from gpupoold.gateway.protocols.media import has_remote_media

MAX_VALUES = 2_000_000  # in one body, which bounds the time and the memory of decoding it
_MAX_MODEL = 2048
_LONG_BODY = 1 << 17  # whose length alone is too much for one turn

# A stream with any of these fields cannot be continued from its text: a grammar would start again,
# or the reply would describe the longer prompt.
_NOT_PLAIN = (
    "audio",
    "echo",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "json_schema",
    "prompt_embeds",
    "return_token_ids",
    "structural_tag",
    "structured_outputs",
    "suffix",
    "truncate_prompt_tokens",
    "use_beam_search",
)
_TOOL_CHOICES = ("tool_choice", "function_call")
_TOKEN_LIMITS = ("max_completion_tokens", "max_tokens")
_TOKEN_COUNTS = {**dict.fromkeys(_TOKEN_LIMITS, 1), "min_tokens": 0}  # with the least of each
# A stream keeps every prefix of its stop strings, so their characters are bounded.
_MAX_STOP = 64
_MAX_STOP_TEXT = 512
_RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}
_EXPECTED = {int: "a whole number", bool: "true or false", dict: "an object", str: "a string"}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


@attrs.frozen
class Progress:
    """The part of an answer that the client already has."""

    text: str
    tokens: int
    reasoning: Mapping[str, str] = attrs.field(factory=dict)  # by the field that it came in


@attrs.frozen
class InferenceRequest:
    protocol: "ApiProtocol"
    model: str
    body: EncodedObject  # as objects it can take thirty times the memory
    token_counts: Mapping[str, int]  # the fields that a continuation lowers
    stream: bool
    wants_usage: bool
    wants_running_usage: bool
    generates_silently: bool
    max_tokens: int | None
    choices: int
    continuable: bool
    stops: tuple[str, ...]  # empty unless it is continuable
    withheld: int  # characters that vLLM keeps back in case they begin a stop string

    def upstream_body(self, progress: Progress | None, model: str | None, vllm: bool) -> Pieces:
        """Asks for all that follows `progress`. Only a `vllm` upstream gets vLLM's extensions."""
        changes: dict[str, Pieces] = {}
        if model:
            changes["model"] = [encode(model)]
        if self.stream and not vllm:
            changes["stream_options"] = [b'{"include_usage":true}']
        if progress:
            changes |= self.protocol.continue_from(self.body.fields, progress)
            for name, count in self.token_counts.items():
                changes[name] = [b"%d" % max(_TOKEN_COUNTS[name], count - progress.tokens)]
        return self.body.pieces(changes)


class ApiProtocol:
    """One API. A subclass names its route and overrides whatever differs."""

    route: str  # below /v1, both here and upstream
    streams = True
    media_fields: tuple[str, ...] = ("messages", "input")  # which are searched for remote URLs
    token_limits: tuple[str, ...] = _TOKEN_LIMITS  # the first that is set wins
    empty_choice: Json = {}  # how an event's choice says that it has no text
    continued_fields: tuple[str, ...] = ()  # which `continue_from` reads or replaces
    read_event = staticmethod(chunks.read_event)
    read_reply = staticmethod(chunks.read_reply)

    def prepare(self, body: Json) -> None:
        """Checks the fields that only this API has, and fills in its defaults."""

    def prompts(self, body: Json) -> int:
        """How many there are, each with its own `n` choices."""
        return 1

    def generates_silently(self, body: Json) -> bool:
        """Whether the engine may generate many tokens before it sends the first byte."""
        return not body.get("stream")

    def can_continue(self, body: Json) -> bool:
        """Whether `continue_from` works for this request."""
        return False

    def continue_from(self, fields: Mapping[str, bytes], progress: Progress) -> dict[str, Pieces]:
        """Adds the text so far. Token ids could end inside a character, which vLLM mishandles."""
        raise NotImplementedError

    @staticmethod
    def error_body(error: RequestError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        fields = {"message": error.message, "type": _ERROR_TYPES.get(error.status, kind)}
        return {"error": {**fields, "param": error.param, "code": error.code}}

    def parse(self, data: bytes, allow_remote_media: bool = False) -> InferenceRequest:
        """Checks only what the gateway itself relies on. The engine judges the rest."""
        try:
            return self._parse(_decode(data), allow_remote_media)
        except RecursionError:  # nothing decodes the body again, so a move cannot meet this
            raise RequestError(400, "invalid_json", "The body is nested too deeply.") from None

    def _parse(self, body: Json, allow_remote_media: bool) -> InferenceRequest:
        if not (model := _field(body, "model", str)):
            raise invalid("model", "is required")
        if len(model) > _MAX_MODEL:
            raise invalid("model", f"is longer than {_MAX_MODEL} characters")
        self.prepare(body)
        if body.get("encoding_format") in ("bytes", "bytes_only"):  # the reply would not be JSON
            raise invalid("encoding_format", "must be float or base64")
        if not allow_remote_media and has_remote_media([*map(body.get, self.media_fields)]):
            cause = "Remote media URLs are switched off here. Send the media as a data: URL."
            raise RequestError(400, "remote_media", cause, "messages")

        stream = bool(_field(body, "stream", bool)) and self.streams
        options = _field(body, "stream_options", dict) or {}
        usage = bool(options.get("include_usage"))
        if stream:  # one event can hold several tokens, so we ask for the engine's own count
            body["stream_options"] = options | _RUNNING_USAGE
        limits = {name: _field(body, name, int) for name in _TOKEN_LIMITS}
        limit = next((limits[name] for name in self.token_limits if limits[name] is not None), 0)
        stops = _stops(body)
        choices = max(1, _field(body, "n", int) or 1) * self.prompts(body)
        continuable = stream and choices == 1 and _is_plain(body, stops) and self.can_continue(body)
        withholds = continuable and stops and not body.get("include_stop_str_in_output")
        counts = {name: n for name in _TOKEN_COUNTS if type(n := body.get(name)) is int and n > 0}
        generates_silently = self.generates_silently(body)
        changing = ("model", "stream_options", *counts, *self.continued_fields)
        return InferenceRequest(
            protocol=self,
            model=model,
            # It is encoded again so that the engine sees what we checked, even if a key came twice.
            body=EncodedObject.of(body, changing),
            token_counts=counts,
            stream=stream,
            wants_usage=usage,
            wants_running_usage=usage and bool(options.get("continuous_usage_stats")),
            generates_silently=generates_silently,
            max_tokens=limit if limit > 0 else None,
            choices=choices,
            continuable=continuable,
            stops=stops if continuable else (),
            withheld=max(map(len, stops)) - 1 if withholds else 0,
        )


def is_list_of(items: Any, kind: type) -> bool:
    return isinstance(items, list) and all(isinstance(item, kind) for item in items)


def cost_of_parsing(data: bytes) -> int:
    """As the pacer counts. The slowest bytes are those of a number with thousands of digits."""
    return len(data) // 8 + (_most_values(data) if len(data) < _LONG_BODY else 0)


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


def _field(body: Json, name: str, kind: type) -> Any:
    value = body.get(name)
    if kind is int and type(value) is float and value.is_integer():
        value = body[name] = int(value)
    if value is not None and type(value) is not kind:
        raise invalid(name, f"must be {_EXPECTED[kind]}")
    if isinstance(value, int) and abs(value) >= 1 << 31:
        raise invalid(name, "is out of range")
    return value


def _stops(body: Json) -> tuple[str, ...]:
    stop = body.get("stop") or []
    if not isinstance(stop, str) and not is_list_of(stop, str):
        raise invalid("stop", "must be a string or a list of strings")
    return (stop,) if isinstance(stop, str) else tuple(filter(None, stop))


def _is_plain(body: Json, stops: tuple[str, ...]) -> bool:
    return (
        sum(map(len, stops)) <= _MAX_STOP_TEXT
        and all(len(stop) <= _MAX_STOP for stop in stops)
        and not any(body.get(name) or body.get(name) == {} for name in _NOT_PLAIN)
        and body.get("response_format") in (None, {"type": "text"})
        and all(body.get(name) in (None, "auto", "none") for name in _TOOL_CHOICES)
        and body.get("best_of") in (None, 1)
        and body.get("prompt_logprobs") is None
    )
