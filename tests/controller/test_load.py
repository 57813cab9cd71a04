import socket
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpupoold.controller.load import Autoscaler
from gpupoold.policy.lending.autoscale import STABILITY
from tests.support.workloads import resolved


def gauges(running, waiting=0):
    return (
        f'vllm:num_requests_running{{model_name="org/chat"}} {running}\n'
        f'vllm:num_requests_waiting{{model_name="org/chat"}} {waiting}\n'
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 99.0\n'
    )


class Fleet:
    """Engines that are nothing but a page of metrics, and an autoscaler on a clock set by hand."""

    def __init__(self):
        self.workload = resolved(replicas=8, autoscaling={"targetRequests": 10})
        self.borrowers, self.servers, self.now, self.changes = [], [], 0, []
        self.scaler = Autoscaler(
            lambda: self.borrowers,
            lambda: [self.workload],
            lambda: self.changes.append(self.now),
            clock=lambda: self.now,
        )

    async def add(self, page, **fields):
        async def metrics(_):
            return web.Response(text=borrower.page, status=borrower.status)

        app = web.Application()
        app.router.add_get("/metrics", metrics)
        self.servers.append(server := TestServer(app, host="127.0.0.1"))
        await server.start_server()
        usual = {"workload": "chat", "ready": True, "deleting": False, "status": 200}
        borrower = SimpleNamespace(page=page, address=f"127.0.0.1:{server.port}", **usual | fields)
        self.borrowers.append(borrower)
        return borrower

    async def counts_at(self, now):
        self.now = now
        await self.scaler.measure()
        return self.scaler.replicas(self.workload), self.scaler.recommended(self.workload)


@pytest.fixture
async def fleet(monkeypatch):
    monkeypatch.setattr("gpupoold.controller.load._TIMEOUT", 60)  # a slow machine is no silence
    fleet = Fleet()
    yield fleet
    for server in fleet.servers:
        await server.close()


async def test_replicas_follow_the_running_and_waiting_requests_of_the_ready_engines(fleet):
    engines = [await fleet.add(gauges(12.0, 9.0)), await fleet.add(gauges("2e+01"))]
    for other in ({"deleting": True}, {"ready": False}, {"workload": "other"}):
        await fleet.add(gauges(500), **other)
    assert await fleet.counts_at(0) == (5, 5)
    for engine in engines:
        engine.page = gauges(0)
    assert await fleet.counts_at(5) == (5, 5)
    assert await fleet.counts_at(STABILITY) == (1, 1)
    assert fleet.changes == [0, STABILITY]


async def test_a_restart_keeps_what_runs_before_it_has_measured(fleet):
    for _ in range(4):
        await fleet.add(gauges(0))
    assert fleet.scaler.replicas(fleet.workload) == 4
    assert fleet.scaler.recommended(fleet.workload) is None
    assert await fleet.counts_at(1) == (4, 4)


async def test_recommend_mode_changes_no_count(fleet):
    fleet.workload = resolved(replicas=8, autoscaling={"mode": "recommend"})
    for requests in (20, 0, 0, 0):
        await fleet.add(gauges(requests))
    assert await fleet.counts_at(0) == (8, 2)


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 500},
        {"page": "<html>"},
        {"page": gauges("NaN", "+Inf")},
        {"page": gauges(0) + "#" * (3 << 20)},
    ],
    ids=["an error", "no gauges", "no numbers", "too large"],
)
async def test_an_engine_that_gives_no_usable_answer_holds_the_count(fleet, fault):
    await fleet.add(gauges(0))
    vars(await fleet.add(gauges(0))).update(fault)
    await fleet.counts_at(0)
    assert await fleet.counts_at(10 * STABILITY) == (2, 2)


async def test_a_hung_engine_does_not_stop_the_measuring(fleet, monkeypatch):
    monkeypatch.setattr("gpupoold.controller.load._TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as hung:
        (await fleet.add("")).address = f"127.0.0.1:{hung.getsockname()[1]}"
        assert await fleet.counts_at(0) == (1, None)
