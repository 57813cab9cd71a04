"""Chat's replies, as Anthropic's messages and their events."""

import msgspec

from gpupoold.api import Json
from gpupoold.gateway.errors import UpstreamError, invalid
from gpupoold.gateway.protocols.translated.answer import Answer, Block
from gpupoold.gateway.protocols.translation import Translation

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_EARLY_ENDS = {"length": "max_tokens", "content_filter": "refusal"}


def error_of(status: int, message: str) -> Json:
    general = "api_error" if status >= 500 else "invalid_request_error"
    return {"type": _ERROR_TYPES.get(status, general), "message": message}


class MessageReply(Answer):
    def whole(self) -> Json:
        return self._message([*map(self._content, self.blocks)]) | self._ending()

    def problem(self) -> str | None:
        calls = (block for block in self.blocks if block.kind == "call" and block.data)
        is_cut = self.finish_reason in _EARLY_ENDS or self.stop_string is not None
        if not is_cut and any(call.arguments is None for call in calls):
            return "The model called a tool with input that is not a JSON object."
        return None

    def on_begin(self) -> None:
        self.send("message_start", message=self._message([]))

    def on_open(self, block: Block) -> None:
        empty = self._content(Block(block.kind, block.index, block.name, block.call_id))
        if block.kind == "thought":
            empty["signature"] = ""
        self.send("content_block_start", index=block.index, content_block=empty)

    def on_text(self, block: Block, text: str) -> None:
        kind, name = _DELTAS[block.kind]
        self.send("content_block_delta", index=block.index, delta={"type": kind, name: text})

    def on_close(self, block: Block) -> None:
        if block.kind == "thought":
            signature = {"type": "signature_delta", "signature": self.id}
            self.send("content_block_delta", index=block.index, delta=signature)
        self.send("content_block_stop", index=block.index)

    def on_end(self) -> None:
        self.send("message_delta", delta=self._ending(), usage=self._usage())
        self.send("message_stop")

    def on_failure(self, status: int, message: str) -> None:
        self.send("error", error=error_of(status, message))

    def on_comment(self, frame: bytes) -> None:
        self.send("ping")

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "thought":  # clients drop one with no signature, though none is checked
            return {"type": "thinking", "thinking": block.text, "signature": self.id}
        call = {"id": block.call_id, "name": block.name, "input": block.arguments or {}}
        return {"type": "tool_use", **call}

    def _ending(self) -> Json:
        calls = [block for block in self.blocks if block.kind == "call"]
        if self.finish_reason in _EARLY_ENDS:
            reason = _EARLY_ENDS[self.finish_reason]
        elif self.stop_string is not None and (not calls or calls[-1].arguments is None):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        else:
            reason = "tool_use" if calls else "end_turn"  # for a named tool, chat says "stop"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": max(0, usage.prompt_tokens - usage.cached_tokens),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens or 0,
        }


class _Tokenized(msgspec.Struct):
    count: int | None = None


class TokenCount(Translation):
    def reply(self, data: bytes) -> bytes:
        try:
            count = msgspec.json.decode(data, type=_Tokenized).count
        except (ValueError, RecursionError):
            raise UpstreamError("an unreadable reply") from None
        if count is None:  # llama.cpp's /tokenize ignores messages, and the replica is not at fault
            raise invalid("model", "has an engine that cannot count the tokens of messages")
        return b'{"input_tokens":%d}' % count
