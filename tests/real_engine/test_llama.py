"""A custom engine for real: llama.cpp's server with SmolLM2 on the CPU, behind the gateway."""

import asyncio
import socket
from contextlib import AsyncExitStack, suppress

import aiohttp
import attrs
import pytest

from gpupoold.controller.load import scrape
from tests.borrower.test_manifest import manifest
from tests.gateway.rig import MODEL, Rig
from tests.real_engine.parts import fetch_model, fetch_server
from tests.support import eventually
from tests.support.engines import custom, expanded, read_back
from tests.support.workloads import resolved

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:deprecated")]

REQUESTS_TOTAL = "gpupoold_gateway_requests_total"
# At SIGTERM on a busy core, llama.cpp can leave a stream open and silent until its client hangs up.
STALLS = {"stallTimeout": "10s"}
GREEDY = {"model": MODEL, "temperature": 0, "stream_options": {"include_usage": True}}
REQUESTS = {
    "chat": {
        "messages": [{"role": "user", "content": "List five fruits, with a sentence on each."}],
        "max_tokens": 40,
    },
    "completion": {"prompt": "def fibonacci(n):\n", "max_tokens": 40},
    "multi-byte and a stop": {
        "prompt": "1 café 日本\n2 café 日本\n3 café 日本\n4",
        "max_tokens": 80,
        "stop": ["\n8 café"],
    },
}


class Llama:
    """Runs what the operator renders, as a kubelet would, but on loopback."""

    async def start(self, rig, stack, continues):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        program, weights = await fetch_server(), await asyncio.to_thread(fetch_model)
        command = [program.name, "--model", str(weights), "--alias", "$(SERVED_NAME)"]
        described = custom(
            command=[*command, "--host", "127.0.0.1", "--port", "$(PORT)", "--metrics"],
            port=port,
            healthPath="/v1/health",
            loadMetrics=["llamacpp:requests_processing", "llamacpp:requests_deferred"],
            continues=continues,
        )
        args = "--ctx-size 1024 --threads 1 --parallel 1 --no-webui --offline --log-disable"
        pod = manifest(resolved(model=MODEL, **described, args=args.split()))
        (self._container,) = pod["spec"]["containers"]
        self._borrower = attrs.evolve(read_back(pod), address=f"127.0.0.1:{port}")

        line, variables = expanded(self._container, PATH=str(program.parent))
        self.process = await asyncio.create_subprocess_exec(*line, env=variables)
        stack.push_async_callback(self.kill)
        await eventually(lambda: self.passes("startupProbe"), timeout=240)
        assert await self.passes("readinessProbe")
        rig.lend(self, port)
        rig.change(self, traits=self._borrower.traits)
        return self

    async def passes(self, probe):
        url = f"http://{self._borrower.address}{self._container[probe]['httpGet']['path']}"
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", url) as response:
                return response.ok
        return False

    async def load(self):
        """As the operator measures it."""
        ((load,),) = (await scrape([self._borrower])).values()
        return load

    async def idle(self):
        return await self.load() == 0

    async def kill(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()


@pytest.mark.parametrize("name", REQUESTS)
async def test_a_stream_that_is_drained_and_then_killed_ends_as_an_uncut_one(name):
    request = {**GREEDY, **REQUESTS[name]}
    async with AsyncExitStack() as stack:
        rig = await Rig.start(stack)
        first = await Llama().start(rig, stack, continues=True)
        uncut = await rig.stream(request)
        second = await Llama().start(rig, stack, continues=True)
        rig.change(second, ready=False)

        moved = rig.stream(request)
        await eventually(lambda: len(moved.chunks) >= 6)
        rig.change(second, ready=True)
        rig.drain(first)
        await eventually(first.idle)

        seen = len(moved.chunks)
        await eventually(lambda: len(moved.chunks) >= seen + 3)
        await second.kill()
        assert not moved.endings(), "the stream ended before its second move"
        rig.change(first, deleting=False)
        await moved

        print(repr(moved.text), uncut.summary["usage"], moved.summary["usage"])
        assert moved.summary == uncut.summary
        await rig.counted(completed=1, continued=1)


@pytest.mark.parametrize("stopped", [False, True], ids=["it has time", "it gets SIGTERM"])
async def test_a_stream_stays_on_an_engine_that_does_not_say_that_it_continues(stopped):
    request = {**GREEDY, **REQUESTS["completion"], "max_tokens": 100}
    async with AsyncExitStack() as stack:
        rig = await Rig.start(stack, **STALLS)
        first = await Llama().start(rig, stack, continues=None)
        uncut = await rig.stream(request)
        second = await Llama().start(rig, stack, continues=True)
        rig.change(second, ready=False)

        staying = rig.stream(request)
        await eventually(lambda: len(staying.chunks) >= 3)
        rig.change(second, ready=True)
        rig.drain(first)
        if stopped:
            first.process.terminate()
            await staying
            assert staying.endings() == [("length", "preempted")]
            assert uncut.text.startswith(staying.text)
            await rig.counted(completed=1, truncated=1)
            assert await first.process.wait() == 0
        else:
            assert (await staying).summary == uncut.summary
            await rig.counted(completed=2)


@pytest.mark.parametrize("streamed", [True, False], ids=["a stream", "a whole reply"])
async def test_nothing_is_lost_if_sigterm_comes_before_the_gateway_hears_of_the_drain(streamed):
    """Which is why a custom engine needs no preStop hook."""
    request = {**GREEDY, **REQUESTS["completion"], "max_tokens": 100}

    async def ask():
        if streamed:
            return (await rig.stream(request)).text
        return (await rig.client.completions.create(**request)).choices[0].text

    async with AsyncExitStack() as stack:
        rig = await Rig.start(stack, **STALLS)
        first = await Llama().start(rig, stack, continues=True)
        uncut = await ask()
        second = await Llama().start(rig, stack, continues=True)
        rig.change(second, ready=False)

        answer = asyncio.create_task(ask())
        await eventually(first.load, 1)
        rig.change(second, ready=True)
        first.process.terminate()
        assert await answer == uncut
        await eventually(lambda: rig.metric(REQUESTS_TOTAL), 2)
        assert rig.metric(REQUESTS_TOTAL, outcome="completed") == 1


async def test_the_load_is_the_requests_that_run_and_wait():
    request = {**GREEDY, **REQUESTS["completion"], "max_tokens": 900}
    async with AsyncExitStack() as stack:
        rig = await Rig.start(stack)
        llama = await Llama().start(rig, stack, continues=False)
        await eventually(llama.idle)
        streams = [rig.stream(request, extra_body={"ignore_eos": True}) for _ in range(3)]
        await eventually(llama.load, 3)
        for stream in streams:
            stream.hang_up()
        await eventually(llama.idle)
