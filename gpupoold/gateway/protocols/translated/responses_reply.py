"""Chat's replies, as OpenAI's responses and their events."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from gpupoold.api import Json
from gpupoold.gateway.protocols.base import model_of
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.translated.answer import Answer, Block
from gpupoold.gateway.protocols.translated.responses_tools import Tool

# A response repeats these fields of its request, which have these defaults.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_MAX_REPEATED = 512 << 10  # bytes of each, since a stream copies them three times
_STATELESS = {"background": False, "previous_response_id": None, "store": False}
_EARLY_ENDS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_TOOL_SIZE = 700  # bytes


class ResponseReply(Answer):
    def __init__(self, request: Json, tools: Mapping[str, Tool]) -> None:
        super().__init__(model_of(request))
        self._tools = {name: t for name, t in tools.items() if t.custom or t.namespace}
        given = {name: encode(request[name]) for name in _REPEATED if request.get(name) is not None}
        self._repeated = {name: data for name, data in given.items() if len(data) <= _MAX_REPEATED}
        self._fixed_size = sum(map(len, self._repeated.values())) + _TOOL_SIZE * len(self._tools)
        self._created = int(time.time())
        self._sequence = -1
        self._closed = 0  # blocks

    @property
    def size(self) -> int:
        return super().size + self._fixed_size

    def send(self, kind: str, **fields: Any) -> None:
        self._sequence += 1
        super().send(f"response.{kind}", sequence_number=self._sequence, **fields)

    def whole(self) -> Json:
        output = [self._item(block, self._status_of(block)) for block in self.blocks]
        if reason := _EARLY_ENDS.get(self.finish_reason or ""):
            return self._response("incomplete", output) | {"incomplete_details": {"reason": reason}}
        return self._response("completed", output) | {"completed_at": int(time.time())}

    def problem(self) -> str | None:
        for block in self.blocks:
            is_done = self._tool(block).custom and self._status_of(block) == "completed"
            if is_done and _input_of(block) is None:
                return "The model called a custom tool with no text as its input."
        return None

    def on_begin(self) -> None:
        response = self._response("in_progress", []) | {"usage": None}
        self.send("created", response=response)
        self.send("in_progress", response=response)

    def on_open(self, block: Block) -> None:
        empty = Block(block.kind, block.index, block.name, block.call_id)
        item = self._item(empty, "in_progress")
        if block.kind == "call":
            self.send("output_item.added", output_index=block.index, item=item)
        else:
            self.send("output_item.added", output_index=block.index, item=item | {"content": []})
            self._send_part("content_part.added", block, part=item["content"][0])

    def on_text(self, block: Block, text: str) -> None:
        if block.kind == "text":
            self._send_part("output_text.delta", block, delta=text, logprobs=())
        elif block.kind == "thought":
            self._send_part("reasoning_text.delta", block, delta=text)
        elif not self._tool(block).custom:  # whose text is within JSON until that is whole
            self.send("function_call_arguments.delta", **self._place(block), delta=text)

    def on_close(self, block: Block) -> None:
        item, place = self._item(block, self._status_of(block)), self._place(block)
        if block.kind != "call":
            [part] = item["content"]
            more = {"logprobs": ()} if block.kind == "text" else {}
            self._send_part(f"{part['type']}.done", block, text=part["text"], **more)
            self._send_part("content_part.done", block, part=part)
        elif self._tool(block).custom:
            self.send("custom_tool_call_input.delta", **place, delta=item["input"])
            self.send("custom_tool_call_input.done", **place, input=item["input"])
        else:
            call = {"name": item["name"], "arguments": item["arguments"]}
            self.send("function_call_arguments.done", **place, **call)
        self.send("output_item.done", output_index=block.index, item=item)
        self._closed += 1

    def on_end(self) -> None:
        response = self.whole()
        self.send(response["status"], response=response)

    def on_failure(self, status: int, message: str) -> None:
        output = [
            self._item(block, "completed" if block.index < self._closed else "incomplete")
            for block in self.blocks
        ]
        error = {"code": "invalid_prompt" if status == 400 else "server_error", "message": message}
        self.send("failed", response=self._response("failed", output) | {"error": error})

    def _send_part(self, kind: str, block: Block, **fields: Any) -> None:
        self.send(kind, **self._place(block), content_index=0, **fields)

    def _place(self, block: Block) -> Json:
        item_id = f"{_PREFIXES[block.kind]}_{self.id}{block.index:04x}"
        return {"item_id": item_id, "output_index": block.index}

    def _tool(self, block: Block) -> Tool:
        return self._tools.get(block.name) or Tool(block.name)

    def _status_of(self, block: Block) -> str:
        is_cut = self.finish_reason in _EARLY_ENDS and block is self.blocks[-1]
        return "incomplete" if is_cut else "completed"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._place(block)["item_id"], "status": status}
        if block.kind == "text":
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return {"type": "message", **item, "role": "assistant", "content": [part]}
        if block.kind == "thought":
            part = {"type": "reasoning_text", "text": block.text}
            return {"type": "reasoning", **item, "summary": [], "content": [part]}
        tool = self._tool(block)
        item |= {"call_id": block.call_id, "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        if tool.custom:
            return {"type": "custom_tool_call", **item, "input": _input_of(block) or ""}
        arguments = block.text or ("{}" if status == "completed" else "")
        return {"type": "function_call", **item, "arguments": arguments}

    def _response(self, status: str, output: list[Json]) -> Json:
        usage, written = self.usage, self.usage.completion_tokens or 0
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + written,
            },
            **_REPEATED,
            **{name: Raw(data) for name, data in self._repeated.items()},
            **_STATELESS,
            "truncation": "disabled",
        }


class _Custom(msgspec.Struct):
    input: str


def _input_of(block: Block) -> str | None:
    try:
        return msgspec.json.decode(block.data, type=_Custom).input
    except (ValueError, RecursionError):
        return None
