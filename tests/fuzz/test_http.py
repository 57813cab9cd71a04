"""Raw bytes to our server and to our client, the Authorization header, and an engine's metrics."""

import asyncio
import base64
import gzip
import json
import logging
import math
import re
import tempfile
from contextlib import suppress
from itertools import pairwise
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace

import jwt
import uvloop
from cryptography.hazmat.primitives.asymmetric import ed25519
from hypothesis import example, given
from hypothesis import strategies as st
from structlog.testing import capture_logs
from yarl import URL

from gpupoold.api.sync import Report
from gpupoold.controller.load import scrape
from gpupoold.controller.remote.client import SyncClient, SyncFailed
from gpupoold.engines.gauges import read_load
from gpupoold.engines.vllm import VLLM
from gpupoold.gateway.auth.authenticator import Authenticator
from gpupoold.gateway.auth.keys import ClientKeys
from gpupoold.gateway.auth.oidc import Provider
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.settings import Oidc
from gpupoold.hub.config import read_config
from gpupoold.hub.fleet import Fleet
from gpupoold.hub.server import SyncServer
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from gpupoold.settings.overlay import load_overlay
from gpupoold.telemetry.metrics import Metrics
from tests.support.fuzz import damaged, edited

SECRET = "s3cret-s3cret-s3cret"
with tempfile.TemporaryDirectory() as folder, capture_logs():
    Path(folder, ".keys").write_text(f"team:{SECRET}")
    hub = {"clusters": {"a": {"tokens": [SECRET]}}, "workloads": {}}
    Path(folder, "hub.yaml").write_text(json.dumps({"hub": hub}))
    KEYS, CONFIG = ClientKeys(Path(folder, ".keys")), read_config(load_overlay(Path(folder)))


def framed(head, body):
    """One message in each way of delimiting a body."""
    return [
        head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body),
        head
        + b"Transfer-Encoding: chunked\r\n\r\n%x;a=b\r\n%b\r\n0\r\nA: b\r\n\r\n"
        % (len(body), body),
        head
        + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b"
        % (len(packed := gzip.compress(body, mtime=0)), packed),
    ]


HEAD = f"POST /v1/sync HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {SECRET}\r\n".encode()
REPORT = json.dumps({"cluster": "a", "pools": [], "new": SECRET}).encode()
SYNCS = framed(HEAD, REPORT)
REQUESTS = [
    *SYNCS,
    SYNCS[0] + SYNCS[1],
    framed(HEAD + b"Expect: 100-continue\r\n", REPORT)[0],
    framed(HEAD + b"Connection: upgrade\r\nUpgrade: websocket\r\n", REPORT)[0],
    f"GET http://a:{SECRET}@[::1]:80/%ff?key={SECRET} HTTP/1.0\r\n\r\n".encode(),
    b"CONNECT a:1 HTTP/1.1\r\nHost: x\r\n\r\nOPTIONS * HTTP/1.1\r\nHost: x\r\n\r\n",
]
PAGE = b'# TYPE a\nvllm:num_requests_running{a="b} 1"} 2.0\nvllm:num_requests_waiting 1e+01 17\n'
REPLIES = [
    *framed(f"HTTP/1.1 200 {SECRET}\r\nSet-Cookie: a={SECRET}\r\n".encode(), PAGE),
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\n" + PAGE,
    b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n" + PAGE,
]
cuts = st.lists(st.integers(0, 250), max_size=3)


def run(coroutine):
    """On the daemons' event loop. No library may have had anything to log."""
    records = BufferingHandler(1000)
    logging.getLogger().addHandler(records)
    try:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner, capture_logs() as lines:
            runner.run(asyncio.wait_for(coroutine, 60))
    finally:
        logging.getLogger().removeHandler(records)
    assert [(each.getMessage(), each.exc_info) for each in records.buffer] == []
    assert "s3cret" not in str(lines)


async def send(writer, data, cuts):
    for start, end in pairwise([0, *sorted(cuts), None]):
        if not writer.is_closing():
            writer.write(data[start:end])
        for _ in range(5):  # turns of the loop, in which the other side reads this part alone
            await asyncio.sleep(0)


