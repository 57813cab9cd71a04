"""The fields of an upstream's replies that the gateway reads. All others pass through."""

import codecs
import re
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw

from gpupoold.gateway.errors import UpstreamError, engine_error
from gpupoold.gateway.protocols.encoded import encode, is_truthy

DONE = b"[DONE]"
PREEMPTED = "preempted"
MAX_CHOICES = 16_384  # of a stream, as in vLLM
MAX_ITEMS = 1024  # the fields of an event, and its choices

_ABNORMAL = ("abort", "error")
# Within a string these quotes would be escaped, so only the field itself matches.
_ABNORMAL_FIELD = re.compile(rb'"finish_reason"\s*+:\s*+"(?:abort|error)"')
_SLICE = 1 << 16
_Count = Annotated[int, Meta(ge=-(1 << 40), le=1 << 40)]  # a metric's sum must fit in a float
Fields = dict[str, Raw]


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: _Count = 0
    completion_tokens: _Count | None = None
    completion_tokens_details: Raw = Raw()


class Delta(msgspec.Struct, frozen=True, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Raw = Raw()
    function_call: Raw = Raw()
    refusal: Raw = Raw()
    audio: Raw = Raw()

    @property
    def has_more_than_text(self) -> bool:
        others = self.tool_calls, self.function_call, self.refusal, self.audio
        return any(map(is_truthy, filter(None, others)))


class Choice(msgspec.Struct, frozen=True, gc=False):
    index: Annotated[int, Meta(ge=0, lt=MAX_CHOICES)] = 0
    delta: Delta = Delta()
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: Raw = Raw()


class _Reply(msgspec.Struct, frozen=True, gc=False):
    """Builds nothing for a choice, since a whole reply may be of any size."""

    usage: Usage | None = None
    error: Raw = Raw()
    object: Raw = Raw()


class _Chunk(_Reply, frozen=True):
    choices: Annotated[tuple[Choice, ...], Meta(max_length=MAX_ITEMS)] | None = None


class _Error(msgspec.Struct):
    code: Raw = Raw()


class Event(msgspec.Struct, frozen=True, gc=False):
    """All the decoding that an event needs. What remains to do with it is copying."""

    choices: tuple[Choice, ...]
    usage: Usage | None
    fields: Fields
    choices_without_role: Raw | None  # if the first has one


_R = TypeVar("_R", bound=_Reply)
_REPLY = msgspec.json.Decoder(_Reply)
_CHUNK = msgspec.json.Decoder(_Chunk)
_fields = msgspec.json.Decoder(Fields).decode


def read_reply(data: bytes) -> tuple[int, int]:
    """The prompt's and the completion's tokens in a reply that is not streamed."""
    try:
        usage = _decode(_REPLY, data).usage or Usage()
    except (ValueError, RecursionError):
        raise UpstreamError("an unreadable reply") from None
    if _ABNORMAL_FIELD.search(data):
        raise UpstreamError("the request was aborted")
    return usage.prompt_tokens, usage.completion_tokens or 0


def read_event(data: bytes) -> Event:
    try:
        chunk, fields = _decode(_CHUNK, data), _fields(data)
        choices = chunk.choices or ()
        without_role = _without_role(fields) if choices and choices[0].delta.role else None
    except (ValueError, LookupError, RecursionError):
        raise UpstreamError("an unreadable reply") from None
    if len(fields) > MAX_ITEMS:
        raise UpstreamError("an event has too many fields")
    for choice in choices:
        # With "stop", vLLM's stop_reason is the client's stop string, which may be any word.
        preempted = choice.finish_reason == "length" and choice.stop_reason == Raw(b'"preempted"')
        if preempted or choice.finish_reason in _ABNORMAL:
            raise UpstreamError("the request was aborted")
    return Event(choices, chunk.usage, fields, without_role)


def _decode(decoder: msgspec.json.Decoder[_R], data: bytes) -> _R:
    """Raises for an error, which an engine sends with the status 200."""
    if not data.isascii():  # msgspec does not check the UTF-8 of what it skips
        slices = (data[at : at + _SLICE] for at in range(0, len(data), _SLICE))
        for _ in codecs.iterdecode(slices, "utf-8"):
            pass
    reply = decoder.decode(data)
    if (reply.error and is_truthy(reply.error)) or reply.object == Raw(b'"error"'):
        is_object = bytes(memoryview(reply.error)[:1]) == b"{"
        if is_object and msgspec.json.decode(reply.error, type=_Error).code == Raw(b"400"):
            raise engine_error(400, data)  # vLLM checks some fields only this late
        raise UpstreamError("an error in place of a reply")
    return reply


def _without_role(fields: Fields) -> Raw:
    first, *others = msgspec.json.decode(fields["choices"], type=list[Raw])
    choice = _fields(first)
    delta = _fields(choice["delta"])
    del delta["role"]
    return Raw(encode([{**choice, "delta": delta}, *others]))
