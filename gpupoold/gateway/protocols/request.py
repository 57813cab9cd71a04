"""A parsed request, and the body that an upstream gets for it."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from gpupoold.api import Json
from gpupoold.gateway.protocols.encoded import EncodedObject, Pieces, encode
from gpupoold.gateway.protocols.prefix import Prefix
from gpupoold.gateway.protocols.translation import Translation

TOKEN_LIMITS = ("max_completion_tokens", "max_tokens")
TOKEN_COUNTS = {**dict.fromkeys(TOKEN_LIMITS, 1), "min_tokens": 0}  # with the least of each


@attrs.frozen
class Progress:
    """The part of an answer that the client already has."""

    text: str
    tokens: int
    reasoning: Mapping[str, str] = attrs.field(factory=dict)  # by the field that it came in


class Api(Protocol):
    """What the proxy needs of a request's API."""

    route: str
    empty_choice: Json

    def read_reply(self, data: bytes) -> tuple[int, int]: ...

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
    continuable: bool = False
    stops: tuple[str, ...] = ()  # empty unless it is continuable
    withheld: int = 0  # characters that vLLM keeps back in case they begin a stop string
    prefix: Prefix = ()
    content_type: str = "application/json"
    reply_type: str = "application/json"  # if it is not streamed
    translation: Translation | None = None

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
        if progress:
            changes |= self.protocol.continue_from(self.body.fields, progress)
            for name, count in self.token_counts.items():
                changes[name] = [b"%d" % max(TOKEN_COUNTS[name], count - progress.tokens)]
        return self.body.pieces(changes)
