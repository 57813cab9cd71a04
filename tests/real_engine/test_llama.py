"""Streams that move between real engines: llama.cpp's server with SmolLM2, on the CPU."""

import asyncio
import socket
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest

from tests.gateway.rig import MODEL, Rig
from tests.real_engine.parts import fetch_model, fetch_server
from tests.support import eventually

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
    async def start(self, rig, stack):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self.process = await asyncio.create_subprocess_exec(
            await fetch_server(),
            *("--model", await asyncio.to_thread(fetch_model), "--alias", MODEL),
            *("--host", "127.0.0.1", "--port", str(port), "--ctx-size", "1024", "--threads", "1"),
            *("--parallel", "1", "--metrics", "--no-webui", "--offline", "--log-disable"),
        )
        stack.push_async_callback(self.kill)
        await eventually(lambda: self._get("/health"), timeout=240)
        rig.lend(self, port)
        return self

    async def idle(self):
        return "llamacpp:requests_processing 0" in await self._get("/metrics")

    async def kill(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    async def _get(self, path):
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", self._url + path, raise_for_status=True) as response:
                return await response.text()
        return ""


@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("name", REQUESTS)
async def test_a_stream_that_is_drained_and_then_killed_ends_as_an_uncut_one(name):
    request = {**GREEDY, **REQUESTS[name]}
    async with AsyncExitStack() as stack:
        rig = await Rig.start(stack)
        first = await Llama().start(rig, stack)
        uncut = await rig.stream(request)
        second = await Llama().start(rig, stack)
        rig.change(second, ready=False)

        moved = rig.stream(request)
        await eventually(lambda: len(moved.chunks) >= 6)
        rig.change(second, ready=True)
        rig.drain(first)
        await eventually(first.idle)  # what a preStop hook waits for

        seen = len(moved.chunks)
        await eventually(lambda: len(moved.chunks) >= seen + 3)
        await second.kill()
        assert not moved.endings(), "the stream ended before its second move"
        rig.change(first, deleting=False)
        await moved

        print(repr(moved.text), uncut.summary["usage"], moved.summary["usage"])
        expected, got = uncut.summary, moved.summary
        if not uncut.text.isascii():
            # llama.cpp gives no running count, and a character of several tokens is one event.
            for summary in (expected, got):
                summary["usage"] = [usage["total_tokens"] for usage in summary["usage"]]
        assert got == expected
        await rig.counted(completed=1, continued=1)
