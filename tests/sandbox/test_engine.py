"""The simulated vLLM behaves as the real one was seen to."""

import asyncio
import itertools

import aiohttp
import pytest

from gpupoold.sandbox.engine import SimulatedEngine
from gpupoold.sandbox.engine_model import Token, merged, predict, sample
from tests.support import eventually

ENDLESS = {"model": "m", "prompt": "Once", "stream": True, "max_tokens": 30_000}


def text_after(context, tokens=30):
    return "".join(itertools.islice(predict(context), tokens))


def test_text_goes_on_the_same_from_any_character_and_differently_after_a_wrong_one():
    text = text_after("Once")
    for cut in range(len(text)):
        assert text_after("Once" + text[:cut]).startswith(text[cut:])
    assert not text_after("once" + text[:20]).startswith(text[20:])


def test_text_that_could_begin_a_stop_string_is_withheld():
    pieces = [("content", text) for text in (" one", " two", " three")]
    tokens = list(sample(iter(pieces), 9, ["o th"]))
    assert [token.text for token in tokens] == [" ", "one ", "tw"]
    assert list(merged(iter(tokens), 3)) == [Token("content", " one tw", "stop", "o th", count=3)]


@pytest.mark.parametrize("shutdown_timeout", [0, 600])
async def test_after_sigterm_it_takes_no_request_and_exits_when_its_client_hangs_up(
    shutdown_timeout,
):
    engine = SimulatedEngine("m", shutdown_timeout=shutdown_timeout)
    url = f"http://127.0.0.1:{await engine.start('127.0.0.1', 0)}"
    exited = asyncio.create_task(engine.exited())
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(force_close=True)) as http:
        stream = await http.post("/v1/completions", json=ENDLESS)
        await stream.content.readany()
        metrics = await (await http.get("/metrics")).text()
        assert 'vllm:num_requests_running{engine="0",model_name="m"} 1.0' in metrics

        engine.sigterm()

        if shutdown_timeout:
            assert (await http.get("/health")).status == 200
            assert (await http.post("/v1/completions", json=ENDLESS)).status == 500
            assert await stream.content.readany()
        else:
            with pytest.raises(aiohttp.ClientConnectorError):
                await http.get("/health")
        assert (engine.in_flight, exited.done()) == (1, False)
        stream.close()
        await eventually(exited.done)
