"""What the advice on sizes reads from an engine."""

from gpupoold.controller.usage import read_sample
from gpupoold.engines.vllm import VLLM
from tests.gateway.rig import CHAT
from tests.support import eventually


async def test_a_running_request_shows_in_the_kv_cache_and_several_long_ones_fit(pod, http):
    async def sample():
        page = await (await http.get("/metrics")).read()
        return read_sample(page, VLLM.load_gauges, VLLM.kv_cache_gauge)

    async def in_use():
        found = await sample()
        return found.requests, 0 < found.kv_cache < 1, 0 < found.longest_request < 0.5

    pod.crawl()
    body = CHAT | {"max_tokens": 900, "ignore_eos": True, "stream": True}
    async with http.post("/v1/chat/completions", json=body):
        await eventually(in_use, (1, True, True))
    await eventually(in_use, (0, False, True))
