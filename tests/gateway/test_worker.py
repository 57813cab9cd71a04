import asyncio
import os
import sys
from functools import partial
from subprocess import PIPE

import psutil
import pytest

from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.pacer import TURN, Pacer
from gpupoold.gateway.protocols.embeddings import Embeddings
from gpupoold.gateway.worker import Worker
from tests.support import eventually


@pytest.fixture
async def worker():
    worker = Worker(Pacer())
    yield worker
    await worker.close()


async def pid_of(worker, cost=TURN + 1):
    return await worker.run(cost, eval, b"__import__('os').getpid()")


async def test_only_what_is_too_much_for_a_turn_leaves_the_process(worker):
    assert await pid_of(worker, TURN) == os.getpid()
    pid = await pid_of(worker)
    assert pid == await pid_of(worker) != os.getpid()
    await worker.close()
    assert not psutil.pid_exists(pid)


async def test_an_error_comes_back_as_it_was_raised(worker):
    with pytest.raises(RequestError) as refusal:
        await worker.run(TURN + 1, Embeddings().parse, b"{}")
    assert (refusal.value.message, refusal.value.param) == ("model is required.", "model")


async def test_a_process_that_dies_costs_only_the_call_that_it_was_in(worker):
    first = await pid_of(worker)
    with pytest.raises(RequestError) as refusal:
        await worker.run(TURN + 1, eval, b"__import__('os')._exit(1)")
    assert (refusal.value.status, refusal.value.retry_after) == (503, 1)
    assert await pid_of(worker) != first


async def test_the_answer_to_a_cancelled_call_goes_to_nobody_else(worker):
    run = partial(worker.run, TURN + 1, bytes.upper)
    calls = [asyncio.create_task(run(text)) for text in (b"a", b"b", b"c")]
    await asyncio.sleep(0)
    calls[0].cancel()
    assert await asyncio.gather(*calls[1:]) == [b"B", b"C"]


async def test_a_caller_that_is_cancelled_just_as_its_turn_comes_passes_it_on(worker):
    await worker._acquire(0)
    first, second = (asyncio.create_task(pid_of(worker)) for _ in range(2))
    await asyncio.sleep(0)
    worker._release()
    first.cancel()
    assert await second != os.getpid()


async def test_a_long_prompt_goes_ahead_of_huge_bodies(worker):
    costs = [100 * TURN] * 5 + [2 * TURN]
    calls = [asyncio.create_task(worker.run(cost, int, b"%d" % cost)) for cost in costs]
    order = [await call for call in asyncio.as_completed(calls)]
    assert order.index(2 * TURN) == 1


async def test_a_process_that_is_killed_while_idle_costs_nothing(worker):
    process = psutil.Process(await pid_of(worker))
    process.kill()
    await eventually(process.status, psutil.STATUS_ZOMBIE)
    assert await pid_of(worker) != process.pid


async def test_the_process_ends_with_a_gateway_that_is_killed():
    script = "import gpupoold.gateway.worker as w; p = w._start(); print(p.pid); input()"
    gateway = await asyncio.create_subprocess_exec(
        sys.executable, "-uc", script, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    assert psutil.pid_exists(int(await gateway.stdout.readline()))
    gateway.kill()
    assert await gateway.stderr.read() == b""  # which ends only when both processes have
    await gateway.wait()
