"""Makes several borrowers of one engine, and cuts a stream at exactly the chosen event."""

import asyncio
import json
from contextlib import AsyncExitStack

import aiohttp
from aiohttp import web

from tests.gateway.rig import Reading, Rig, client_of
from tests.support import eventually


class Engine:
    """Remembers its replies, which are greedy, since a real one takes seconds for each."""

    def __init__(self, url):
        self.url = url
        self._replies = {}

    async def reply(self, path, body):
        if (key := (path, json.dumps(body))) not in self._replies:
            async with aiohttp.request("POST", self.url + path, json=body) as response:
                self._replies[key] = response.status, await response.read()
        return self._replies[key]

    async def uncut(self, request):
        async with client_of(f"{self.url}/v1") as client:
            return await Reading(client, request)

    async def killed(self, request, after, settings=None, **second):
        """The stream of a replica that dies `after` so many events, and the next one's `Tap`."""
        async with AsyncExitStack() as stack:
            rig = await Rig.start(stack, **(settings or {}))
            first, reading, other = await self._begin(rig, request, after, second)
            first.dies = True
            first.go_on.set()
            return await reading, other

    async def drained(self, request, after, **second):
        """The same for one that drains, and keeps the stream once the next has been tried."""
        async with AsyncExitStack() as stack:
            rig = await Rig.start(stack)
            first, reading, other = await self._begin(rig, request, after, second)
            await eventually(lambda: reading.chunks)
            rig.drain(first)
            replicas = [replica for _, replica in rig.gateway.router.replicas()]
            await eventually(lambda: other.heard and not replicas[1].load, timeout=300)
            rig.change(other, ready=False)
            first.go_on.set()
            await reading
            await rig.counted(completed=1)
            return reading, other

    async def _begin(self, rig, request, after, second):
        first = await Tap(self, after).lend(rig)
        reading = rig.stream(request)
        await first.paused.wait()
        return first, reading, await Tap(self, **second).lend(rig)


class Tap:
    """`edit` changes a request's body in place, and `rewrite` returns another reply."""

    def __init__(self, engine, after=None, edit=None, rewrite=None):
        self.asked = []  # the bodies of the streams that it was asked for
        self.paused, self.go_on = asyncio.Event(), asyncio.Event()
        self.dies = self.heard = False
        self._engine, self._after, self._edit, self._rewrite = engine, after, edit, rewrite

    async def lend(self, rig):
        rig.lend(self, await rig.server(self._handle))
        return self

    async def _handle(self, request):
        if request.method == "GET" or self.dies:
            return web.Response(status=503 if self.dies else 200)
        body, self.heard = await request.json(), True
        if body.get("stream"):
            self.asked.append(await request.json())
        if self._edit:
            self._edit(body)
        status, reply = await self._engine.reply(request.path, body)
        reply = self._rewrite(reply) if self._rewrite else reply
        if self._after is None or status != 200:
            return web.Response(status=status, body=reply)
        events = [each + b"\n\n" for each in reply.split(b"\n\n")[:-1]]
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"".join(events[: self._after]))
        self.paused.set()
        await self.go_on.wait()
        if not self.dies:
            await response.write(b"".join(events[self._after :]))
        return response


def ignore_ids(body):
    """As vLLM did before it took them for a chat."""
    body.pop("kv_transfer_params", None)
