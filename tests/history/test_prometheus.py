"""What stands before a Prometheus, and what stands in its place."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from gpupoold.history import prometheus as module
from gpupoold.history.prometheus import Overloaded, Prometheus
from gpupoold.history.runs import Reader, by
from gpupoold.settings.errors import UserError

SECRET = "s3cret"


def matrix(values, **more):
    data = {"resultType": "matrix", "result": [{"metric": {"a": "b"}, "values": values}]}
    return web.json_response({"status": "success", "data": data, **more})


@asynccontextmanager
async def serving(answer, tls=None):
    """Yields its URL, and the requests that it has had."""
    seen = []

    async def handle(request):
        seen.append(request)
        reply = answer()
        return reply if isinstance(reply, web.Response) else await reply

    app = web.Application()
    app.router.add_get("/{path:.*}", handle)
    server = Server(app)
    await server.start_server(ssl=tls)
    try:
        yield str(server.make_url("")), seen
    finally:
        await server.close()


async def read(*arguments):
    async with Prometheus(*arguments) as prometheus:
        return list(await prometheus.read("up", 0, 60, 60))


async def test_a_token_goes_only_to_a_server_that_the_ca_vouches_for(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    (token := tmp_path / "token").write_text(f"\ufeff{SECRET}\r\n")
    values = [[0, "1.5"], [30, "NaN"], [60, "+Inf"]]
    async with serving(lambda: matrix(values), tls) as (url, seen):
        with pytest.raises(UserError, match="the certificate is not trusted"):
            await read(url, token)
        assert await read(f"{url}/prefix/", token, ca) == [({"a": "b"}, [(0, 1.5)])]
    assert [(each.path, each.headers["Authorization"]) for each in seen] == [
        ("/prefix/api/v1/query_range", f"Bearer {SECRET}")
    ]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"status": 401, "text": f'{{"error": "{SECRET}"}}'}, "401 Unauthorized: check --prom"),
        ({"status": 403}, "403 Forbidden: check --prometheus-token-file"),
        ({"status": 404}, "without /api/v1"),
        ({"status": 302, "headers": {"Location": "/login"}}, "redirects are not followed"),
        ({"text": "<html>Sign in</html>"}, "may be a login page"),
        ({"text": '{"status": "ok"}'}, "is not Prometheus'"),
        ({"body": b'{"status": "\xff"}'}, "is not Prometheus'"),
        ({"status": 502, "text": "<html>"}, "HTTP 502 Bad Gateway$"),
        ({"status": 400, "text": '{"error": "a\\n\\u001b[2J"}'}, r"400 Bad Request: a  \[2J$"),
    ],
)
async def test_a_wrong_reply_is_one_line_without_the_password(reply, cause):
    async with serving(lambda: web.Response(**reply)) as (url, seen):
        with pytest.raises(UserError, match=cause) as raised:
            await read(url.replace("//", f"//me:{SECRET}%2F@"))
    assert str(raised.value).startswith(url) and SECRET not in str(raised.value)
    assert [each.headers["Authorization"] for each in seen] == ["Basic bWU6czNjcmV0Lw=="]


async def test_a_server_that_is_gone_is_named():
    async with serving(web.Response) as (url, _):
        pass
    with pytest.raises(UserError, match=f"{url}: cannot connect"):
        await read(url)


async def test_a_slow_or_a_large_reply_asks_for_a_smaller_piece(monkeypatch):
    monkeypatch.setattr(module, "MAX_REPLY_BYTES", 100)
    async with serving(lambda: matrix([[0, "1"]] * 100)) as (url, _):
        with pytest.raises(Overloaded, match="larger than"):
            await read(url)
    monkeypatch.setattr(module, "TIMEOUT", 0.05)
    async with serving(asyncio.Event().wait) as (url, _):
        with pytest.raises(Overloaded, match="no reply within"):
            await read(url)


async def test_halving_has_an_end():
    async with serving(lambda: web.Response(status=503)) as (url, seen), Prometheus(url) as server:
        with pytest.raises(UserError, match="503"):
            await Reader(server, 0, 86400, print, 1).runs("up", by())
    assert [int(each.query["end"]) // 60 + 1 for each in seen] == [360, 180, 90, 45, 22, 11]


async def test_warnings_are_kept():
    answer = lambda: matrix([], warnings=["a store\nis down"])  # noqa: E731
    async with serving(answer) as (url, _), Prometheus(url) as server:
        await server.read("up", 0, 0, 60)
    assert server.warnings == {"a store is down"}


@pytest.mark.parametrize(
    ("url", "arguments", "cause"),
    [
        ("localhost:9090", {}, "must be a URL such as"),
        (f"http://me:{SECRET}@", {}, "must be a URL such as"),
        (f"http://me:1/{SECRET}@localhost", {}, "must be percent-encoded"),
        (f"http://localhost/graph?token={SECRET}", {}, "no query"),
        ("http://a%3Ab:c@localhost", {}, "no colon"),
        (f"http://me:{SECRET}@localhost", {"token_file": ...}, "not both"),
        ("http://localhost", {"token_file": ...}, "must hold one token"),
        ("http://localhost", {"ca_file": ...}, "holds no PEM certificate"),
        ("http://localhost", {"selector": "cluster=a"}, "label matchers such as"),
        ("http://localhost", {"selector": 'a="b"} or up{a="b"'}, "label matchers such as"),
    ],
)
def test_wrong_flags_are_refused_before_any_request(tmp_path, url, arguments, cause):
    (path := tmp_path / "file").write_text(f"Bearer {SECRET}")
    with pytest.raises(UserError, match=cause) as raised:
        Prometheus(url, **{key: path if it is ... else it for key, it in arguments.items()})
    assert SECRET not in str(raised.value)
