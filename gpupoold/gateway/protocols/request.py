"""A parsed request, and the body that an upstream gets for it."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from gpupoold.api import Json
from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.encoded import EncodedObject, Pieces, encode
from gpupoold.gateway.protocols.prefix import Prefix
from gpupoold.gateway.protocols.translation import Translation

TOKEN_LIMITS = ("max_completion_tokens", "max_tokens")
TOKEN_COUNTS = {**dict.fromkeys(TOKEN_LIMITS, 1), "min_tokens": 0}  # with the least of each
MAX_CONTINUED_CHOICES = 128  # each takes a request of its own
# The ids of a longer body's prompt might not fit in an event.
_MAX_BODY_FOR_IDS = 512 << 10


class Api(Protocol):
    """What the proxy needs of a request's API."""

    route: str
    has_template: bool

    def read_reply(self, data: bytes) -> tuple[int, int]: ...

    def choice_saying(self, texts: Mapping[str, str]) -> Json: ...

    def continue_from(
        self, fields: Mapping[str, bytes], progress: Progress
    ) -> dict[str, Pieces]: ...


@attrs.frozen
class InferenceRequest:
    protocol: Api
    model: str
    body: EncodedObject  # as objects it can take thirty times the memory
    token_counts: Mapping[str, int] = attrs.field(factory=dict)  # which a continuation lowers
    stream: bool = False
    wants_usage: bool = False
    wants_running_usage: bool = False
    generates_silently: bool = False
    max_tokens: int | None = None
    choices: int = 1
    prompts: int = 1  # which share the choices equally
    seed: int | None = None
    continuable: bool = False
    takes_ids: bool = False  # an engine can go on from its token ids
    takes_text: bool = False  # or from its text
    has_tools: bool = False
    constrained: bool = False  # only its reasoning can go on, since a grammar would start again
    wants_ids: bool = False
    wants_timings: bool = False
    shows_tokens: bool = False  # the client gets ids or logprobs, so no token can be taken back
    stops: tuple[str, ...] = ()  # empty unless it is continuable
    withheld: int = 0  # characters that vLLM keeps back in case they begin a stop string
    prefix: Prefix = ()
    content_type: str = "application/json"
    reply_type: str = "application/json"  # if it is not streamed
    translation: Translation | None = None

    @property
    def choices_per_prompt(self) -> int:
        return self.choices // max(1, self.prompts) or 1

    @property
    def longest_stop(self) -> int:
        return max(map(len, self.stops), default=0)

    @property
    def stop_starts(self) -> tuple[str, ...]:
        return tuple({stop[:end] for stop in self.stops for end in range(1, len(stop))})

    def upstream_body(
        self, progress: Progress | None, model: str | None, vllm: bool, priority: int | None = None
    ) -> Pieces:
        """Asks for all that follows `progress`. Only a `vllm` upstream gets vLLM's extensions."""
        changes: dict[str, Pieces] = {}
        if model:
            changes["model"] = [encode(model)]
        if priority is not None:
            changes["priority"] = [b"%d" % priority]
        if self.stream and not vllm:
            changes["stream_options"] = [b'{"include_usage":true}']
        if self.continuable and vllm:
            changes["timings_per_token"] = [b"true"]  # llama.cpp's running count
            if self.body.size <= _MAX_BODY_FOR_IDS:
                changes["return_token_ids"] = [b"true"]
        if progress and self.choices > 1:
            changes["n"] = [b"1"]
            if self.seed is not None:  # as vLLM seeds each choice, or all would be alike
                own = progress.index % self.choices_per_prompt
                changes["seed"] = [b"%d" % (self.seed + own)]
        if progress and (progress.tokens or progress.by_ids):
            changes |= self.protocol.continue_from(self.body.fields, progress)
            for name, count in self.token_counts.items():
                changes[name] = [b"%d" % max(TOKEN_COUNTS[name], count - progress.tokens)]
        return self.body.pieces(changes)
