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

NO_PROMPT_IDS = b'"prompt_token_ids":null'

_ABNORMAL = ("abort", "error")
# Within a string these quotes would be escaped, so only the field itself matches.
_ABNORMAL_FIELD = re.compile(rb'"finish_reason"\s*+:\s*+"(?:abort|error)"')
_PROMPT_IDS = re.compile(rb'"prompt_token_ids":\s*+\[')
_SLICE = 1 << 16
_Count = Annotated[int, Meta(ge=-(1 << 40), le=1 << 40)]  # a metric's sum must fit in a float
Fields = dict[str, Raw]


class Details(msgspec.Struct, frozen=True, gc=False):
    reasoning_tokens: _Count | None = None


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: _Count = 0
    completion_tokens: _Count | None = None
    completion_tokens_details: Details | None = None


class _Timings(msgspec.Struct, frozen=True, gc=False):
    """How llama.cpp counts as it goes."""

    cache_n: _Count = 0
    prompt_n: _Count = 0
    predicted_n: _Count | None = None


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
    token_ids: tuple[Annotated[int, Meta(ge=0, le=1 << 40)], ...] | None = None

    @property
    def content(self) -> str:
        return self.delta.content or self.text or ""

    @property
    def thought(self) -> str:
        return self.delta.reasoning or self.delta.reasoning_content or ""

    @property
    def field(self) -> str:
        """Where its text is, with "content" for a plain completion's."""
        if self.content:
            return "content"
        return "reasoning" if self.delta.reasoning else "reasoning_content"


class _Reply(msgspec.Struct, frozen=True, gc=False):
    """Builds nothing for a choice, since a whole reply may be of any size."""

    usage: Usage | None = None
    error: Raw = Raw()
    object: Raw = Raw()


class _Chunk(_Reply, frozen=True):
    choices: Annotated[tuple[Choice, ...], Meta(max_length=MAX_ITEMS)] | None = None
    timings: _Timings | None = None


class _Error(msgspec.Struct):
    code: Raw = Raw()


class Event(msgspec.Struct, frozen=True, gc=False):
    """All the decoding that an event needs. What remains to do with it is copying."""

    data: bytes  # with null for the prompt's ids, as in `fields`
    prompt_ids: bytes  # as JSON, without the brackets
    choices: tuple[Choice, ...]
    usage: Usage | None
    counts: Usage | None  # the usage, or the same from elsewhere in the event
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


def _find_prompt_ids(data: bytes) -> tuple[int, int, int]:
    """Where the field begins, and where its numbers begin and end."""
    if (found := _PROMPT_IDS.search(data)) and (end := data.find(b"]", found.end())) > 0:
        return found.start(), found.end(), end
    return 0, 0, 0


def size_to_decode(data: bytes) -> int:
    """The prompt's ids come with the first token, and are only copied."""
    _, start, end = _find_prompt_ids(data)
    return len(data) - (end - start)


def read_event(data: bytes) -> Event:
    field, start, end = _find_prompt_ids(data)
    if (prompt_ids := data[start:end].replace(b" ", b"")).translate(None, b"0123456789,"):
        raise UpstreamError("an unreadable reply")
    if end:
        data = data[:field] + NO_PROMPT_IDS + data[end + 1 :]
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
    counts = chunk.usage
    if not counts and (timings := chunk.timings) and timings.predicted_n is not None:
        counts = Usage(timings.cache_n + timings.prompt_n, timings.predicted_n)
    return Event(data, prompt_ids, choices, chunk.usage, counts, fields, without_role)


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
