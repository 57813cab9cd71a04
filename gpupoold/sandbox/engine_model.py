"""A stand-in for a language model: its next token is a checksum of all the tokens before it.

So a correct continuation reads exactly like an uncut run, and one wrong character changes
everything after it. So does text that ends inside a token, as with a real model.
"""

import itertools
import math
import re
import zlib
from array import array
from collections.abc import Iterator, Sequence

import attrs

from gpupoold.api import Json

_WORDS = (
    "the a an idle busy spare warm quiet owner tenant card node pool night morning lends returns "
    "borrows waits moves streams answers keeps leaves and while before after every café 日本語 🙂"
)
_VOCABULARY = (*(f" {word}" for word in _WORDS.split()), ",", ".\n")
_MARKS = (" </think>", " <tool_call>", " <assistant>", " <end>", " \ufffd")
_SPELLINGS = (*_VOCABULARY, *_MARKS)
_IDS = {text: number for number, text in enumerate(_SPELLINGS)}
_THOUGHT, _CALL, _TURN, _END, _HALF = map(_IDS.__getitem__, _MARKS)
_SPLIT = _IDS[" 🙂"]  # it follows _HALF, as a rare character takes several tokens
_PIECE = re.compile(r"(?:^[^ ,.]*)?[ ,.][^ ,.]*")
_TOOL_PREAMBLE = 3  # tokens of text before a tool call


@attrs.frozen
class Token:
    field: str  # "content", "reasoning", a call's "name" or "arguments", or "" for a mark
    text: str
    ids: tuple[int, ...] = (_END,)
    finish: str | None = None
    stop: str | None = None  # the stop string that ended the answer

    @property
    def count(self) -> int:
        return len(self.ids)


def tokenize(text: str) -> list[int]:
    """Words that it never writes itself get ids that it cannot spell."""
    ids = []
    for piece in _PIECE.findall(text):
        number = _IDS.get(piece)
        if number == _SPLIT:
            ids.append(_HALF)
        ids.append(100 + zlib.crc32(piece.encode()) % 50_000 if number is None else number)
    return ids


def detokenize(ids: Sequence[int]) -> str:
    text = "".join(_SPELLINGS[each] if each < len(_SPELLINGS) else " <unk>" for each in ids)
    return text.replace(_SPELLINGS[_HALF] + _SPELLINGS[_SPLIT], _SPELLINGS[_SPLIT])


def count_tokens(text: str) -> int:
    return len(tokenize(text))


def predict(context: str) -> Iterator[str]:
    """The text of each token after `context`, without end."""
    model = _Model(tokenize(context))
    while True:
        yield model.next("content").text


class _Model:
    def __init__(self, ids: Sequence[int]) -> None:
        self._state = zlib.crc32(array("I", ids))
        self._last = ids[-1] if ids else _END

    def next(self, field: str, mark: int | None = None) -> Token:
        number = self._state % len(_VOCABULARY) if mark is None else mark
        if mark is None and (number == _SPLIT or self._last == _HALF):
            number = _SPLIT if self._last == _HALF else _HALF
        self._state, self._last = zlib.crc32(array("I", [number]), self._state), number
        return Token(field, _SPELLINGS[number] if number < len(_VOCABULARY) else "", (number,))


@attrs.frozen
class Prompt:
    text: str
    ids: Sequence[int]
    is_chat: bool = False

    @classmethod
    def of_completion(cls, prompt: str | list[int]) -> "Prompt":
        if isinstance(prompt, str):
            return cls(prompt, tokenize(prompt))
        return cls(detokenize(prompt), prompt)

    @classmethod
    def of_chat(cls, body: Json) -> "Prompt":
        """Trims each message and closes any thought, as many chat templates do."""
        continued = bool(body.get("continue_final_message"))
        if continued and body.get("add_generation_prompt", True):
            raise ValueError("continue_final_message and add_generation_prompt are both true")
        messages = body["messages"] if continued else [*body["messages"], {"role": "assistant"}]
        ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        if ids and not (body.get("echo") or any(map(_has_media, messages))):
            return cls(detokenize(ids), ids, True)
        text = "".join(f" <{m['role']}>{_thought(m)}{_text(m).rstrip()}" for m in messages)
        return cls(text, tokenize(text), True)


