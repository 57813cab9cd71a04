"""Reads chat's reply or events as a series of blocks: of thought, of text, or a tool's call."""

import secrets
from abc import abstractmethod
from typing import Annotated, Any, Literal

import attrs
import msgspec
from msgspec import Meta, Raw

from gpupoold.api import Json
from gpupoold.gateway.errors import RequestError, UpstreamError
from gpupoold.gateway.protocols.chunks import DONE, MAX_ITEMS, PREEMPTED
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.translation import Translation

MAX_BLOCKS = 4096
_BLOCK_SIZE = 500  # bytes, without its text


class _Function(msgspec.Struct, frozen=True, gc=False):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct, frozen=True, gc=False):
    index: int = 0
    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct, frozen=True, gc=False):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[tuple[_Call, ...], Meta(max_length=MAX_ITEMS)] | None = None


class _Choice(msgspec.Struct, frozen=True, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    matched_stop: str | int | None = None  # SGLang's name for it


class Details(msgspec.Struct, frozen=True, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or Details()).cached_tokens or 0

    @property
    def reasoning_tokens(self) -> int:
        return (self.completion_tokens_details or Details()).reasoning_tokens or 0


class _Error(msgspec.Struct, frozen=True, gc=False):
    """The gateway's own, for a request that failed after a comment had begun its reply."""

    message: str
    type: str
    code: str

    @property
    def status(self) -> int:
        if self.type == "invalid_request_error":
            return 400
        return 502 if self.code == "engine_failed" else 503


class _Chunk(msgspec.Struct, frozen=True, gc=False):
    choices: Annotated[tuple[_Choice, ...], Meta(max_length=1)] | None = None
    usage: Usage | None = None
    error: _Error | None = None


_decode = msgspec.json.Decoder(_Chunk).decode
Kind = Literal["thought", "text", "call"]


@attrs.define(eq=False)
class Block:
    kind: Kind
    index: int
    name: str = ""  # of the tool
    call_id: str = ""
    data: bytearray = attrs.field(factory=bytearray)

    @property
    def text(self) -> str:
        return self.data.decode()

    @property
    def arguments(self) -> dict[str, Raw] | None:
        """None unless they are a whole JSON object."""
        try:
            return msgspec.json.decode(self.data, type=dict[str, Raw])
        except (ValueError, RecursionError):
            return None


class Answer(Translation):
    """A subclass is told of one block after another, even if chat's events mingle them."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.id = secrets.token_hex(12)
        self.blocks: list[Block] = []
        self.usage = Usage()
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self._calls: dict[int, Block] = {}
        self._open = -1  # the index of the block that the client is being sent
        self._sent = 0  # bytes of that block
        self._begun = self._ended = False
        self._size = 0
        self._out: list[bytes] = []

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def on_begin(self) -> None: ...

    @abstractmethod
    def on_open(self, block: Block) -> None: ...

    @abstractmethod
    def on_text(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def on_close(self, block: Block) -> None: ...

    @abstractmethod
    def on_end(self) -> None: ...

    @abstractmethod
    def on_failure(self, status: int, message: str) -> None:
        """The open block stays open, so that no client acts on half of a call."""

    def on_comment(self, frame: bytes) -> None:
        self._out += frame, b"\n\n"

    def problem(self) -> str | None:
        """Why the finished answer cannot be put in this API's terms."""
        return None

    def send(self, kind: str, **fields: Any) -> None:
        self._out += b"event: %b\ndata: " % kind.encode(), encode({"type": kind, **fields}), b"\n\n"

    @property
    def size(self) -> int:
        return self._size + _BLOCK_SIZE * len(self.blocks)

    def reply(self, data: bytes) -> bytes:
        self.blocks, self._calls = [], {}  # an unreadable reply may have come first
        try:
            chunk = _decode(data)
            if not chunk.choices:
                raise ValueError
            self._read(chunk)
        except (ValueError, RecursionError):
            raise UpstreamError("an unreadable reply") from None
        if problem := self.problem():
            raise RequestError(502, "invalid_tool_call", problem)
        reply, self.blocks, self._calls, self._size = encode(self.whole()), [], {}, 0
        return reply

    def events(self, frames: bytes) -> bytes:
        for frame in frames.split(b"\n\n"):
            if self._ended or not frame:
                continue
            if frame.startswith(b"data: "):
                self._event(frame[6:])
            else:
                self.on_comment(frame)
        self._flush()
        out = b"".join(self._out)
        self._out.clear()
        return out

    def _event(self, data: bytes) -> None:
        if data == DONE:
            self._end()
            return
        try:
            chunk = _decode(data)
            self._begin(chunk.usage)
            self._read(chunk)
        except (ValueError, RecursionError):
            self._fail(502, "The engine sent an event that cannot be read.")
        else:
            if chunk.error:
                self._fail(chunk.error.status, chunk.error.message)

    def _begin(self, usage: Usage | None = None) -> None:
        if not self._begun:
            self._begun, self.usage = True, usage or self.usage
            self.on_begin()

    def _read(self, chunk: _Chunk) -> None:
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            if message := choice.delta or choice.message:
                if thought := message.reasoning or message.reasoning_content:
                    self._add(self._latest("thought"), thought)
                if text := message.content or message.refusal:
                    self._add(self._latest("text"), text)
                for place, call in enumerate(message.tool_calls or ()):
                    self._add_call(call.index if choice.delta else place, call)
            if choice.finish_reason:
                self.finish_reason = choice.finish_reason
                stop = choice.stop_reason or choice.matched_stop
                self.stop_string = stop if isinstance(stop, str) else None  # or it is a token's id

    def _add_call(self, index: int, call: _Call) -> None:
        function, block = call.function or _Function(), self._calls.get(index)
        # Some servers give every call the index 0.
        if not block or (function.name and call.id and call.id != block.call_id):
            call_id = call.id or f"call_{self.id}_{len(self.blocks)}"
            block = self._calls[index] = self._new("call", function.name or "", call_id)
        if function.arguments:
            self._add(block, function.arguments)

    def _latest(self, kind: Kind) -> Block:
        return self.blocks[-1] if self.blocks and self.blocks[-1].kind == kind else self._new(kind)

    def _new(self, kind: Kind, name: str = "", call_id: str = "") -> Block:
        if len(self.blocks) == MAX_BLOCKS:
            raise ValueError
        self.blocks.append(block := Block(kind, len(self.blocks), name, call_id))
        self._size += len(name) + len(call_id)
        # While a call lacks some of its arguments, all that follows it waits for the end.
        if self._begun and self._open == block.index - 1:
            before = self.blocks[self._open]
            if not block.index or before.kind != "call" or before.arguments is not None:
                self._advance()
        return block

    def _add(self, block: Block, text: str) -> None:
        if block.index >= self._open:  # a closed call can get only white space
            block.data += (data := text.encode())
            self._size += len(data)

    def _flush(self) -> None:
        """Events that come together leave as one, so that an answer that was held costs little."""
        if 0 <= self._open < len(self.blocks):
            block = self.blocks[self._open]
            if text := block.data[self._sent :].decode():
                self._sent = len(block.data)
                self.on_text(block, text)

    def _advance(self) -> None:
        self._flush()
        if self._open >= 0:
            self.on_close(self.blocks[self._open])
        self._open, self._sent = self._open + 1, 0
        if self._open < len(self.blocks):
            self.on_open(self.blocks[self._open])

    def _end(self) -> None:
        preempted = self.finish_reason == "length" and self.stop_string == PREEMPTED
        if preempted or not self.finish_reason:
            cause = "The answer was preempted: its replica stopped, and no other could continue it."
            self._fail(503, f"{cause} Send the request again.")
        elif problem := self.problem():
            self._fail(502, problem)
        else:
            while self._open < len(self.blocks):
                self._advance()
            self._ended = True
            self.on_end()

    def _fail(self, status: int, message: str) -> None:
        self._begin()
        self._flush()
        self._ended = True
        self.on_failure(status, message)
