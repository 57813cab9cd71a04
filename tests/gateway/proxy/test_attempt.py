"""How a stream that is read through the pacer keeps up with its engine."""

import asyncio

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gpupoold.gateway.proxy.attempt import Attempt
from gpupoold.gateway.routing.upstream import Upstream
from tests.support import eventually


async def test_tokens_that_come_while_a_stream_waits_for_its_turn_need_no_other_turn():
    response = web.StreamResponse()

    async def engine(request):
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await asyncio.Event().wait()

    class BusyPacer:
        async def admit(self, cost):
            await response.write(b"data: 2\n\ndata: 3\n\n")
            await eventually(lambda: attempt.size)

    async with RawTestServer(engine) as server, aiohttp.ClientSession() as session:
        attempt = Attempt(Upstream("a", str(server.make_url("/v1"))), 2, False, BusyPacer())
        await attempt.send(session, "completions", [b"{}"], {})
        await attempt.read_events()
        events = list(attempt.events)
        attempt.close()
    assert events == [b"1", b"2", b"3"]
