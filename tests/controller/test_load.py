import socket
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpupoold.api.records import EngineTraits
from gpupoold.controller.load import scrape
from gpupoold.engines.sglang import SGLANG
from gpupoold.engines.vllm import VLLM


def gauges(running, waiting=0):
    return (
        f'vllm:num_requests_running{{model_name="org/chat"}} {running}\n'
        f'vllm:num_requests_waiting{{model_name="org/chat"}} {waiting}\n'
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 99.0\n'
    )


def engine(port, workload="chat", traits=VLLM.traits):
    return SimpleNamespace(workload=workload, address=f"127.0.0.1:{port}", traits=traits)


@pytest.fixture
async def serve(monkeypatch):
    """Starts an engine that is nothing but a page of metrics."""
    monkeypatch.setattr("gpupoold.controller.pages.TIMEOUT", 60)  # a slow machine is no silence
    async with AsyncExitStack() as servers:

        async def start(page, status=200, **options):
            async def metrics(_):
                return web.Response(text=page, status=status)

            app = web.Application()
            app.router.add_get("/metrics", metrics)
            server = await servers.enter_async_context(TestServer(app, host="127.0.0.1"))
            return engine(server.port, **options)

        yield start


async def test_the_load_is_the_running_and_waiting_requests(serve):
    engines = [await serve(gauges(12.0, 9.0)), await serve(gauges("2e+01"), workload="other")]
    assert await scrape(engines) == {"chat": [21], "other": [20]}


@pytest.mark.parametrize(
    ("page", "status"),
    [
        (gauges(0), 500),
        ("<html>", 200),
        (gauges("NaN", "+Inf"), 200),
        (gauges("NaN", 0), 200),
        (gauges("1e70", 0), 200),
        (gauges(-5, 5), 200),
        (gauges(0) + "#" * (3 << 20), 200),
    ],
    ids=["an error", "no gauges", "no numbers", "one number", "huge", "negative", "too large"],
)
async def test_an_unusable_answer_is_not_taken_for_no_load(serve, page, status):
    assert await scrape([await serve(page, status)]) == {"chat": [None]}


async def test_a_hung_engine_does_not_stop_the_measuring(monkeypatch):
    monkeypatch.setattr("gpupoold.controller.pages.TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as hung:
        assert await scrape([engine(hung.getsockname()[1])]) == {"chat": [None]}


async def test_each_borrower_is_measured_by_its_own_gauges(serve):
    page = gauges(50) + 'busy 2\nbusy_total 90\nqueued{a="1"} 3\nqueued{a="2"} 4\n'
    own = await serve(page, traits=EngineTraits(load_gauges=("busy", "queued")))
    silent = await serve(page, workload="other", traits=EngineTraits(load_gauges=()))
    assert await scrape([own, silent]) == {"chat": [9], "other": [None]}


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ({'pp_rank="0",tp_rank="0"': 5, 'pp_rank="0",tp_rank="1"': 5}, 5),
        ({'pp_rank="0",tp_rank="0"': 5, 'pp_rank="1",tp_rank="0"': 4}, 5),
        ({'priority=""': 5, 'priority="1"': 2, 'priority="2"': 3}, 5),
        ({'dp_rank="0",tp_rank="0"': 5, 'dp_rank="0",tp_rank="1"': 5, 'dp_rank="1"': 2}, 7),
    ],
    ids=["tensor ranks", "pipeline ranks", "priorities", "data-parallel ranks"],
)
async def test_sglangs_requests_count_once_however_many_series_show_them(serve, series, expected):
    lines = (f"{g}{{{labels}}} {n}\n" for g in SGLANG.load_gauges for labels, n in series.items())
    engine = await serve("".join(lines), traits=SGLANG.traits)
    assert await scrape([engine]) == {"chat": [2 * expected]}
