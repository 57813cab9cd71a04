"""Generated streams whose replicas drain or die at any place, compared with the uncut streams."""

import asyncio
import itertools
import json
import random
import re
from contextlib import suppress
from functools import partial

import aiohttp
import pytest
from aiohttp import web

from gpupoold.sandbox.engine_model import detokenize
from gpupoold.sandbox.engine_reply import Reply
from tests.gateway.rig import MODEL, TOOLS, Reading

STOPS = [["never said"], ["\n\n"], [" the", "card"], ["🙂"], [", and", "é n"]]
CUT = [("length", "preempted")]
SEEDS = [*range(20), 47, 501, 713]


def any_request(chance):
    text = f"Number {chance.random()}"
    chat = {"messages": [{"role": "user", "content": text}]}
    thinks = {"thinking_token_budget": chance.choice([0, chance.randrange(12)])}
    answer = chance.choice([{}, {"tools": TOOLS}, {"response_format": {"type": "json_object"}}])
    body = chance.choice([{"prompt": text}, *[chat | thinks | answer] * 4])
    body |= {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}}
    body |= {"max_tokens": chance.randrange(4, 30), "n": chance.choice([1, 1, 1, 2])}
    body |= {"stop": chance.choice(STOPS)} if chance.random() < 0.3 else {}
    return body | ({"return_token_ids": True} if chance.random() < 0.1 else {})


def events_for(body, interval):
    reply = Reply(body, MODEL, "messages" in body, thinking=100, length=14)
    tokens = [event for step in reply.steps(interval) for event in reply.events(step)]
    return [*Reply(body, MODEL, "messages" in body, 100, 14).opening(), *tokens, *reply.closing()]


class Recorded(Reading):
    def __init__(self, chunks):
        self.chunks = chunks


class Fleet:
    """Three replicas, of which the first to be asked meet the `fates`."""

    async def start(self, rig):
        self._rig = rig
        self._ports = [await rig.server(partial(self._handle, number)) for number in range(3)]
        return self

    async def serve(self, session, body, interval, fates, chance):
        """A fate is to "drain" or "die", after so many events or with -1 at /detokenize."""
        self._interval, self._fates, self._chance = interval, iter(fates), chance
        self._fate_of, self._dead = {}, set()
        for number, port in enumerate(self._ports):
            self._rig.lend(number, port)
        route = "chat/completions" if "messages" in body else "completions"
        async with session.post(f"{self._rig.url}/{route}", json=body) as response:
            events = re.findall(r"^data: (\{.*)", await response.text(), re.MULTILINE)
        for number in range(3):
            self._rig.remove(number)
        return Recorded([*map(json.loads, events)])

    def _meet(self, number, fate):
        self._rig.drain(number)
        if fate == "die":
            self._dead.add(number)

    async def _handle(self, number, request):
        if number not in self._fate_of:
            self._fate_of[number] = next(self._fates, (None, None))
        fate, after = self._fate_of[number]
        if after == -1:
            self._meet(number, fate)
        if number in self._dead:
            return web.Response(status=503)
        body = await request.json()
        if request.path == "/detokenize":
            return web.json_response({"prompt": detokenize(body["tokens"])})
        response = web.StreamResponse()
        with suppress(ConnectionError):
            await response.prepare(request)
            events = events_for(body, self._interval)
            spelled = (json.dumps(e, ensure_ascii=False, separators=(",", ":")) for e in events)
            frames = [f"data: {each}\n\n".encode() for each in (*spelled, "[DONE]")]
            if fate and 0 <= after < len(frames):
                await self._write(response, frames[:after])
                self._meet(number, fate)
                frames = frames[after:] if fate == "drain" else []
            await self._write(response, frames)
        return response

    async def _write(self, response, frames):
        """One event at a time, which the gateway's sink takes, or in pieces of any size."""
        if self._chance.random() < 0.4:
            data = b"".join(frames)
            ends = sorted(self._chance.sample(range(len(data)), len(frames)))
            frames = [data[a:b] for a, b in itertools.pairwise([0, *ends, len(data)]) if a < b]
        for frame in frames:
            await response.write(frame)
            for _ in range(4):  # turns of the loop, in which the gateway reads it
                await asyncio.sleep(0)


@pytest.mark.parametrize("hold_back", [True, False])
async def test_a_stream_is_whole_or_cleanly_cut_wherever_it_is_moved(start, hold_back):
    rig = await start(replicaWait="0s", models={MODEL: {"holdBack": hold_back}})
    fleet = await Fleet().start(rig)
    async with aiohttp.ClientSession() as session:
        for seed in SEEDS:
            chance = random.Random(seed)
            body, interval = any_request(chance), chance.choice([1, 1, 2, 5])
            expected = Recorded(events_for(body, interval))
            for after in range(len(expected.chunks)):
                fates = [(chance.choice(["drain", "die"]), after)]
                if chance.random() < 0.5:
                    fates.append((chance.choice(["drain", "die"]), chance.randrange(-1, 6)))
                got = await fleet.serve(session, body, interval, fates, chance)
                check(got, expected, body, hold_back, fates)


def said(reading, body):
    """With stop strings, a thought can keep the line end that its parser would have dropped."""
    choices = [*map(reading.choice, range(body["n"]))]
    space = "\n" if "stop" in body else ""
    return [each | {"reasoning": each["reasoning"].rstrip(space)} for each in choices]


def check(got, expected, body, hold_back, fates):
    if all(got.endings(index) != CUT for index in range(body["n"])):
        assert said(got, body) == said(expected, body)
        assert got.summary["usage"] == expected.summary["usage"]
        assert got.whole[2:] == expected.whole[2:]
        return
    assert "die" in dict(fates)
    cannot_move = body.keys() & {"tools", "response_format"} and not hold_back
    assert cannot_move or body.keys() & {"stop", "return_token_ids"}
    for part, whole in zip(said(got, body), said(expected, body), strict=True):
        for field in ("reasoning", "content", "text", "arguments"):
            assert whole[field].startswith(part[field])
