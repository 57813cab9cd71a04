"""One completion of the simulated engine, in the shapes that vLLM gives it."""

import itertools
import time
import uuid
from collections import Counter
from collections.abc import Iterator

from gpupoold.api import Json
from gpupoold.sandbox.engine_model import Prompt, Token, compose, count_tokens, merged, sample

MAX_MODEL_LEN = 32768


class Reply:
    """Raises ValueError, KeyError or TypeError for a request that vLLM would refuse."""

    def __init__(self, body: Json, chat: bool, thinking: int, length: int) -> None:
        prompt = Prompt.of_chat(body) if chat else Prompt(body["prompt"])
        self.prompt_tokens = count_tokens(prompt.text)
        self._generated = Counter[int]()  # by choice
        room = MAX_MODEL_LEN - self.prompt_tokens
        names = ("max_completion_tokens", "max_tokens") if chat else ("max_tokens",)
        limit = next((body[n] for n in names if body.get(n) is not None), room if chat else 16)
        if not 0 < limit <= room:
            raise ValueError(f"max_tokens must be from 1 to {room}, got {limit}")
        stop = body.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop
        self._choices = [
            sample(compose(prompt, body, thinking, length), limit, stops)
            for _ in range(body.get("n") or 1)
        ]
        self._chat = chat
        self._tool = body["tools"][0]["function"]["name"] if body.get("tools") else ""
        self._options = body.get("stream_options") or {}
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": body["model"],
        }

    def steps(self, interval: int) -> Iterator[list[tuple[int, Token]]]:
        """For each step of the model, the next token of every unfinished choice."""
        for tokens in itertools.zip_longest(*(merged(each, interval) for each in self._choices)):
            yield [(index, token) for index, token in enumerate(tokens) if token]

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk({"index": i, **role}) for i in range(len(self._choices)) if self._chat]

    def event(self, index: int, token: Token) -> Json:
        self._generated[index] += token.count
        delta = {"delta": self._fields({token.field: token.text})}
        return self._chunk(_choice(index, delta if self._chat else {"text": token.text}, token))

    def closing(self) -> list[Json]:
        wanted = self._options.get("include_usage")
        return [{**self._head, "choices": [], "usage": self._usage()}] if wanted else []

    def whole(self, tokens: list[tuple[int, Token]]) -> Json:
        choices = []
        for index in range(len(self._choices)):
            own = [token for i, token in tokens if i == index]
            self._generated[index] = sum(token.count for token in own)
            texts = {
                field: "".join(token.text for token in own if token.field == field)
                for field in {"content", *(token.field for token in own)}
            }
            message = {"message": {"role": "assistant", **self._fields(texts)}}
            text = message if self._chat else {"text": texts["content"]}
            choices.append(_choice(index, text, own[-1]))
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def _fields(self, texts: Json) -> Json:
        if (arguments := texts.pop("arguments", None)) is not None:
            call: Json = {"index": 0, "function": {"arguments": arguments}}
            if arguments.startswith("{"):
                call |= {"id": f"call-{self._head['id']}", "type": "function"}
                call["function"]["name"] = self._tool
            texts["tool_calls"] = [call]
        return texts

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._head, "choices": [choice]}
        if self._options.get("include_usage") and self._options.get("continuous_usage_stats"):
            chunk["usage"] = self._usage(choice["index"])
        return chunk

    def _usage(self, index: int | None = None) -> Json:
        generated = self._generated.total() if index is None else self._generated[index]
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + generated,
            "completion_tokens": generated,
        }


def _choice(index: int, text: Json, last: Token) -> Json:
    ending = {"finish_reason": last.finish, "stop_reason": last.stop}
    return {"index": index, **text, "logprobs": None, **ending}
