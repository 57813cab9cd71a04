import asyncio
import socket
import ssl
from contextlib import ExitStack

import aiohttp
import pytest
import trustme
import uvloop
from aiohttp import web

from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError

ANY_PORT = Address("127.0.0.1", 0)
GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


def recording(schemes):
    async def handle(request):
        schemes.append(request.scheme)
        return web.Response()

    app = web.Application()
    app.router.add_get("/", handle)
    return app


def connect(clients, address):
    return clients.enter_context(socket.create_connection((address.host, address.port)))


def test_a_crowd_of_clients_gets_in_within_a_few_turns_of_the_loop():
    async def served_after_turns(turns):
        served = []
        async with serving(recording(served), ANY_PORT, "test") as address:
            with ExitStack() as clients:
                for _ in range(100):
                    connect(clients, address).sendall(GET)
                for _ in range(turns):
                    await asyncio.sleep(0)
                return len(served)

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        assert runner.run(served_after_turns(50)) == 100


@pytest.mark.parametrize("loop", [uvloop.new_event_loop, asyncio.SelectorEventLoop])
def test_with_tls_none_of_a_crowd_is_served_without_it_or_holds_up_the_exit(loop):
    authority, served = trustme.CA(), []
    tls, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert(ANY_PORT.host).configure_cert(tls)
    authority.configure_trust(trusting)

    async def visit(clients):
        async with (
            asyncio.timeout(50),  # a handshake is given up after 60 s
            serving(recording(served), ANY_PORT, "test", tls) as address,
            aiohttp.ClientSession(f"https://{address}") as session,
        ):
            for _ in range(10):
                connect(clients, address).sendall(GET)
                connect(clients, address)  # and says nothing
            await asyncio.gather(*(session.get("/", ssl=trusting) for _ in range(10)))

    with asyncio.Runner(loop_factory=loop) as runner, ExitStack() as clients:
        runner.run(visit(clients))
    assert served == ["https"] * 10


async def test_an_address_in_use_is_named():
    async with serving(web.Application(), ANY_PORT, "first") as address:
        with pytest.raises(UserError, match=f"cannot serve second on {address}"):
            async with serving(web.Application(), address, "second"):
                pass
