"""The fields of an upstream's replies that the gateway reads. All others pass through."""

from typing import Any

import msgspec

from gpupoold.gateway.errors import Broken, Refusal

DONE = b"[DONE]"
PREEMPTED = "preempted"
_ABNORMAL = ("abort", "error")


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    completion_tokens_details: msgspec.Raw = msgspec.Raw()


class Delta(msgspec.Struct, frozen=True, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None
    audio: Any = None


class Choice(msgspec.Struct, frozen=True, gc=False):
    index: int = 0
    delta: Delta = Delta()
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: Any = None


class Chunk(msgspec.Struct, frozen=True, gc=False):
    """An event of a stream, or a whole reply."""

    choices: tuple[Choice, ...] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(Chunk).decode


def read_chunk(data: bytes) -> Chunk:
    """Only a normal finish means complete: an engine also says [DONE] after an error."""
    try:
        chunk = _decode(data.decode())  # as text, or fields that are skipped would go unchecked
    except (ValueError, RecursionError):
        raise Broken("an unreadable reply") from None
    if chunk.error or chunk.object == "error":
        if isinstance(chunk.error, dict) and chunk.error.get("code") == 400:
            raise Refusal.relayed(400, data)  # vLLM checks some fields only once it is streaming
        raise Broken("an error in place of a reply")
    for choice in chunk.choices or ():
        # With "stop", vLLM's stop_reason is the client's stop string, which may be any word.
        preempted = choice.stop_reason == PREEMPTED and choice.finish_reason == "length"
        if preempted or choice.finish_reason in _ABNORMAL:
            raise Broken("the request was aborted")
    return chunk


def reasons_first(events: list[bytes]) -> bool | None:
    """Whether these begin with reasoning and not with an answer. None if they do not tell yet."""
    for data in events:
        if data == DONE:
            return False
        for choice in read_chunk(data).choices or ():
            delta = choice.delta
            if delta.reasoning or delta.reasoning_content:
                return True
            if delta.content or delta.tool_calls or choice.finish_reason:
                return False
    return None
