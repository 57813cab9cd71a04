"""A simulated vLLM that batches continuously, so that each request slows the others.

As vLLM does, a step gives a token to each running request and spends what is left of its budget on
prompts, by priority. No running request is stopped for a waiting one.
"""

import asyncio
import heapq
import itertools
from bisect import bisect
from contextlib import suppress

import attrs
import msgspec
from aiohttp import web

from gpupoold.sandbox.engine import SimulatedEngine

MAX_RUNNING, STEP_BUDGET = 256, 8192
BYTES_IN_A_TOKEN = 4
# Milliseconds for a step of so many tokens, and for each cached token that it attends to. They are
# not measured. They are what a model of 8 billion 16-bit weights and 128 KiB of cache for a token
# would take on a card that reads about 2.5 TB and computes about 650 TFLOP in a second.
STEPS = ((1, 7.0), (128, 7.5), (256, 9), (512, 14), (1024, 26), (2048, 50), (8192, 200))
ATTENTION = 45e-6


def step_seconds(tokens, cached):
    at = min(bisect(STEPS, (tokens + 1,)), len(STEPS) - 1)
    (less, sooner), (more, later) = STEPS[at - 1], STEPS[at]
    return (sooner + (later - sooner) * (tokens - less) / (more - less) + ATTENTION * cached) / 1000


@attrs.define(eq=False)
class Sequence:
    prompt: int
    output: int
    computed: int = 0
    written: int = 0
    begun: asyncio.Event = attrs.field(factory=asyncio.Event)
    ended: asyncio.Event = attrs.field(factory=asyncio.Event)


class BatchingEngine(SimulatedEngine):
    """It answers a completion with the first word of its prompt. A stream has only two events."""

    def __init__(self, model):
        super().__init__(model)
        self._waiting, self._running = [], []
        self._arrivals = itertools.count()
        self._stepping = None

    async def _steps(self):
        loop = asyncio.get_running_loop()
        due = loop.time()
        while work := self._schedule():
            cached = sum(each.computed for each in work)
            due += step_seconds(sum(work.values()), cached)
            await asyncio.sleep(due - loop.time())
            for each, tokens in work.items():
                each.computed += tokens
                if each.computed >= each.prompt:
                    each.written += 1
                    each.begun.set()
                if each.written >= each.output:
                    each.ended.set()
            self._tokens["generation"] += len(work)
            self._running = [each for each in self._running if not each.ended.is_set()]
            self._waiting = [each for each in self._waiting if not each[-1].ended.is_set()]
            heapq.heapify(self._waiting)
            self._gauges = len(self._running), len(self._waiting)

    def _schedule(self):
        work, budget = {}, STEP_BUDGET
        for each in self._running:
            if budget and not each.ended.is_set():
                work[each] = min(budget, max(1, each.prompt - each.computed))
                budget -= work[each]
        while budget and self._waiting and len(work) < MAX_RUNNING:
            if not (each := heapq.heappop(self._waiting)[-1]).ended.is_set():
                self._running.append(each)
                work[each] = min(budget, each.prompt)
                budget -= work[each]
        return work

    def _update_gauges(self):
        """They change only with a step."""

    async def _complete(self, request):
        body = msgspec.json.decode(await request.read())
        sequence = Sequence(max(1, len(body["prompt"]) // BYTES_IN_A_TOKEN), body["max_tokens"])
        heapq.heappush(self._waiting, (body.get("priority", 0), next(self._arrivals), sequence))
        if not self._stepping or self._stepping.done():
            self._stepping = asyncio.create_task(self._steps())
        try:
            with self._counted("running"):
                return await self._answer(request, body, sequence)
        finally:
            sequence.ended.set()

    async def _answer(self, request, body, sequence):
        def reply(text, tokens, finish_reason):
            usage = {"prompt_tokens": sequence.prompt, "completion_tokens": tokens}
            choices = [{"index": 0, "text": text, "finish_reason": finish_reason}]
            return msgspec.json.encode({"id": "cmpl-1", "choices": choices, "usage": usage})

        word = body["prompt"].partition(" ")[0]
        rest = " and" * (sequence.output - 1)
        if not body.get("stream"):
            await sequence.ended.wait()
            whole = reply(word + rest, sequence.output, "length")
            return web.Response(body=whole, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            await sequence.begun.wait()
            await response.write(b"data: %b\n\n" % reply(word, 1, None))
            await sequence.ended.wait()
            last = reply(rest, sequence.output, "length")
            await response.write_eof(b"data: %b\n\ndata: [DONE]\n\n" % last)
        return response
