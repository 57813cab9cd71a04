"""The requests of each case, with the times at which they come and end."""

import heapq
import json
import random
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

import attrs

from gpupoold.api import Json

BYTES_PER_TOKEN = 4
_PREFILL_RATE, _DECODE_RATE = 10_000, 30  # tokens a second
_TRACE_BLOCK = 512  # tokens for each of the trace's hashes
_WORDS = [f"{a}{b}{c} " for a in "bdfgklmnprst" for b in "aeiou" for c in "dklmnrst"]


@attrs.frozen
class Request:
    at: float
    seconds: float
    route: str
    body: Json
    answer: str = "."


@attrs.frozen
class Case:
    name: str
    block: int  # tokens that are cached as one
    requests: list[Request]


def _words(numbers: random.Random, tokens: int) -> str:
    return "".join(numbers.choices(_WORDS, k=tokens))


def _seconds(prompt: int, answer: int) -> float:
    return prompt / _PREFILL_RATE + answer / _DECODE_RATE


def chats(count: int, at_once: int) -> Case:
    """All have one system prompt. Each user reads an answer and writes on, for 4 to 12 turns."""
    numbers = random.Random(0)
    system = {"role": "system", "content": _words(numbers, 500)}
    free, requests = sorted(numbers.uniform(0, 20) for _ in range(at_once)), []
    for _ in range(count):
        at, messages = heapq.heappop(free), [system]
        for _ in range(numbers.randint(4, 12)):
            question, answer = numbers.randint(20, 400), numbers.randint(50, 500)
            messages = [*messages, {"role": "user", "content": _words(numbers, question)}]
            text, seconds = _words(numbers, answer), _seconds(question, answer)
            requests.append(Request(at, seconds, "chat/completions", {"messages": messages}, text))
            messages = [*messages, {"role": "assistant", "content": text}]
            at += seconds + numbers.expovariate(1 / 10)
        heapq.heappush(free, at)
    return Case("Chats", 16, sorted(requests, key=lambda request: request.at))


def mooncake(path: Path, count: int | None) -> Case:
    """Each prompt is one text, so nothing shows where its system prompt or its turns end."""

    @cache
    def block(number: int) -> str:
        return f"{number:08} {random.Random(number).randbytes(1024).hex()}"[:size]

    def requests() -> Iterator[Request]:
        for line in islice(path.read_text().splitlines(), count):
            row = json.loads(line)
            prompt = "".join(map(block, row["hash_ids"]))[: row["input_length"] * BYTES_PER_TOKEN]
            seconds = _seconds(row["input_length"], row["output_length"])
            yield Request(row["timestamp"] / 1000, seconds, "completions", {"prompt": prompt})

    size = _TRACE_BLOCK * BYTES_PER_TOKEN
    return Case("Mooncake", _TRACE_BLOCK, list(requests()))
