"""Batch work takes what is spare, and gives way. The gateway and the service do that together."""

import asyncio
from itertools import groupby

import openai
import pytest

from gpupoold.api.gateway_report import LONGEST_IDLE
from gpupoold.api.records import EngineTraits
from gpupoold.gateway.call import BATCH_HEADER, BATCH_PRIORITY
from tests.batch.rig import Queueing, request, requests
from tests.gateway.rig import CHAT, MODEL
from tests.support import eventually

ASKED = CHAT["messages"][0]["content"]


async def filled(rig, engine, lines=400):
    batch = await rig.user.submit(requests(lines))
    await eventually(lambda: len(engine.running) == engine.places and engine.waiting)
    return batch


async def deferred(rig):
    """Waits until the gateway has turned away a few more."""
    name = "gpupoold_gateway_batch_requests_total"
    before = rig.gateway.metric(name, outcome="deferred")
    await eventually(lambda: rig.gateway.metric(name, outcome="deferred") >= before + 5)


async def test_it_fills_an_engine_of_any_size_and_queues_only_a_little(rig):
    engine = await rig.engine(places=60, free=0)
    await filled(rig, engine)
    await eventually(lambda: len(engine.waiting), 38)
    await deferred(rig)
    assert (len(engine.waiting), {b["priority"] for b in engine.bodies}) == (38, {BATCH_PRIORITY})


@pytest.mark.parametrize("takes_priority", [True, False])
async def test_an_interactive_request_need_not_wait_for_a_line_to_end(rig, takes_priority):
    engine = await rig.engine(free=0)
    if not takes_priority:
        rig.gateway.change(engine, traits=EngineTraits())
    batch = await filled(rig, engine, 50)
    oldest = engine.texts(engine.running)[0]
    asking = asyncio.create_task(rig.user.client.chat.completions.create(**CHAT))
    await eventually(lambda: ASKED in engine.texts(engine.running))
    assert (engine.ended, engine.texts(engine.running)[0]) == ([], oldest)
    engine.let_go()
    await asking
    assert len((await rig.user.results(batch))[1]) == 50


async def test_beside_interactive_requests_it_keeps_to_the_limit_and_later_fills_up(
    start, monkeypatch
):
    rig = await start(batchLimit=3)
    engine = await rig.engine(places=20, free=0)
    asking = asyncio.create_task(rig.user.client.chat.completions.create(**CHAT))
    await eventually(lambda: engine.running)
    await rig.user.submit(requests(100))
    await eventually(lambda: len(engine.running), 3)
    await deferred(rig)
    assert len(engine.running) == 3
    monkeypatch.setattr("gpupoold.gateway.routing.occupancy.QUIET", 0)
    asking.cancel()
    await eventually(lambda: len(engine.running), 20)


async def test_a_replica_that_drains_is_left_at_once_even_with_nowhere_to_go(rig):
    engine = await rig.engine(free=0)
    batch = await filled(rig, engine, 30)
    rig.gateway.drain(engine)
    await eventually(lambda: engine.running + engine.waiting, [])
    await rig.engine()
    assert len((await rig.user.results(batch))[1]) == 30


async def test_it_waits_for_a_replica_uses_no_fallback_and_raises_no_alarm(unstarted):
    unstarted.stack.push_async_callback((paid := Queueing()).kill)
    fallbacks = [{"url": f"http://127.0.0.1:{await paid.start('127.0.0.1', 0)}/v1"}]
    rig = await unstarted.start_gateway(models={MODEL: {"fallbacks": fallbacks}})
    await rig.start_service()
    batch, metric = await rig.user.submit(requests(30)), rig.gateway.metric
    await deferred(rig)
    assert metric("gpupoold_gateway_batch_backlog", model=MODEL) == 30
    assert (
        metric("gpupoold_gateway_requests_total")
        == metric("gpupoold_gateway_unavailable_total")
        == 0
    )
    assert metric("gpupoold_gateway_model_idle_seconds") == LONGEST_IDLE
    await rig.engine()
    assert (len((await rig.user.results(batch))[1]), paid.bodies) == (30, [])


async def test_it_leaves_half_of_the_gateways_own_limit(start):
    rig = await start(maxRequests=20)
    engine = await rig.engine(places=50, free=0)
    await rig.user.submit(requests(100))
    await eventually(lambda: len(engine.running), 10)
    await deferred(rig)
    assert len(engine.running) == 10


async def test_a_team_that_comes_later_gets_its_half_and_its_urgent_batch_first(start):
    rig = await start("a:sk-a\nb:sk-b\n", max_requests=4)
    engine, a, b = (
        await rig.engine(free=0),
        await rig.user_with("sk-a"),
        await rig.user_with("sk-b"),
    )
    await a.submit(requests(200, "a"))
    await eventually(lambda: len(engine.running), 4)
    await b.submit(requests(50, "later"), window="48h")
    await b.submit(requests(50, "urgent"), window="1h")
    await eventually(lambda: rig.metric("gpupoold_batch_pending_requests"), 300)
    engine.let_go(4)
    kinds = ["a", "a", "urgent", "urgent"]
    await eventually(lambda: sorted(t.split("-")[0] for t in engine.texts(engine.running)), kinds)


async def test_prompts_that_begin_alike_are_sent_together_and_to_one_replica(start):
    rig = await start(max_requests=1)
    engines = [await rig.engine() for _ in range(3)]
    lines = [request(f"{d}{n}", d * 600 + str(n)) for n in range(5) for d in "abcdefgh"]
    await rig.user.results(await rig.user.submit(lines))
    runs = [letter for each in engines for letter, _ in groupby(text[0] for text in each.ended)]
    assert sorted(runs) == list("abcdefgh")


@pytest.mark.parametrize(("value", "stream"), [("0", False), ("many", False), ("1", True)])
async def test_a_bad_batch_request_is_refused(rig, value, stream):
    with pytest.raises(openai.BadRequestError):
        await rig.user.client.chat.completions.create(
            **CHAT, stream=stream, extra_headers={BATCH_HEADER: value}
        )
