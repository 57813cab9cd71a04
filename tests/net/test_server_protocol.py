"""What clients can make a server hold, and what it says to those that do not speak HTTP."""

import asyncio
import functools
import gzip
import re
import resource
import ssl
from contextlib import AsyncExitStack, suppress
from itertools import pairwise

import pytest
import trustme
import uvloop
from aiohttp import web
from structlog.testing import capture_logs

from gpupoold.net import connections, server_protocol
from gpupoold.net.bad_requests import MAX_HEADERS
from gpupoold.net.body import read_capped
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from tests.support import eventually

SECRET = b"sk-secret"
UNFINISHED = b"GET / HTTP/1.1\r\nHost: x\r\n"
GET = UNFINISHED + b"\r\n"
GZIP = b"Content-Encoding: gzip\r\n"
CHUNKED = b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"


def get(path=b"/", headers=b""):
    return b"GET %b HTTP/1.1\r\nHost: x\r\n%b\r\n" % (path, headers)


def post(body, headers=b"", path=b"/"):
    head = b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n" % (path, len(body))
    return head + headers + b"\r\n" + body


def padding(size):
    """Header lines of that many bytes in all."""
    lines, rest = divmod(size - 10, 8000)
    return b"".join(b"X: %b\r\n" % (b"a" * (n - 5)) for n in [8000] * lines + [rest + 10])


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def ask(self, request=GET):
        """The status and the text of the next answer."""
        self.writer.write(request)
        head = await self.reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"Content-Length: (\d+)", head)[1])
        return int(head.split()[1]), (await self.reader.readexactly(length)).decode()

    async def rest(self):
        """Waits until the server has closed the connection."""
        with suppress(ConnectionError):
            return await self.reader.read()
        return b""


class Site:
    def __init__(self, stack):
        self.stack = stack
        self.held = 0
        self.handled = 0
        self.release = asyncio.Event()

    async def start(self, **options):
        app = web.Application()
        app.router.add_route("*", "/{how:.*}", self._handle)
        site = serving(app, Address("127.0.0.1", 0), "test", shutdown_timeout=0.01, **options)
        self.address = await self.stack.enter_async_context(site)

    async def _handle(self, request):
        self.handled += 1
        match request.match_info["how"]:
            case "hold":
                self.held += 1
                await self.release.wait()
            case "refuse":
                return web.Response(status=401, text=str(request.content.total_bytes))
            case "large":
                request.transport.set_write_buffer_limits(high=1 << 30)  # as the gateway does
                return web.Response(body=bytes(16 << 20))
            case "fail":
                raise KeyError(request.headers["Authorization"])
        try:
            return web.Response(text=str(len(await read_capped(request.content, 1 << 24))))
        except web.RequestPayloadError:
            return web.Response(status=400, text="broken")

    async def client(self, data=b"", **options):
        client = Client(*await asyncio.open_connection("127.0.0.1", self.address.port, **options))
        self.stack.callback(client.writer.transport.abort)
        client.writer.write(data)
        return client


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Nothing is closed for being slow, unless the test is about that."""
    monkeypatch.setattr(server_protocol, "HEADERS_TIMEOUT", 600)


def on_uvloop(test):
    """Runs it on the daemons' event loop, with a `Site` that is not yet started."""

    async def main(options):
        async with asyncio.timeout(60), AsyncExitStack() as stack:
            await test(Site(stack), **options)

    def run(**options):
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(main(options))

    run.__wrapped__ = functools.partial(test, None)  # from which pytest learns the parameters
    return run


def tls_pair():
    authority = trustme.CA()
    tls, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(trusting)
    return tls, trusting


@on_uvloop
async def test_a_connection_that_makes_no_request_in_time_is_closed(site, monkeypatch):
    await site.start()
    working, kept, stalled = (
        await site.client(get(b"/hold")),
        await site.client(),
        await site.client(),
    )
    assert [await kept.ask(), await stalled.ask()] == [(200, "0")] * 2
    await eventually(lambda: site.held)

    monkeypatch.setattr(server_protocol, "HEADERS_TIMEOUT", 0.05)
    stalled.writer.write(UNFINISHED)
    for client in (stalled, await site.client(), await site.client(UNFINISHED)):
        assert await client.rest() == b""
    trickling = await site.client(UNFINISHED + b"X: ")
    closed = asyncio.create_task(trickling.rest())
    while not (closed.done() or trickling.writer.is_closing()):
        trickling.writer.write(b"a")
        await asyncio.wait([closed], timeout=0.01)
    assert await closed == b""

    site.release.set()
    assert await working.ask(b"") == (200, "0")
    monkeypatch.setattr(server_protocol, "HEADERS_TIMEOUT", 600)
    monkeypatch.setattr(server_protocol, "KEEPALIVE_TIMEOUT", 0.05)
    kept.writer.write(GET)
    assert (await kept.rest()).startswith(b"HTTP/1.1 200")


