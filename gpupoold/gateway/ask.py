"""A client's request: what it asks for, and how to ask another engine for the rest of it."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import attrs
import msgspec

from gpupoold.gateway.errors import Refusal, invalid
from gpupoold.gateway.media import names_remote_media

Json = dict[str, Any]

MAX_VALUES = 2_000_000  # roughly, in one body: every stream waits while they are decoded

# With any of these, the text so far is not enough to go on from: a grammar would start again, or
# the reply would describe the longer prompt.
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
_LIMITS = ("max_completion_tokens", "max_tokens")  # the first wins
_COMPLETION_TOKENS = 16  # the API's default, which must not start afresh at each move
# In characters. A stream keeps every prefix of its stop strings, which grows as the square.
_MAX_STOP = 64
_MAX_STOP_TEXT = 512
_EXPECTED = {int: "a whole number", bool: "true or false", dict: "an object", str: "a string"}


class Route(StrEnum):
    CHAT = "chat/completions"
    COMPLETIONS = "completions"
    EMBEDDINGS = "embeddings"


@attrs.frozen
class Progress:
    """The part of an answer that the client has."""

    text: str
    tokens: int
    reasoning: Mapping[str, str] = attrs.field(factory=dict)  # by the field that it came in


@attrs.frozen
class Ask:
    route: Route
    model: str
    body: bytes  # kept encoded: as objects it can take twenty times the memory
    stream: bool
    wants_usage: bool
    wants_running_usage: bool
    hides_reasoning: bool
    max_tokens: int | None
    choices: int
    stops: tuple[str, ...]  # only if it is continuable
    withheld: int  # the last characters, which vLLM keeps back in case they begin one of those
    continuable: bool

    def rendered(self, progress: Progress | None, model: str | None, extended: bool) -> bytes:
        """The body for an upstream. To one that is not `extended` we add none of vLLM's fields."""
        if not progress and not model and extended:
            return self.body
        body = msgspec.json.decode(self.body)
        body["model"] = model or self.model
        if self.stream and not extended:
            body["stream_options"] = {"include_usage": True}
        if progress:
            _continue(body, self.route, progress)
        return msgspec.json.encode(body)


def read_ask(route: Route, data: bytes, *, allow_remote_media: bool = False) -> Ask:
    """Checks only what the gateway itself relies on. The rest is for the engine to judge."""
    if len(data) > MAX_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise Refusal(413, "request_too_large", f"The body has more than {MAX_VALUES} values.")
    try:
        body = msgspec.json.decode(data, type=Json)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "invalid_json", f"The body is not a JSON object: {error}.") from None
    if not (model := _field(body, "model", str)):
        raise invalid("model", "is required")
    messages = body.get("messages")
    if route is Route.CHAT and not (messages and _all(messages, dict)):
        raise invalid("messages", "must be a list of at least one object")
    if body.get("encoding_format") in ("bytes", "bytes_only"):  # vLLM's reply would not be JSON
        raise invalid("encoding_format", "must be float or base64")
    if not allow_remote_media and names_remote_media([messages, body.get("input")]):
        cause = "Remote media URLs are switched off here. Send the media as a data: URL."
        raise Refusal(400, "remote_media", cause, "messages")

    stream = bool(_field(body, "stream", bool)) and route is not Route.EMBEDDINGS
    options = _field(body, "stream_options", dict) or {}
    if stream:
        # The running count is exact where counting events is not: one can hold several tokens.
        body["stream_options"] = {**options, "include_usage": True, "continuous_usage_stats": True}
    if route is Route.COMPLETIONS and body.get("max_tokens") is None:
        body["max_tokens"] = _COMPLETION_TOKENS
    limits = [limit for name in _LIMITS if (limit := _field(body, name, int)) is not None]
    if route is Route.COMPLETIONS:  # which knows only max_tokens
        del limits[:-1]
    stops = _stops(body)
    choices = max(1, _field(body, "n", int) or 1) * _prompts(body.get("prompt"))
    # Hidden reasoning cannot go along, and an engine that took the answer for more would hide that.
    hides = route is Route.CHAT and body.get("include_reasoning") not in (None, True)
    plain = stream and choices == 1 and not hides and _are_short(stops) and _is_plain(body, route)
    withholds = plain and stops and not body.get("include_stop_str_in_output")
    try:
        # Encoded again so that the engine sees what was checked, even if a key came twice.
        checked = msgspec.json.encode(body)
    except RecursionError:
        raise Refusal(400, "invalid_json", "The body is nested too deeply.") from None
    return Ask(
        route=route,
        model=model,
        body=checked,
        stream=stream,
        wants_usage=bool(options.get("include_usage")),
        wants_running_usage=bool(
            options.get("include_usage") and options.get("continuous_usage_stats")
        ),
        hides_reasoning=hides,
        max_tokens=limits[0] if limits and limits[0] > 0 else None,
        choices=choices,
        stops=stops if plain else (),
        withheld=max(map(len, stops)) - 1 if withholds else 0,
        continuable=plain,
    )