def _has_media(message: Json) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any("text" not in part for part in content)


def _thought(message: Json) -> str:
    return message["reasoning"] + _SPELLINGS[_THOUGHT] if message.get("reasoning") else ""


def _text(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def compose(prompt: Prompt, body: Json, thinking: int, length: int) -> Iterator[Token]:
    """Each token, until the model would end by itself. `length` is that of a chat's answer."""
    model, ids = _Model(prompt.ids), prompt.ids
    if ids and ids[-1] == _HALF:  # vLLM then takes all of the prompt for new text
        yield attrs.evolve(model.next("content"), text=prompt.text[:-2] + _SPELLINGS[_SPLIT])
    while not prompt.is_chat:
        yield model.next("content")
    own = [*itertools.takewhile(_TURN.__ne__, reversed(ids))]  # the latest first
    place = own.index(_THOUGHT) if _THOUGHT in own else len(own)
    if thinking and _THOUGHT not in own:
        space = ""  # which a parser keeps until it knows that the thought goes on
        for _ in range(len(own), thinking):
            token = model.next("reasoning")
            text = space + token.text
            space = text[len(text.rstrip()) :]
            yield attrs.evolve(token, text=text.rstrip())
        yield model.next("", _THOUGHT)
        place = 0
    yield from _answer(model, body, place, length)


def _answer(model: _Model, body: Json, start: int, length: int) -> Iterator[Token]:
    """A grammar knows nothing of the prompt, so its text opens even in a continuation."""
    choice = body.get("tool_choice") or "auto"
    calls = bool(body.get("tools")) and choice != "none"
    call_at = max(start, _TOOL_PREAMBLE if choice == "auto" else 0) if calls else math.inf
    is_json = (body.get("response_format") or {}).get("type", "text") != "text"
    for place in itertools.count(start):
        if place >= length and not body.get("ignore_eos"):
            return
        if place == call_at:
            yield model.next("name", _CALL)
        elif place > call_at or is_json:
            token = model.next("arguments" if place > call_at else "content")
            opening = '{"text": "' if place == (call_at + 1 if calls else start) else ""
            closing = '"}' if place == length - 1 else ""
            yield attrs.evolve(token, text=opening + token.text.rstrip() + closing)
        else:
            yield model.next("content")


def sample(tokens: Iterator[Token], limit: int, stops: Sequence[str]) -> Iterator[Token]:
    """Applies the limits. Like vLLM it withholds as much text as could begin a stop string."""
    reserve = max(map(len, stops), default=1) - 1
    withheld, field = "", "content"
    for count, token in enumerate(tokens, 1):
        field, text, finish = token.field, token.text, "length" if count >= limit else None
        if field == "content":
            text = withheld + text
            if found := [(text.index(stop), stop) for stop in stops if stop in text]:
                at, stop = min(found)
                yield Token(field, text[:at], token.ids, "stop", stop)
                return
            cut = len(text) if finish else max(0, len(text) - reserve)
            text, withheld = text[:cut], text[cut:]
        elif field == "name":  # its text is the content before the call
            text, withheld = withheld, ""
        yield Token(field, text, token.ids, finish)
        if finish:
            return
    yield Token("content", withheld, finish="tool_calls" if field == "arguments" else "stop")


def merged(tokens: Iterator[Token], most: int) -> Iterator[Token]:
    """Joins up to `most` neighbours of one field into one."""
    for _, alike in itertools.groupby(tokens, lambda token: token.field):
        while batch := list(itertools.islice(alike, most)):
            text = "".join(token.text for token in batch)
            ids = tuple(each for token in batch for each in token.ids)
            yield attrs.evolve(batch[-1], text=text, ids=ids)
