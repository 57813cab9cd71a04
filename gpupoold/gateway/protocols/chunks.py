"""The fields of an upstream's replies that the gateway reads. All others pass through."""

from typing import Any

import msgspec

from gpupoold.gateway.errors import UpstreamError, engine_error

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
    """Raises for an error or an abort, which an engine sends with the status 200."""
    try:
        chunk = _decode(data.decode())  # decoding first checks the UTF-8 of skipped fields too
    except (ValueError, RecursionError):
        raise UpstreamError("an unreadable reply") from None
    if chunk.error or chunk.object == "error":
        if isinstance(chunk.error, dict) and chunk.error.get("code") == 400:
            raise engine_error(400, data)  # vLLM checks some fields only once it is streaming
        raise UpstreamError("an error in place of a reply")
    for choice in chunk.choices or ():
        # With "stop", vLLM's stop_reason is the client's stop string, which may be any word.
        preempted = choice.stop_reason == PREEMPTED and choice.finish_reason == "length"
        if preempted or choice.finish_reason in _ABNORMAL:
            raise UpstreamError("the request was aborted")
    return chunk
