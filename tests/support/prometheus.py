"""A real Prometheus, which is given a past through remote write."""

import struct
import time
from contextlib import asynccontextmanager

import aiohttp

from gpupoold.history.prometheus import Prometheus
from gpupoold.sandbox.binaries import fetched
from gpupoold.sandbox.control_plane import LOOPBACK, Server
from gpupoold.sandbox.processes import ProcessGroup

MINUTE, HOUR, DAY = 60, 3600, 86400
T0 = int(time.time()) // HOUR * HOUR - DAY  # the tests' times count from here
INTERVAL = 30

_STALE = struct.pack("<Q", 0x7FF0000000000002)  # what a scrape stores for a series that has gone


class Store:
    def __init__(self, url):
        self.url = url
        self._series = {}

    def add(self, name, start, end, value=1, **labels):
        """As if it had been scraped from `start` until `end`. `value` may be a function of time."""
        samples = self._series.setdefault(tuple(sorted({"__name__": name, **labels}.items())), {})
        for at in range(start, end, INTERVAL):
            samples[at] = struct.pack("<d", value(at) if callable(value) else value)
        samples.setdefault(end, _STALE)

    def lose(self, start, end):
        """As if every scrape had failed meanwhile."""
        for samples in self._series.values():
            samples |= {at: _STALE for at in samples if start <= at < end}

    async def write(self):
        request = b"".join(_field(1, _series(*each)) for each in self._series.items())
        self._series = {}
        # Snappy, with all of it in one literal.
        body = _varint(len(request)) + b"\xfc" + struct.pack("<I", len(request) - 1) + request
        async with aiohttp.request("POST", f"{self.url}/api/v1/write", data=body) as response:
            assert response.ok, await response.text()

    @asynccontextmanager
    async def client(self, selector=None):
        if self._series:
            await self.write()
        async with Prometheus(self.url, selector=selector) as prometheus:
            yield prometheus


def _series(labels, samples):
    pairs = (_field(1, name.encode()) + _field(2, value.encode()) for name, value in labels)
    points = (b"\x09" + samples[at] + b"\x10" + _varint((T0 + at) * 1000) for at in sorted(samples))
    return b"".join([*(_field(1, each) for each in pairs), *(_field(2, each) for each in points)])


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number):
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])


@asynccontextmanager
async def running_prometheus(prefix="", **more):
    program = await fetched("prometheus-2", ["prometheus >=2.33,<3"]) / "prometheus"
    group = ProcessGroup()
    try:
        address = f"{LOOPBACK}:{group.reserve_port(LOOPBACK)}"
        url = f"http://{address}{prefix}"
        (group.folder / "empty.yaml").touch()
        flags = {
            "config.file": group.folder / "empty.yaml",
            "storage.tsdb.path": group.folder / "data",
            "storage.tsdb.min-block-duration": "100d",  # it takes samples of half that age
            "storage.tsdb.max-block-duration": "100d",
            "storage.tsdb.retention.time": "1y",
            "web.listen-address": address,
            "web.external-url": url,
            **more,
        }
        server = Server(group, program, flags, f"{url}/-/ready")
        server.command.append("--web.enable-remote-write-receiver")
        await server.start()
        yield Store(url)
    finally:
        group.close()