@on_uvloop
async def test_a_handshake_that_never_ends_is_closed_or_gives_way(site, monkeypatch):
    tls, trusting = tls_pair()
    monkeypatch.setattr(server_protocol, "HEADERS_TIMEOUT", 0.05)
    await site.start(tls=tls, max_connections=4)
    assert await (await site.client(b"\x16\x03\x01")).rest() == b""

    monkeypatch.setattr(server_protocol, "HEADERS_TIMEOUT", 600)
    silent = [await site.client(), await site.client(ssl=trusting)]
    silent += [await site.client() for _ in range(3)]
    assert await (await site.client(ssl=trusting)).ask() == (200, "0")
    assert [await client.rest() for client in silent[:2]] == [b""] * 2


@pytest.mark.parametrize("limit", ["connections", "descriptors"])
@on_uvloop
async def test_the_longest_idle_gives_way_and_a_request_never_does(site, limit, monkeypatch):
    if limit == "descriptors":
        monkeypatch.setattr(resource, "getrlimit", lambda _: (10, 10))
    await site.start(max_connections=4 if limit == "connections" else 1000)
    working = await site.client(get(b"/hold"))
    await eventually(lambda: site.held)
    silent = [await site.client() for _ in range(20)]
    assert await (await site.client()).ask() == (200, "0")
    assert [await client.rest() for client in silent[:-2]] == [b""] * 18
    assert await silent[-1].ask() == (200, "0")
    site.release.set()
    assert await working.ask(b"") == (200, "0")


@on_uvloop
async def test_clients_wait_their_turn_while_every_connection_has_a_request(site, monkeypatch):
    monkeypatch.setattr(connections, "GRACE", 600)  # or a slow machine makes them look silent
    await site.start(max_connections=2)
    request = get(b"/hold", b"Connection: close\r\n")
    clients = [await site.client(request) for _ in range(6)]
    await eventually(lambda: site.held, 2)
    site.release.set()
    assert [await client.ask(b"") for client in clients] == [(200, "0")] * 6


@on_uvloop
async def test_a_client_that_reads_no_answers_gets_no_more_and_gives_way(site):
    await site.start(max_connections=1)
    await site.client(get(b"/large") * 10)
    await eventually(lambda: site.handled)
    assert await (await site.client()).ask() == (200, "0")
    assert site.handled == 2


@on_uvloop
async def test_unfinished_headers_are_bounded_over_all_connections(site, monkeypatch):
    monkeypatch.setattr(connections, "MAX_HELD", 100_000)
    await site.start()
    crowd = [await site.client(UNFINISHED + padding(40_000)) for _ in range(10)]
    assert [await client.rest() for client in crowd[:7]] == [b""] * 7
    assert await (await site.client()).ask() == (200, "0")


@on_uvloop
async def test_a_crowd_is_read_a_part_at_a_time_and_none_is_lost(site, monkeypatch):
    monkeypatch.setattr(connections, "MAX_INTAKE", 2500)
    await site.start()
    crowd = [await site.client() for _ in range(20)]
    assert [await client.ask() for client in crowd] == [(200, "0")] * 20
    for client in crowd:
        client.writer.write(post(bytes(1000)))
    counts = [site.handled]
    while site.handled < 40:
        await asyncio.sleep(0)
        counts.append(site.handled)
    assert max(after - before for before, after in pairwise(counts)) <= 3
    assert [await client.ask(b"") for client in crowd] == [(200, "1000")] * 20


@on_uvloop
async def test_headers_may_be_as_large_as_the_limit_again_and_again(site):
    await site.start()
    client, largest = await site.client(), get(headers=padding(MAX_HEADERS - len(GET)))
    token = b"Authorization: Bearer %b\r\n" % (b"t" * 8150)
    for _ in range(3):
        assert await client.ask(largest) == (200, "0")
        assert await client.ask(post(bytes(1 << 20), token)) == (200, str(1 << 20))
    assert await client.ask(CHUNKED + b"1\r\na\r\n" * 30_000 + b"0\r\n\r\n") == (200, "30000")