def _field(body: Json, name: str, kind: type) -> Any:
    value = body.get(name)
    if kind is int and type(value) is float and value.is_integer():
        value = body[name] = int(value)
    if value is not None and type(value) is not kind:
        raise invalid(name, f"must be {_EXPECTED[kind]}")
    if isinstance(value, int) and abs(value) >= 1 << 31:
        raise invalid(name, "is out of range")
    return value


def _all(items: Any, kind: type) -> bool:
    return isinstance(items, list) and all(isinstance(item, kind) for item in items)


def _stops(body: Json) -> tuple[str, ...]:
    stop = body.get("stop") or []
    if not isinstance(stop, str) and not _all(stop, str):
        raise invalid("stop", "must be a string or a list of strings")
    return (stop,) if isinstance(stop, str) else tuple(filter(None, stop))


def _are_short(stops: tuple[str, ...]) -> bool:
    return sum(map(len, stops)) <= _MAX_STOP_TEXT and all(len(stop) <= _MAX_STOP for stop in stops)


def _prompts(prompt: Any) -> int:
    """A list of numbers is one prompt in tokens. Any other list is several prompts."""
    return len(prompt) if isinstance(prompt, list) and not _all(prompt, int) else 1


def _is_plain(body: Json, route: Route) -> bool:
    if (
        any(body.get(name) or body.get(name) == {} for name in _NOT_PLAIN)
        or body.get("response_format") not in (None, {"type": "text"})
        or any(body.get(name) not in (None, "auto", "none") for name in _TOOL_CHOICES)
        or body.get("best_of") not in (None, 1)
        or body.get("prompt_logprobs") is not None
    ):
        return False
    if route is Route.COMPLETIONS:  # whose logprobs carry offsets into the text
        prompt = body.get("prompt")
        is_text = isinstance(prompt, str) or bool(prompt and _all(prompt, str))
        return is_text and body.get("logprobs") is None
    if body.get("continue_final_message"):
        return isinstance(body["messages"][-1].get("content"), str)
    return body.get("add_generation_prompt") is not False


def _continue(body: Json, route: Route, progress: Progress) -> None:
    """By text, never by token ids: a cut inside a character makes vLLM send back the prompt."""
    if route is Route.COMPLETIONS:
        body["prompt"] = "".join(body["prompt"]) + progress.text
    else:
        if not body.get("continue_final_message"):
            body["messages"].append({"role": "assistant", "content": ""})
        answer = body["messages"][-1]
        answer.update(progress.reasoning, content=answer["content"] + progress.text)
        body.update(continue_final_message=True, add_generation_prompt=False)
    for name, least in (*((limit, 1) for limit in _LIMITS), ("min_tokens", 0)):
        if type(count := body.get(name)) is int and count > 0:
            body[name] = max(least, count - progress.tokens)
