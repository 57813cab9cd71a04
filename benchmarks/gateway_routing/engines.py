"""Engines that cache prefixes as vLLM does, and answer each request when they are told to."""

import asyncio
import math
from collections import Counter, OrderedDict
from functools import lru_cache
from itertools import accumulate, takewhile

import msgspec
from aiohttp import web

from benchmarks.gateway_routing.traffic import BYTES_PER_TOKEN
from gpupoold.api import Json


class PrefixCache:
    """Whole blocks, each named by all before it. The least recently used go first, from the end."""

    def __init__(self, blocks: float) -> None:
        self.hits = 0
        self._room = blocks
        self._blocks = OrderedDict[int, None]()

    def serve(self, prompt: list[int], with_answer: list[int]) -> None:
        self.hits += len(list(takewhile(self._blocks.__contains__, prompt)))
        for block in reversed(with_answer):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._room:
            self._blocks.popitem(last=False)


def _prompt(body: Json) -> str:
    turns = [f"<{each['role']}>{each['content']}" for each in body.get("messages", ())]
    return "".join([*turns, "<assistant>"]) if turns else body["prompt"]


@lru_cache(maxsize=8)
def _rendered(request: bytes) -> bytes:
    """vllm-router asks every engine for a prompt's tokens before it chooses."""
    body = msgspec.json.decode(request)
    text = _prompt(body).encode()
    whole = text[: len(text) - len(text) % BYTES_PER_TOKEN]
    rendered = {"token_ids": memoryview(whole).cast("I").tolist(), "sampling_params": {}}
    return msgspec.json.encode(rendered if "messages" in body else [rendered])


class Fleet:
    """Has each replica's cache twice: at its size, and with no limit."""

    def __init__(self, hosts: list[str], block: int, cache_tokens: int) -> None:
        self.block = block
        sizes = cache_tokens // block, math.inf
        self.caches = {host: [PrefixCache(size) for size in sizes] for host in hosts}
        self.as_one = [PrefixCache(size * len(hosts)) for size in sizes]
        self.requests, self.tokens = Counter[str](), Counter[str]()
        self.arrivals = asyncio.Queue[tuple[str, Json, asyncio.Future[str]]]()

    def serve(self, host: str, body: Json, answer: str) -> None:
        prompt = _prompt(body)
        text, size = prompt + answer, self.block * BYTES_PER_TOKEN
        pieces = (text[end - size : end] for end in range(size, len(text) + 1, size))
        blocks = list(accumulate(pieces, lambda *both: hash(both), initial=0))[1:]
        for cache in (*self.caches[host], *self.as_one):
            cache.serve(blocks[: len(prompt) // size], blocks)
        self.requests[host] += 1
        self.tokens[host] += len(prompt) // BYTES_PER_TOKEN

    async def handle(self, request: web.Request) -> web.Response:
        data = await request.read()
        if request.path.endswith("/render"):
            return web.Response(body=_rendered(data), content_type="application/json")
        body = msgspec.json.decode(data or b"{}")
        if not body.get("stream"):  # a probe
            return web.json_response({})
        answer = asyncio.get_running_loop().create_future()
        self.arrivals.put_nowait((request.get_extra_info("sockname")[0], body, answer))
        text = await answer
        choice = {"delta": {"content": text}} if "messages" in body else {"text": text}
        event = {"id": "a", "choices": [{"index": 0, **choice, "finish_reason": "stop"}]}
        frames = b"data: %b\n\ndata: [DONE]\n\n" % msgspec.json.encode(event)
        return web.Response(body=frames, content_type="text/event-stream")
