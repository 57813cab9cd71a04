"""What the client has of one choice, and what is being kept from it for now."""

from collections.abc import Mapping

import attrs

MAX_TEXT = 1 << 20  # bytes; a longer answer is no longer remembered, and cannot move
REASONING = ("reasoning", "reasoning_content")


@attrs.frozen
class Progress:
    """The part of a choice that the client already has. Ids are as JSON, without the brackets."""

    text: str
    tokens: int
    reasoning: Mapping[str, str] = attrs.field(factory=dict)  # by the field that it came in
    index: int = 0
    prompt_tokens: int | None = None
    prompt_ids: bytes = b""
    ids: bytes = b""  # of all `tokens`, or none
    withheld: int = 0  # characters by which the text may be behind the tokens
    by_ids: bool = False  # how the next engine is asked

    @property
    def is_reasoning(self) -> bool:
        return bool(self.reasoning and not self.text)

    @property
    def all_ids(self) -> list[bytes | memoryview]:
        """The pieces of a JSON list: the prompt's, and then the answer's."""
        return [b"[", self.prompt_ids, b"," if self.ids else b"", self.ids, b"]"]

    def extended(self, text: str) -> "Progress":
        if self.is_reasoning:
            return attrs.evolve(self, reasoning={k: v + text for k, v in self.reasoning.items()})
        return attrs.evolve(self, text=self.text + text)


@attrs.define
class Answer:
    index: int
    remembers: bool  # it keeps what a continuation needs
    begun: bool = False  # the client has been given an event of it
    finished: bool = False  # and the last one
    clean: bool = True  # an engine could go on from what the client has
    prompt_tokens: int | None = None
    prompt_ids: bytes = b""
    counted: bool = False  # the engine says how many tokens it has written
    withheld: int = 0
    # Of the client's tokens. A string or a number for each would take ten times the memory.
    tokens: int = 0
    reasoning_tokens: int | None = None
    texts: dict[str, bytearray] = attrs.field(factory=dict)  # "content", or a field of REASONING
    ids: bytearray = attrs.field(factory=bytearray)  # each with a comma after it
    has_ids: bool = True  # no token has come without its id
    # The same, with the events that are held.
    written: int = 0
    written_reasoning: int | None = None
    ended: bool = False
    blocked: bool = False  # something has begun that no engine could go on with
    held: list[bytes] = attrs.field(factory=list)
    held_size: int = 0
    held_texts: dict[str, str] = attrs.field(factory=dict)
    held_ids: bytes = b""

    @property
    def size(self) -> int:
        texts = sum(map(len, self.texts.values())) + 4 * sum(map(len, self.held_texts.values()))
        return texts + len(self.ids) + len(self.held_ids) + self.held_size

    @property
    def is_answering(self) -> bool:
        """Whether it has content besides the white space that often surrounds reasoning."""
        sent = self.texts.get("content")
        return bool((sent and not sent.isspace()) or self.held_texts.get("content", "").strip())

    def hold(self, frame: bytes) -> None:
        self.held.append(frame)
        self.held_size += len(frame)

    def write(self, field: str, text: str) -> None:
        if self.remembers and not self.blocked:
            self.held_texts[field] = self.held_texts.get(field, "") + text

    def tail(self, length: int) -> str:
        """The end of the content, with what is held."""
        sent = self.texts.get("content", b"")[-4 * length :].decode(errors="ignore")
        return sent + self.held_texts.get("content", "")

    def release(self, clean: bool) -> list[bytes]:
        frames = self.held
        self.begun, self.finished, self.clean = True, self.ended, clean
        self.tokens, self.reasoning_tokens = self.written, self.written_reasoning
        for field, text in self.held_texts.items():
            self.texts.setdefault(field, bytearray()).extend(text.encode())
        if self.remembers and self.has_ids:
            self.ids += self.held_ids
        if self.blocked or self.finished or sum(map(len, self.texts.values())) > MAX_TEXT:
            self.forget()
        self.held, self.held_size, self.held_texts, self.held_ids = [], 0, {}, b""
        return frames

    def drop_held(self) -> None:
        """The next engine writes it again."""
        self.held, self.held_size, self.held_texts, self.held_ids = [], 0, {}, b""
        self.written, self.written_reasoning = self.tokens, self.reasoning_tokens
        self.ended, self.blocked = self.finished, False

    def forget(self) -> None:
        self.remembers = False
        self.texts, self.ids, self.held_texts, self.held_ids = {}, bytearray(), {}, b""

    def progress(self) -> Progress:
        texts = {field: text.decode() for field, text in self.texts.items()}
        whole = self.has_ids and self.ids.count(b",") == self.tokens
        return Progress(
            text=texts.pop("content", ""),
            tokens=self.tokens,
            reasoning=texts,
            index=self.index,
            prompt_tokens=self.prompt_tokens if self.counted else None,
            prompt_ids=self.prompt_ids,
            ids=bytes(self.ids[:-1]) if whole else b"",
            withheld=self.withheld,
        )

    def resume(self, progress: Progress) -> None:
        """The next engine goes on from `progress`, which may be some tokens earlier."""
        self.drop_held()
        self.tokens = self.written = progress.tokens
        self.ids = bytearray(progress.ids + b"," if progress.ids else b"")
        self.has_ids = bool(progress.ids or not progress.tokens)
        if progress.is_reasoning and self.reasoning_tokens:
            self.reasoning_tokens = min(self.reasoning_tokens, self.tokens)
            self.written_reasoning = self.reasoning_tokens
