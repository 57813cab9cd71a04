"""A stand-in for a language model: its next token is a checksum of all the text before it.

So a correct continuation reads exactly like an uncut run, and one wrong character changes
everything after it.
"""

import itertools
import zlib
from collections.abc import Iterator, Sequence

import attrs

from gpupoold.api import Json

_WORDS = (
    "the a an idle busy spare warm quiet owner tenant card node pool night morning lends returns "
    "borrows waits moves streams answers keeps leaves and while before after every café 日本語 🙂"
)
_VOCABULARY = (*(f" {word}" for word in _WORDS.split()), ",", ".\n")
_STARTS = " ,."  # each token begins with one of these, and has none elsewhere
_TOOL_PREAMBLE = 3  # tokens of text before a tool call


@attrs.frozen
class Token:
    field: str  # "content", "reasoning" or "arguments"
    text: str
    finish: str | None = None
    stop: str | None = None  # the stop string that ended the answer
    count: int = 1


def count_tokens(text: str) -> int:
    return sum(map(text.count, _STARTS))


def predict(context: str) -> Iterator[str]:
    """The endless text after `context`, which may end inside a token."""
    start = max(0, *map(context.rfind, _STARTS))
    begun = _VOCABULARY[zlib.crc32(context[:start].encode()) % len(_VOCABULARY)]
    rest = begun.removeprefix(context[start:])
    state = zlib.crc32(context.encode())
    token = rest if rest != begun else ""
    while True:
        token = token or _VOCABULARY[state % len(_VOCABULARY)]
        yield token
        state, token = zlib.crc32(token.encode(), state), ""


@attrs.frozen
class Prompt:
    text: str
    answered: int | None = None  # tokens of a chat's answer that `text` already ends with
    continued: bool = False

    @classmethod
    def of_chat(cls, body: Json) -> "Prompt":
        """Trims each message, as many chat templates do."""
        continued = bool(body.get("continue_final_message"))
        if continued and body.get("add_generation_prompt", True):
            raise ValueError("continue_final_message and add_generation_prompt are both true")
        messages = body["messages"] if continued else [*body["messages"], {"role": "assistant"}]
        turns = [
            f" <{message['role']}>{message.get('reasoning', '')}{_text(message).rstrip()}"
            for message in messages
        ]
        return cls("".join(turns), count_tokens(_text(messages[-1])), continued)


def _text(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def compose(prompt: Prompt, body: Json, thinking: int, length: int) -> Iterator[tuple[str, str]]:
    """The field and text of each token, until the model would end by itself."""
    tokens = predict(prompt.text)
    if prompt.answered is None:
        yield from (("content", token) for token in tokens)
        return
    if not prompt.continued:
        yield from (("reasoning", token) for token in itertools.islice(tokens, thinking))
    calls = bool(body.get("tools")) and body.get("tool_choice") != "none"
    for place in itertools.count(prompt.answered):
        if place >= length and not body.get("ignore_eos"):
            return
        if calls and place >= _TOOL_PREAMBLE:
            opening = '{"text": "' if place == _TOOL_PREAMBLE else ""
            closing = '"}' if place == length - 1 else ""
            yield "arguments", opening + next(tokens).rstrip() + closing
        else:
            yield "content", next(tokens)


def sample(pieces: Iterator[tuple[str, str]], limit: int, stops: Sequence[str]) -> Iterator[Token]:
    """Applies the limits. Like vLLM it withholds as much text as could begin a stop string."""
    reserve = max(map(len, stops), default=1) - 1
    withheld, field = "", "content"
    for count, (field, text) in enumerate(pieces, 1):
        finish = "length" if count >= limit else None
        if field == "content":
            text = withheld + text
            if found := [(text.index(stop), stop) for stop in stops if stop in text]:
                at, stop = min(found)
                yield Token(field, text[:at], "stop", stop)
                return
            cut = len(text) if finish else max(0, len(text) - reserve)
            text, withheld = text[:cut], text[cut:]
        yield Token(field, text, finish)
        if finish:
            return
    yield Token("content", withheld, "tool_calls" if field == "arguments" else "stop")


def merged(tokens: Iterator[Token], most: int) -> Iterator[Token]:
    """Joins up to `most` neighbours of one field into one."""
    for _, alike in itertools.groupby(tokens, lambda token: token.field):
        while batch := list(itertools.islice(alike, most)):
            text = "".join(token.text for token in batch)
            yield attrs.evolve(batch[-1], text=text, count=len(batch))
