"""A small run of the connections benchmark, which also holds the real commands to their limits."""

import math
from contextlib import ExitStack

import pytest

from benchmarks.connections import KEY, SERVERS, measure, prepare, running, unfinished

PATIENCE = 60


@pytest.mark.parametrize("server", SERVERS)
async def test_a_daemon_serves_beside_a_crowd_and_logs_no_key(cluster, server):
    if server == "gateway":
        await prepare(cluster)
    async with running(server, cluster, descriptors=256) as target:
        for data in (None, unfinished(1)):
            assert all(map(math.isfinite, await measure(target, 300, data, PATIENCE)))
        assert math.isnan(await target.answer_time(target.url / "nowhere", None, PATIENCE))

        request = f"GET / HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\r\n\r\n".encode()
        with ExitStack() as connections:
            answer = (await (await target.connect(request, connections)).read()).decode()
        said = answer + target.daemon.output
        assert said.count("saved on Windows") == 2 and KEY not in said
        assert "closing idle connections" in said and "cannot accept" not in said