@given(edited(REQUESTS), cuts)
def test_no_bytes_get_a_500_or_a_quote_from_a_server_or_stop_it(request, cuts):
    async def ask(address, data, cuts=()):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        try:
            await send(writer, data, cuts)
            if not writer.is_closing():
                writer.write_eof()
            return await reader.read()
        except OSError:
            return b""
        finally:
            writer.transport.abort()

    async def main():
        app, anywhere = SyncServer(Fleet(CONFIG), Metrics()).app, Address("127.0.0.1", 0)
        async with serving(app, anywhere, "sync", shutdown_timeout=0.01) as address:
            answer = await ask(address, request, cuts)
            assert b"s3cret" not in answer and not re.search(rb"HTTP/1\.\d 5", answer)
            reader, writer = await asyncio.open_connection(address.host, address.port)
            writer.write(SYNCS[0])
            assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
            writer.transport.abort()

    run(main())


@example(REPLIES[1].replace(b"\r\n0\r\n", b"\r\nno size"), [REPLIES[1].index(b"\r\n0\r\n")])
@given(edited(REPLIES), cuts)
def test_no_bytes_from_a_hub_or_an_engine_fail_the_operator_or_are_quoted(reply, cuts):
    async def handle(reader, writer):
        with suppress(asyncio.CancelledError):  # if the client has finished first
            await reader.readuntil(b"\r\n\r\n")
            await send(writer, reply, cuts)
        writer.close()

    async def main(token):
        async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
            address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            borrower = SimpleNamespace(workload="a", address=address, traits=VLLM.traits)
            (load,) = (await scrape([borrower]))["a"]
            assert load is None or 0 <= load < math.inf
            try:
                await SyncClient(URL(f"http://{address}"), token).exchange(Report("a", ()), 60)
            except SyncFailed as failure:
                assert "s3cret" not in str(failure) and len(str(failure)) < 100

    with tempfile.TemporaryDirectory() as folder:
        (token := Path(folder, "token")).write_text(SECRET)
        run(main(token))


@given(edited([PAGE]))
def test_a_page_of_metrics_gives_no_load_or_one_that_misses_no_request(page):
    load = read_load(page + b"\nvllm:num_requests_waiting 3\n", VLLM.load_gauges)
    assert load is None or 3 <= load < math.inf


SIGNER, EDDSA = (
    ed25519.Ed25519PrivateKey.from_private_bytes(bytes(32)),
    jwt.get_algorithm_by_name("EdDSA"),
)
ISSUER = Oidc("https://id.invalid", "us")
PARTS = [
    {"alg": "EdDSA", "kid": "k", "typ": "JWT"},
    {"iss": ISSUER.issuer, "aud": ["us"], "exp": 2**40, "nbf": 1, "iat": 1, "sub": SECRET},
]


class KnownProvider(Provider):
    """Has its key already, and so asks nobody."""

    async def _get(self, url):
        key = EDDSA.to_jwk(SIGNER.public_key(), as_dict=True) | {"kid": "k"}
        return {"issuer": ISSUER.issuer, "jwks_uri": ISSUER.issuer, "keys": [key]}


def signed(parts):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    text = b".".join(encode(json.dumps(part).encode()) for part in parts)
    return b"Bearer %b.%b" % (text, encode(SIGNER.sign(text)))


CRITICAL = [PARTS[0] | {"crit": [SECRET], "b64": False}, PARTS[1]]
HEADERS = [f"Bearer {SECRET}".encode(), signed(PARTS)]


@given(edited(HEADERS) | damaged([PARTS, CRITICAL]).map(signed))
def test_an_authorization_header_names_its_owner_or_is_refused_unquoted(header):
    text = header.decode(errors="surrogateescape")  # as aiohttp does

    async def main():
        gate = Authenticator(KEYS, KnownProvider(ISSUER, None))
        try:
            name = (await gate.identify({"Authorization": text})).name
        except RequestError as error:
            assert error.status == 401 and "s3cret" not in error.message
            assert header not in HEADERS
        else:
            assert name == ("team" if text.split()[1:] == [SECRET] else "oidc")
        assert CONFIG.cluster_of(text[7:]) == ("a" if text[7:] == SECRET else None)

    run(main())
