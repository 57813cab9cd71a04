"""Builds chat's messages in the shapes that most chat templates take."""

from collections.abc import Iterable

import attrs

from gpupoold.api import Json

Part = str | Json  # text, or one of chat's parts for media


def image(url: str, **options: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url, **options}}


@attrs.define
class _Message:
    role: str
    parts: list[Part] = attrs.field(factory=list)
    thoughts: list[str] = attrs.field(factory=list)
    calls: list[Json] = attrs.field(factory=list)
    answers: str | None = None  # the id of a call

    def as_chat(self) -> Json:
        message: Json = {"role": self.role, "content": _content(self.parts)}
        if self.thoughts:  # vLLM reads the first name, and SGLang and llama.cpp the second
            message["reasoning"] = message["reasoning_content"] = "\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.answers is not None:
            message["tool_call_id"] = self.answers
        return message


def _content(parts: list[Part]) -> str | list[Json]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)  # as vLLM joins them
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class Conversation:
    """Neighbours with one role become one message, since some templates want roles to alternate."""

    def __init__(self) -> None:
        self._messages: list[_Message] = []
        self._media: list[Part] = []  # of tools' results, which chat takes only from the user

    def say(self, role: str, parts: Iterable[Part]) -> None:
        # Many templates refuse a later system message. In the first one it would spoil the cache.
        if role == "system" and self._messages and self._messages[-1].role != "system":
            role = "user"
        self._turn(role).parts += parts

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append(
            {"id": call_id, "type": "function", "function": function}
        )

    def result(self, call_id: str, parts: Iterable[Part]) -> None:
        message = _Message("tool", answers=call_id)
        for part in parts:
            (message.parts if isinstance(part, str) else self._media).append(part)
        self._messages.append(message)

    def as_chat(self, continued: bool) -> Json:
        """If it is to be `continued`, the model goes on with any text that the assistant began."""
        if self._media:
            self._turn("user")
        last = self._messages[-1] if self._messages else _Message("")
        continued = continued and last.role == "assistant" and not last.calls
        if continued and not any(last.parts):
            self._messages.pop()
        chat: Json = {"messages": [message.as_chat() for message in self._messages]}
        if continued and any(last.parts):
            chat |= {"continue_final_message": True, "add_generation_prompt": False}
        return chat

    def _turn(self, role: str) -> _Message:
        if self._media:
            self._messages.append(_Message("user", self._media))
            self._media = []
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]
