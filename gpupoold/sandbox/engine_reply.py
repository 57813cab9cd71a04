"""One completion of the simulated engine, in the shapes that vLLM gives it."""

import itertools
import time
import uuid
from collections import Counter
from collections.abc import Iterator

from gpupoold.api import Json
from gpupoold.sandbox.engine_model import Prompt, Token, compose, merged, sample

MAX_MODEL_LEN = 32768
_FINGERPRINT = {"system_fingerprint": "vllm-simulated"}


class Refusal(ValueError):
    def __init__(self, param: str, cause: str) -> None:
        super().__init__(f"{param} {cause}")
        self.param = param


def nulls(names: str) -> Json:
    return dict.fromkeys(names.split())


class Reply:
    """Raises ValueError, KeyError or TypeError for a request that vLLM would refuse."""

    def __init__(self, body: Json, model: str, chat: bool, thinking: int, length: int) -> None:
        if not (chat or body.get("prompt")):
            raise Refusal("prompt", "must be given")
        if (body.get("temperature") or 0) < 0:
            raise Refusal("temperature", "must not be negative")
        if body.get("stream_options") and not body.get("stream"):
            raise Refusal("stream_options", "are only for a stream")
        prompt = Prompt.of_chat(body) if chat else Prompt.of_completion(body["prompt"])
        self.prompt_tokens = len(prompt.ids)
        self._prompt_ids = prompt.ids if body.get("return_token_ids") else None
        self._generated = Counter[int]()  # by choice
        self._reasoned = Counter[int]() if thinking and chat else None
        if (budget := body.get("thinking_token_budget")) is not None:
            thinking = min(thinking, budget)
        if (body.get("chat_template_kwargs") or {}).get("enable_thinking") is False:
            thinking = 0
        room = MAX_MODEL_LEN - self.prompt_tokens
        names = ("max_completion_tokens", "max_tokens") if chat else ("max_tokens",)
        limit = next((body[n] for n in names if body.get(n) is not None), room if chat else 16)
        if not 0 < limit <= room:
            raise Refusal("max_tokens", f"must be from 1 to {room}, got {limit}")
        stop = body.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop
        self._choices = [
            sample(compose(prompt, body, thinking, length), limit, stops)
            for _ in range(body.get("n") or 1)
        ]
        self._chat = chat
        self._tool = body["tools"][0]["function"]["name"] if body.get("tools") else ""
        self._call = {"id": f"chatcmpl-tool-{uuid.uuid4().hex[:16]}", "type": "function"}
        self._options = body.get("stream_options") or {}
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex[:16]}",
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def steps(self, interval: int) -> Iterator[list[tuple[int, Token]]]:
        """For each step of the model, the next token of every unfinished choice."""
        for tokens in itertools.zip_longest(*(merged(each, interval) for each in self._choices)):
            yield [(index, token) for index, token in enumerate(tokens) if token]

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, **nulls("logprobs finish_reason")}
        return [
            self._chunk({"index": index, **role})
            | {"prompt_token_ids": self._prompt_ids, "prompt_text": None}
            for index in range(len(self._choices) if self._chat else 0)
        ]

    def events(self, step: list[tuple[int, Token]]) -> list[Json]:
        events = [(token, self._event(index, token)) for index, token in step]
        return [e for token, e in events if token.field or token.finish or self._prompt_ids]

    def _event(self, index: int, token: Token) -> Json:
        ids, is_first = token.ids if self._prompt_ids else None, not self._generated[index]
        self._generated[index] += token.count
        if self._reasoned is not None and token.field == "reasoning":
            self._reasoned[index] += token.count
        if self._chat:
            delta = self._delta(token)
            choice = _choice(index, {"delta": delta}, token)
            choice |= {"token_ids": ids, "weight_versions": None}
            if not token.finish:
                del choice["stop_reason"], choice["weight_versions"]
        else:
            choice = _choice(index, {"text": token.text}, token)
            choice["prompt_token_ids"] = self._prompt_ids if is_first else None
            choice |= {"token_ids": ids, "weight_versions": None}
        is_last = token.finish and not self._options.get("include_usage")
        return (
            self._chunk(choice) | (_FINGERPRINT if is_last else {}) | {"kv_transfer_params": None}
        )

    def closing(self) -> list[Json]:
        wanted = self._options.get("include_usage")
        return (
            [{**self._head, "choices": [], "usage": self._usage(), **_FINGERPRINT}]
            if wanted
            else []
        )

    def whole(self, tokens: list[tuple[int, Token]]) -> Json:
        choices = []
        for index in range(len(self._choices)):
            own = [token for i, token in tokens if i == index]
            self._generated[index] = sum(token.count for token in own)
            if self._reasoned is not None:
                self._reasoned[index] = sum(t.count for t in own if t.field == "reasoning")
            texts = {
                field: "".join(token.text for token in own if token.field == field)
                for field in {"content", *(token.field for token in own)} - {"", "name"}
            }
            texts["content"] += "".join(token.text for token in own if token.field == "name")
            if self._chat:
                message = nulls("role content refusal audio function_call reasoning")
                message |= {"role": "assistant", **self._message(texts)}
                choice = _choice(index, {"message": message}, own[-1]) | nulls("token_ids")
            else:
                choice = _choice(index, {"text": texts["content"]}, own[-1])
                choice |= nulls("token_ids prompt_logprobs prompt_token_ids")
            choices.append(choice | nulls("routed_experts weight_versions"))
        kind = "chat.completion" if self._chat else "text_completion"
        return {
            **self._head,
            "object": kind,
            "choices": choices,
            "service_tier": None,
            **_FINGERPRINT,
            "usage": self._usage(nullable=True),
            **nulls("prompt_logprobs prompt_token_ids prompt_text" if self._chat else ""),
            **nulls("kv_transfer_params ec_transfer_params metrics"),
        }

    def _delta(self, token: Token) -> Json:
        if token.field == "name":
            call = {**self._call, "index": 0, "function": {"name": self._tool}}
        elif token.field == "arguments":
            call = {"index": 0, "function": {"arguments": token.text}}
        else:
            return {token.field: token.text} if token.field else {}
        content = token.text if token.field == "name" else ""
        return {"content": content or None, "tool_calls": [call]}

    def _message(self, texts: Json) -> Json:
        if (arguments := texts.pop("arguments", None)) is not None:
            function = {"name": self._tool, "arguments": arguments}
            texts["tool_calls"] = [{**self._call, "function": function}]
        return texts

    def _chunk(self, choice: Json) -> Json:
        chunk: Json = {**self._head, "choices": [choice]}
        if self._options.get("include_usage") and self._options.get("continuous_usage_stats"):
            chunk["usage"] = self._usage(choice["index"], nullable=self._chat)
        return chunk

    def _usage(self, index: int | None = None, nullable: bool = False) -> Json:
        def count(tokens: Counter[int]) -> int:
            return tokens.total() if index is None else tokens[index]

        usage: Json = {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + count(self._generated),
            "completion_tokens": count(self._generated),
        }
        if self._reasoned is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": count(self._reasoned)}
        elif nullable:
            usage["completion_tokens_details"] = None
        return usage


def _choice(index: int, text: Json, last: Token) -> Json:
    ending = {"finish_reason": last.finish, "stop_reason": last.stop}
    return {"index": index, **text, "logprobs": None, **ending}
