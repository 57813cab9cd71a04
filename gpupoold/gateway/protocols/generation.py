"""What chat and plain completions have in common."""

from gpupoold.api import Json
from gpupoold.gateway.errors import invalid
from gpupoold.gateway.protocols.base import ApiProtocol, field, is_list_of
from gpupoold.gateway.protocols.encoded import EncodedObject
from gpupoold.gateway.protocols.prefix import prefix_of
from gpupoold.gateway.protocols.request import (
    MAX_CONTINUED_CHOICES,
    TOKEN_COUNTS,
    TOKEN_LIMITS,
    InferenceRequest,
)

# With any of these fields, a continuation's reply would describe the longer prompt or cut it.
_NOT_CONTINUED = (
    "audio",
    "echo",
    "prompt_embeds",
    "suffix",
    "truncate_prompt_tokens",
    "use_beam_search",
)
_GRAMMARS = (
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "json_schema",
    "structural_tag",
    "structured_outputs",
)
_OURS = (
    "model",
    "priority",
    "stream_options",
    "return_token_ids",
    "timings_per_token",
    "n",
    "seed",
)
_TOOL_CHOICES = ("tool_choice", "function_call")
# A stream keeps every prefix of its stop strings, so their characters are bounded.
_MAX_STOP = 64
_MAX_STOP_TEXT = 512
_RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}


class Generation(ApiProtocol):
    token_limits: tuple[str, ...] = TOKEN_LIMITS  # the first that is set wins
    continued_fields: tuple[str, ...] = ()  # which `continue_from` reads or replaces

    def prompts(self, body: Json) -> int:
        """How many there are, each with its own `n` choices."""
        return 1

    def generates_silently(self, body: Json) -> bool:
        """Whether the engine may generate many tokens before it sends the first byte."""
        return not body.get("stream")

    def can_continue(self, body: Json) -> bool:
        raise NotImplementedError

    def takes_ids(self, body: Json) -> bool:
        return True

    def takes_text(self, body: Json) -> bool:
        raise NotImplementedError

    def request(self, model: str, body: Json) -> InferenceRequest:
        stream = bool(field(body, "stream", bool))
        options = field(body, "stream_options", dict) or {}
        usage = bool(options.get("include_usage"))
        if stream:  # one event can hold several tokens, so we ask for the engine's own count
            body["stream_options"] = options | _RUNNING_USAGE
        limits = {name: field(body, name, int) for name in TOKEN_LIMITS}
        limit = next((limits[name] for name in self.token_limits if limits[name] is not None), 0)
        stops = _stops(body)
        prompts = self.prompts(body)
        choices = max(1, field(body, "n", int) or 1) * prompts
        continuable = stream and 0 < choices <= MAX_CONTINUED_CHOICES
        continuable = continuable and _can_continue(body, stops) and self.can_continue(body)
        withholds = continuable and stops and not body.get("include_stop_str_in_output")
        counts = {name: n for name in TOKEN_COUNTS if type(n := body.get(name)) is int and n > 0}
        wants_ids = bool(body.get("return_token_ids"))
        return InferenceRequest(
            protocol=self,
            model=model,
            token_counts=counts,
            stream=stream,
            wants_usage=usage,
            wants_running_usage=usage and bool(options.get("continuous_usage_stats")),
            generates_silently=self.generates_silently(body),
            max_tokens=limit if limit > 0 else None,
            choices=choices,
            prompts=prompts,
            seed=seed if type(seed := body.get("seed")) is int and seed != -1 else None,
            continuable=continuable,
            takes_ids=continuable and self.takes_ids(body),
            takes_text=continuable and self.takes_text(body),
            has_tools=bool(body.get("tools") or body.get("functions")),
            constrained=_is_constrained(body),
            wants_ids=wants_ids,
            wants_timings=bool(body.get("timings_per_token")),
            shows_tokens=wants_ids or bool(body.get("logprobs")),
            stops=stops if continuable else (),
            withheld=max(map(len, stops)) - 1 if withholds else 0,
            prefix=prefix_of(body),
            # Last, since it takes fields out of the body.
            body=EncodedObject.of(body, (*_OURS, *counts, *self.continued_fields)),
        )


def _stops(body: Json) -> tuple[str, ...]:
    stop = body.get("stop") or []
    if not isinstance(stop, str) and not is_list_of(stop, str):
        raise invalid("stop", "must be a string or a list of strings")
    return (stop,) if isinstance(stop, str) else tuple(filter(None, stop))


def _has_any(body: Json, names: tuple[str, ...]) -> bool:
    return any(body.get(name) or body.get(name) == {} for name in names)


def _can_continue(body: Json, stops: tuple[str, ...]) -> bool:
    return (
        sum(map(len, stops)) <= _MAX_STOP_TEXT
        and all(len(stop) <= _MAX_STOP for stop in stops)
        and not _has_any(body, _NOT_CONTINUED)
        and body.get("best_of") in (None, 1)
        and body.get("prompt_logprobs") is None
    )


def _is_constrained(body: Json) -> bool:
    return (
        _has_any(body, _GRAMMARS)
        or body.get("response_format") not in (None, {"type": "text"})
        or any(body.get(name) not in (None, "auto", "none") for name in _TOOL_CHOICES)
    )
