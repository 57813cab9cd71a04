"""What we assume of aiohttp. If a new version fails here, adapt `net/aiohttp_internals.py`."""

import asyncio
import tomllib
from pathlib import Path
from types import SimpleNamespace

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.net.aiohttp_internals import (
    CoalescedResponse,
    EventInterceptor,
    intercept_events,
    write_chunk,
)
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from tests.support import eventually


def sink(relay, send):
    return SimpleNamespace(ready=lambda: True, relay=relay, send=send)


def test_aiohttps_version_is_capped():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (requirement,) = [each for each in project["dependencies"] if each.startswith("aiohttp")]
    assert "<" in requirement


async def test_chunks_can_bypass_aiohttps_writer_and_its_reader_on_a_connection_that_is_reused():
    steps, taken, sent, peers = asyncio.Queue(), [], [], []

    async def handle(request):
        peers.append(request.transport.get_extra_info("peername"))
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"data: first\n\n")
        await steps.get()
        write_chunk(request.transport, b"data: direct\n\n")
        await steps.get()
        await response.write(b"data: last\n\n")
        return response

    def offer(data):
        taken.append(data)
        return data if data == b"direct" else None

    app = web.Application()
    app.router.add_get("/", handle)
    async with (
        serving(app, Address("127.0.0.1", 0), "test") as address,
        aiohttp.ClientSession(f"http://{address}") as session,
    ):
        for _ in range(2):
            taken.clear()
            async with session.get("/") as response:
                assert await response.content.readuntil(b"\n\n") == b"data: first\n\n"
                with intercept_events(response, sink(offer, sent.append)):
                    steps.put_nowait(None)
                    await eventually(lambda: taken, [b"direct"])
                    steps.put_nowait(None)
                    assert await response.read() == b"data: last\n\n"
    assert peers[0] == peers[1] and sent == [b"direct"] * 2


async def test_headers_wait_for_the_first_write_and_go_out_even_with_an_empty_one():
    unsent = []

    async def handle(request):
        response = CoalescedResponse()
        writer = await response.prepare(request)
        unsent.append(writer.output_size == 0)
        await response.write(b"")
        write_chunk(request.transport, b"direct")
        return response

    async with RawTestServer(handle) as server, aiohttp.ClientSession() as session:
        assert await (await session.get(server.make_url("/"))).read() == b"direct"
    assert unsent == [True]


class Wire(asyncio.Protocol):
    """A transport, and the protocol that the interceptor stands in front of."""

    def __init__(self):
        self.protocol, self.seen = self, b""

    def get_protocol(self):
        return self.protocol

    def set_protocol(self, protocol):
        self.protocol = protocol

    def data_received(self, data):
        self.seen += data


def chunk(payload):
    return b"%x\r\n%b\r\n" % (len(payload), payload)


PAYLOADS = [
    b"data: text\n\n",
    b"data: other\n\n",
    b"data: te",
    b"data: text\n\ndata: text\n\n",
    b"",
]


@given(st.lists(st.sampled_from(PAYLOADS), max_size=6), st.integers(0, 100))
def test_the_interceptor_takes_only_whole_chunks_and_leaves_the_rest_in_order(payloads, cut):
    stream, wire = b"".join(map(chunk, payloads)), Wire()

    def relay(data):
        assert not wire.seen.replace(chunk(PAYLOADS[0]), b"")
        return chunk(PAYLOADS[0]) if data == b"text" else None

    with EventInterceptor(wire, sink(relay, wire.data_received)):
        for piece in filter(None, (stream[:cut], stream[cut:])):
            wire.protocol.data_received(piece)
    assert (wire.seen, wire.protocol) == (stream, wire)