BEARER = b"Authorization: Bearer " + SECRET
BAD = {
    "a key from Windows": (get(headers=BEARER + b"\r\r\n"), 400, "carriage return"),
    "a key and a line feed": (get(headers=BEARER + b"\n\r\n"), 400, "line break"),
    "a key and a control character": (get(headers=BEARER + b"\x1a\r\n"), 400, "control"),
    "a key and no name": (get(headers=SECRET + b"\r\n"), 400, "not valid HTTP"),
    "a key for a method": (SECRET + b" / HTTP/1.1\r\n\r\n", 400, "not valid HTTP"),
    "a key for a path": (get(SECRET), 400, "not valid HTTP"),
    "a key for a length": (get(headers=b"Content-Length: " + SECRET + b"\r\n"), 400, "not valid"),
    "a key for a chunk": (CHUNKED + SECRET + b"\r\n", 400, "not valid HTTP"),
    "two hosts": (get(headers=b"Host: " + SECRET + b"\r\n"), 400, "repeated"),
    "no host": (b"GET / HTTP/1.1\r\n\r\n", 400, "Host header is missing"),
    "TLS": (b"\x16\x03\x01" + SECRET, 400, "not https"),
    "an expectation": (post(b"", b"Expect: \xff" + SECRET + b"\r\n"), 417, "100-continue"),
    "a long line": (get(headers=BEARER * 300 + b"\r\n"), 431, "8,190 bytes"),
    "many lines": (get(headers=b"X: a\r\n" * 130), 431, "128 lines"),
    "a byte too many": (get(headers=padding(MAX_HEADERS - len(GET) + 1)), 431, "64 KiB"),
    "too many, unfinished": (UNFINISHED + padding(MAX_HEADERS), 431, "64 KiB"),
}


@pytest.mark.parametrize("name", BAD)
@on_uvloop
async def test_a_bad_request_is_told_the_cause_which_is_logged_once(site, name, caplog):
    request, status, cause = BAD[name]
    await site.start()
    with capture_logs() as lines:
        for _ in range(3):
            client = await site.client()
            answer = await client.ask(request)
            assert (answer[0], cause in answer[1], await client.rest()) == (status, True, b"")
    assert [line["cause"] for line in lines] == [answer[1].strip()]
    assert SECRET.decode() not in f"{answer}{lines}"
    assert not (site.handled or caplog.records)


@pytest.mark.parametrize(
    "rest", [SECRET + b"\r\n", b"0\r\n" + padding(2000)], ids=["a chunk", "trailers"]
)
@on_uvloop
async def test_a_body_that_goes_wrong_ends_at_once_and_is_not_logged(
    site, rest, caplog, monkeypatch
):
    monkeypatch.setattr(server_protocol, "MAX_HEADERS", 1000)
    await site.start()
    client = await site.client(CHUNKED + b"1\r\na\r\n")
    await eventually(lambda: site.handled)
    client.writer.write(rest)
    assert (await client.rest()).endswith(b"broken")
    assert await (await site.client()).ask(post(SECRET, GZIP)) == (400, "broken")
    assert not caplog.records


@on_uvloop
async def test_a_handler_that_keeps_failing_is_logged_once(site, caplog):
    await site.start()
    for _ in range(3):
        status, text = await (await site.client()).ask(get(b"/fail", BEARER + b"\r\n"))
        assert (status, SECRET.decode() in text) == (500, False)
    assert len(caplog.records) == 1


@on_uvloop
async def test_a_refused_client_gets_one_answer_and_its_body_is_not_inflated(site, monkeypatch):
    inflated, feed = [], server_protocol.StreamReader.feed_data
    monkeypatch.setattr(
        server_protocol.StreamReader,
        "feed_data",
        lambda body, data, *rest: inflated.append(len(data)) or feed(body, data, *rest),
    )
    await site.start(lingering_time=0.05)
    bomb = post(gzip.compress(bytes(20 << 20)), GZIP, b"/refuse")
    for requests in (get(b"/refuse") + GET, bomb + GET):
        assert (await (await site.client(requests)).rest()).count(b"HTTP/1.1 ") == 1
    assert 0 < sum(inflated) < 1 << 20


@on_uvloop
async def test_pipelined_requests_are_answered_in_order_unless_they_pile_up(site, monkeypatch):
    await site.start()
    client = await site.client(b"".join(post(bytes(n)) for n in range(100)))
    assert [await client.ask(b"") for _ in range(100)] == [(200, str(n)) for n in range(100)]

    monkeypatch.setattr(server_protocol, "MAX_HEADERS", 1000)
    for pile in (
        GET * 50,
        post(bytes(2000)),
        post(gzip.compress(b"a"), GZIP),
        UNFINISHED + padding(2000),
    ):
        answers = await (await site.client(GET + pile)).rest()
        assert (answers.count(b"HTTP/1.1 200"), b"Connection: close" in answers) == (1, True)
