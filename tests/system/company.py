"""A company's own servers: a registry and a proxy. Both ask for a password."""

import asyncio
import base64
import json
import ssl
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from tests.system import node

USER, PASSWORD = "gpupoold", "a-password-for-the-system-tests"
CREDENTIALS = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
_BLOBS = Path("/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256")


@asynccontextmanager
async def registry(copies):
    """Yields its host. Each `REPOSITORY:TAG` under `mirror/` is a copy of an image on the node."""
    digests = node.image_digests()

    async def serve(request):
        if request.headers.get("Authorization") != f"Basic {CREDENTIALS}":
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": 'Basic realm="mirror"'})
        repository, kind, digest = request.match_info.values()
        if not digest.startswith("sha256:"):
            digest = digests[copies[f"{repository}:{digest}"]]
        body = (_BLOBS / digest.removeprefix("sha256:")).read_bytes()
        headers = {"Docker-Content-Digest": digest}
        if kind == "manifests":
            headers["Content-Type"] = json.loads(body)["mediaType"]
        return web.Response(body=body, headers=headers)

    app = web.Application()
    app.router.add_get("/v2/mirror/{repository:.+}/{kind:manifests|blobs}/{reference}", serve)
    async with serving(app, Address("127.0.0.1", 0), "registry") as address:
        yield f"localhost:{address.port}"  # which containerd calls without TLS


@asynccontextmanager
async def proxy(authority, host, page):
    """Yields its URL and the requests that it got. It forwards nothing, and answers for `host`."""
    tls, requests = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    authority.issue_cert(host).configure_cert(tls)

    async def serve(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        requests.append(head.partition(" HTTP/")[0])
        if requests[-1] == f"CONNECT {host}:443" and CREDENTIALS in head:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await writer.start_tls(tls)
            await reader.readuntil(b"\r\n\r\n")
            writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(page)}\r\n\r\n{page}".encode())
        writer.close()

    async with await asyncio.start_server(serve, node.ADDRESS, 0) as server:
        port = server.sockets[0].getsockname()[1]
        yield f"http://{USER}:{PASSWORD}@{node.ADDRESS}:{port}", requests
