"""One exchange, against a socket that answers with whatever bytes the test gives it."""

import asyncio
import ssl
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import attrs
import pytest
import trustme
from yarl import URL

from gpupoold.api.sync import MAX_REPLY_BYTES, Report
from gpupoold.controller.remote.client import SyncClient, SyncFailed

REPORT = Report("here", ())
PATIENCE = 60


def http(status, body=b"", *headers):
    head = [f"HTTP/1.1 {status}", *(headers or [f"Content-Length: {len(body)}"])]
    return "\r\n".join(head).encode() + b"\r\n\r\n" + body


@pytest.fixture
async def serve(tmp_path):
    async def start(answer, tls=None):
        async def handle(reader, writer):
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                heard.append((await reader.readuntil(b"}")).decode())
                if answer is None:
                    await reader.read()
                else:
                    writer.write(answer)
                    await writer.drain()
            writer.close()

        heard = []
        server = await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls)
        stack.callback(server.close)
        port = server.sockets[0].getsockname()[1]
        (token := tmp_path / "token").write_text("first-token\n")
        plane = SyncClient(URL(f"http{'s' if tls else ''}://127.0.0.1:{port}/base/"), token)
        return SimpleNamespace(plane=plane, heard=heard, server=server)

    async with AsyncExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (http("500 Oops", b'{"workloads": []}'), "HTTP 500 Internal Server Error"),
        (http("502 secret words", b"<html>"), "HTTP 502 Bad Gateway"),
        (http("599 ?"), "HTTP 599"),
        (http("401 No"), "HTTP 401 Unauthorized: check the token"),
        (http("204 Empty"), "HTTP 204 No Content"),
        (http("307 Go", b"", "Location: /x", "Content-Length: 0"), "HTTP 307 Temporary Redirect"),
        (http("200 OK", b'{"workloads": []}', "Content-Length: 99"), "the reply was cut short"),
        (http("200 OK", b"2\r\n{}\r\n", "Transfer-Encoding: chunked"), "the reply was cut short"),
        (http("200 OK", b" " * (MAX_REPLY_BYTES + 1)), "the reply is too large (over 1 MiB)"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "the reply is not HTTP"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 9 + http("200 OK", b"{}"), "the connection broke"),
        (b"", "the connection broke"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_each_failure_has_its_cause_in_our_own_words(serve, answer, cause):
    far = await serve(answer)
    with pytest.raises(SyncFailed) as failure:
        await far.plane.exchange(REPORT, PATIENCE)
    assert (str(failure.value), len(far.heard)) == (cause, 1)


async def test_interim_replies_and_cookies_are_ignored(serve, caplog):
    reply = http("200 OK", b"{}", "Content-Length: 2", "Set-Cookie: a,secret=1")
    far = await serve(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\n" + reply)
    named = attrs.evolve(far.plane, url=far.plane.url.with_host("localhost"))
    assert (await named.exchange(REPORT, PATIENCE), caplog.text) == (b"{}", "")


async def test_a_hang_times_out_and_a_closed_port_is_named(serve):
    far = await serve(None)
    with pytest.raises(SyncFailed, match=r"^no reply within 0\.2s$"):
        await far.plane.exchange(REPORT, 0.2)
    far.server.close()
    with pytest.raises(SyncFailed, match=r"^cannot connect: "):
        await far.plane.exchange(REPORT, PATIENCE)


async def test_a_host_name_that_cannot_be_looked_up_fails_only_the_sync(serve, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    far = await serve(None)
    odd = attrs.evolve(far.plane, url=URL(f"https://{'a' * 64}.localhost"))
    with pytest.raises(SyncFailed, match="URL is not valid"):
        await odd.exchange(REPORT, PATIENCE)


async def test_the_token_is_read_again_however_it_was_saved_and_is_never_quoted(serve):
    far = await serve(http("200 OK", b"{}"))
    assert await far.plane.exchange(REPORT, PATIENCE) == b"{}"
    far.plane.token_file.write_text("second-token\r\n", encoding="utf-16")
    await far.plane.exchange(REPORT, PATIENCE)
    first, second = far.heard
    assert first.startswith("POST /base/v1/sync ")
    assert "\r\nAuthorization: Bearer first-token\r\n" in first
    assert "\r\nAuthorization: Bearer second-token\r\n" in second

    far.plane.token_file.write_text("secret\nX-Injected: 1")
    with pytest.raises(SyncFailed, match=r"token must hold one token, in ASCII with no spaces$"):
        await far.plane.exchange(REPORT, PATIENCE)
    far.plane.token_file.unlink()
    with pytest.raises(SyncFailed, match="cannot be read"):
        await far.plane.exchange(REPORT, PATIENCE)


async def test_a_private_ca_is_trusted_only_once_it_is_named(serve, tmp_path):
    ca, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    far = await serve(http("200 OK", b"{}"), tls)
    with pytest.raises(SyncFailed, match="the certificate is not trusted"):
        await far.plane.exchange(REPORT, PATIENCE)
    assert not far.heard
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    trusting = attrs.evolve(far.plane, ca_file=tmp_path / "ca.pem")
    assert await trusting.exchange(REPORT, PATIENCE) == b"{}"
