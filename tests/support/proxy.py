"""Stands between a client and the sandbox's API server, and misbehaves when told to."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager, suppress

import aiohttp
import attrs
from aiohttp import web


@attrs.frozen
class Call:
    method: str
    path: str
    query: dict
    token: str = attrs.field(repr=False)
    body: bytes = attrs.field(repr=False)

    @property
    def is_watch(self):
        return "watch" in self.query


@attrs.define
class Rule:
    matches: object
    fault: object
    times: float
    hits: int = 0


class Exchange:
    """One request. A fault is an async function that takes this and returns the response."""

    def __init__(self, proxy, request):
        self._proxy = proxy
        self.request = request
        self.query = dict(request.query)

    @asynccontextmanager
    async def upstream(self):
        request = self.request
        kept = ("Authorization", "Content-Type", "Accept", "User-Agent")
        async with self._proxy.session.request(
            request.method,
            self._proxy.plane.url + request.path,
            params=self.query,
            headers={name: request.headers[name] for name in kept if name in request.headers},
            data=await request.read() or None,
        ) as response:
            yield response

    async def forward(self, edit=None):
        """`edit` is an async generator from the reply's lines to the chunks to send."""
        with suppress(aiohttp.ClientError, ConnectionError):
            async with self.upstream() as reply:
                kept = {
                    k: v for k, v in reply.headers.items() if k in ("Content-Type", "Retry-After")
                }
                response = web.StreamResponse(status=reply.status, headers=kept)
                await response.prepare(self.request)
                async for chunk in edit(reply.content) if edit else reply.content.iter_any():
                    await response.write(chunk)
                return response
        return self.hang_up()

    def hang_up(self):
        if self.request.transport:
            self.request.transport.close()
        return web.Response()


def refuse(status, retry_after=None):
    async def fault(_):
        headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
        body = {"kind": "Status", "code": status, "message": "refused by the proxy"}
        return web.json_response(body, status=status, headers=headers)

    return fault


def answer(body, status=200):
    async def fault(_):
        return web.Response(body=body, status=status)

    return fault


def watch_error(code):
    """How a watch fails: with an event inside a 200."""
    event = {"type": "ERROR", "object": {"kind": "Status", "code": code, "message": "expired"}}
    return answer(json.dumps(event).encode() + b"\n")


def hold(until):
    """Passes the request on once the asyncio.Event is set."""

    async def fault(exchange):
        await until.wait()
        return await exchange.forward()

    return fault


async def hang_up(exchange):
    return exchange.hang_up()


async def lose_reply(exchange):
    """The server does what was asked, and the client never hears."""
    async with exchange.upstream() as reply:
        await reply.read()
    return exchange.hang_up()


async def go_silent(exchange):
    """Sends the headers, and then neither a byte nor a close."""

    async def nothing(_):
        yield b""
        await asyncio.Event().wait()

    return await exchange.forward(nothing)


async def cut_line(exchange):
    """Ends the reply in the middle of its first line that is not a bookmark."""

    async def half(lines):
        async for line in lines:
            if b'"BOOKMARK"' not in line:
                yield line[: len(line) // 2]
                return

    return await exchange.forward(half)


class Proxy:
    """`async with Proxy(cluster.plane) as proxy`, then connect with `proxy.kubeconfig(token)`."""

    def __init__(self, plane):
        self.plane = plane
        self.calls = []
        self.rules = []
        self._open = {}

    async def __aenter__(self):
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=False, limit=0), timeout=aiohttp.ClientTimeout()
        )
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(self.plane.ca_file, self.plane.ca_file.with_suffix(".key"))
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.url = f"https://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        self.cut()
        await self._runner.cleanup()
        await self.session.close()

    def kubeconfig(self, token=""):
        """The administrator's, unless given a token. Calling it again rewrites the same file."""
        token = token or self.plane.tokens["admin"]
        return self.plane.kubeconfig_for("proxied", token, server=self.url)

    def inject(self, fault, when=lambda call: True, times=1):
        """The next `times` calls that match meet the fault; math.inf lasts until `heal`."""
        self.rules.append(rule := Rule(when, fault, times))
        return rule

    def heal(self):
        self.rules.clear()

    def cut(self, when=lambda call: True):
        """Breaks the connections of calls in progress, which are mostly watches."""
        for exchange, call in list(self._open.items()):
            if when(call):
                exchange.hang_up()

    async def _handle(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        call = Call(request.method, request.path, dict(request.query), token, await request.read())
        self.calls.append(call)
        exchange = Exchange(self, request)
        self._open[exchange] = call
        try:
            for rule in self.rules:
                if rule.hits < rule.times and rule.matches(call):
                    rule.hits += 1
                    return await rule.fault(exchange)
            return await exchange.forward()
        finally:
            del self._open[exchange]
