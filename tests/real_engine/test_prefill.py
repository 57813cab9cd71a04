"""In a long prefill vLLM counts no token, so the gateway watches its cache fill."""

import asyncio
import re

import pytest

from tests.gateway.rig import MODEL
from tests.real_engine.vllm_pod import VllmPod

pytestmark = pytest.mark.timeout(1800)


async def check_prefill(pod):
    body, seen = {"model": MODEL, "prompt": list(range(2000, 2900)), "max_tokens": 1}, set()
    async with pod.session() as http:
        call = asyncio.ensure_future(http.post("/v1/completions", json=body))
        while not call.done():
            page = await (await http.get("/metrics")).text()
            seen.update(re.findall(r"\nvllm:kv_cache_usage_perc\S* (\S+)", page))
        assert call.result().status == 200
    assert len(seen) > 3


async def test_the_caches_gauge_changes_with_each_chunk_of_a_prefill():
    pod = VllmPod(args=["--max-num-batched-tokens=32"])
    try:
        await pod.start()
        await check_prefill(pod)
    finally:
        await pod.kill()
