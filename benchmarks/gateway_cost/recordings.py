"""The requests of the benchmark, and the streams that real vLLM answered them with."""

import gzip
from pathlib import Path

MODEL = "sandbox/chat"
TOKENS = 300  # of each answer
KINDS = ("plain", "reasoning")
# What vLLM sends depends on who asks, since the gateway adds these fields to a client's.
ASKERS = {
    "client": {},
    "gateway": {
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "return_token_ids": True,
        "timings_per_token": True,
    },
}
_FOLDER = Path(__file__).with_name("events")
# vllm-router's default policy asks each engine in turn for a prompt's token ids, which vLLM refuses
# unless it has --enable-scale-out. This file holds the time of its fastest refusal.
REFUSAL_MS = _FOLDER / "refusal-ms.txt"
RENDER = "/v1/chat/completions/render"
_NOTES = (
    "Our team trains models on a shared cluster. Jobs wait in a queue, and many cards are idle "
    "at night or between experiments. We would like to serve a chat model on those cards. "
)
_QUESTION = "Write a long guide to doing this safely, with headings, lists and a quoted example."
# About 4 kB, or 850 tokens. Each conversation puts its own number in place of the zeros.
REQUEST = {
    "model": MODEL,
    "messages": [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": f"Case 00000000. {_NOTES * 22}{_QUESTION}"},
    ],
    "max_tokens": TOKENS,
    "stream": True,
    "stream_options": {"include_usage": True},
}


def save(kind: str, asker: str, stream: bytes) -> None:
    (_FOLDER / f"{kind}-{asker}.sse.gz").write_bytes(gzip.compress(stream, mtime=0))


def events(kind: str, asker: str) -> list[bytes]:
    """The data of each, up to and including [DONE]."""
    stream = gzip.decompress((_FOLDER / f"{kind}-{asker}.sse.gz").read_bytes())
    return [frame.removeprefix(b"data: ") for frame in stream.split(b"\n\n")[:-1]]


def with_new_fields(recorded: list[bytes]) -> list[bytes]:
    """As a later vLLM might send them: with a constant field, and one that always differs."""
    return [
        data.replace(b'"logprobs":', b'"lane":{"id":"a"},"logprobs":')[:-1] + b',"step":%d}' % step
        for step, data in enumerate(recorded[:-1])
    ] + recorded[-1:]
