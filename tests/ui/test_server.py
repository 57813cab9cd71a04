import asyncio
import re

import aiohttp
import pytest

from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError
from gpupoold.ui.frame import Frame
from gpupoold.ui.latest import Latest
from gpupoold.ui.server import page_app


@pytest.fixture
def latest():
    return Latest("https://cluster", "ours")


@pytest.fixture
async def ask(latest):
    async def explain(kind, name):
        raise UserError(f"{kind} {name!r} not found")

    async with (
        serving(page_app(latest, explain), Address("127.0.0.1", 0), "the page") as address,
        aiohttp.ClientSession(f"http://{address}") as session,
    ):

        async def ask(path, method="GET", **headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            response = await session.request(method, path, headers=headers)
            await response.read()
            return response

        yield ask


async def test_only_a_loopback_name_is_answered(ask):
    own = ["localhost", "LOCALHOST:9", "127.0.0.1:8090", "127.8.0.1", "[::1]:8090"]
    others = ["", "site.example", "127.0.0.1.site.example:8090", "localhost.site.example", "[]"]
    others += ["site.example:1@localhost", "localhost:1@site.example", "0.0.0.0:8090", "[::1"]

    for path in ("/", "/state"):
        assert [host for host in own + others if (await ask(path, Host=host)).ok] == own


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},  # another port of this machine
        {"Origin": "https://site.example"},
        {"Origin": "null"},
    ],
)
async def test_another_site_may_link_to_the_page_and_gets_nothing_else(ask, headers):
    paths = "/", "/state", "/explain?kind=node&name=a", "/main.js"

    answers = [await ask(path, **headers) for path in paths]

    assert [each.status for each in answers] == [200, 403, 403, 403]
    for each in answers:
        assert "frame-ancestors 'none'" in each.headers["Content-Security-Policy"]
        assert each.headers["Cross-Origin-Resource-Policy"] == "same-origin"
        assert "Access-Control-Allow-Origin" not in each.headers


async def test_a_bad_request_is_refused(ask, latest):
    assert (await ask("/explain?kind=node&name=a")).status == 503
    latest.replace(Frame({}, []))
    refused = {
        ("/state", "POST"): 405,
        ("/state", "OPTIONS"): 405,
        ("/state?page=-1", "GET"): 400,
        (f"/state?page={'9' * 5000}", "GET"): 400,
        (f"/state?search={'a' * 257}", "GET"): 400,
        ("/explain", "GET"): 404,
        ("/%2e%2e/server.py", "GET"): 404,
    }

    assert {request: (await ask(*request)).status for request in refused} == refused


async def test_the_page_names_only_files_that_are_served_with_it(ask):
    seen, named = set(), {""}
    while named - seen:
        seen.add(name := (named - seen).pop())
        response = await ask(f"/{name}")
        assert response.ok, name
        named.update(re.findall(r'(?:src="|href="|from "\./)([^"#]+)', await response.text()))

    assert {"page.css", "main.js", "dom.js"} < seen


async def test_a_browser_that_has_the_newest_frame_waits_and_an_old_frame_is_kept(ask, latest):
    latest.replace(Frame({"time": 1}, []))
    waiting = asyncio.create_task(ask(f"/state?after={latest.version}"))
    behind = await (await ask("/state?after=0")).json()
    assert behind["live"] and not waiting.done()

    latest.mark_old("cannot reach it")

    state = await (await waiting).json()
    assert (state["live"], state["problem"]) == (False, "cannot reach it")
    assert state["cluster"]["time"] == 1
