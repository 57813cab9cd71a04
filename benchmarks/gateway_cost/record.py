"""Records the benchmark's events from real vLLM on the CPU. Run `make test-engine` once first.

python -m benchmarks.gateway_cost.record
"""

import asyncio
import time

import aiohttp

from benchmarks.gateway_cost import recordings
from tests.real_engine.vllm_pod import VllmPod

# SmolLM2 does not reason. But OLMo 3's parser takes all that precedes </think> for reasoning.
_ARGS = {"plain": [], "reasoning": ["--reasoning-parser=olmo3"]}


async def record(pod: VllmPod, kind: str, asker: str) -> None:
    sampling = {"temperature": 0, "repetition_penalty": 1.2, "min_tokens": recordings.TOKENS}
    body = recordings.REQUEST | recordings.ASKERS[asker] | sampling
    async with pod.session() as http:
        reply = await http.post("/v1/chat/completions", json=body, timeout=aiohttp.ClientTimeout())
        assert reply.status == 200, await reply.text()
        recordings.save(kind, asker, await reply.read())


async def time_refusals(pod: VllmPod) -> None:
    times = []
    async with pod.session() as http:
        for _ in range(1000):
            began = time.monotonic()
            async with http.post(recordings.RENDER, json=recordings.REQUEST) as reply:
                times.append(time.monotonic() - began)
                assert reply.status == 403, await reply.text()
                await reply.read()
    recordings.REFUSAL_MS.write_text(f"{1000 * min(times):.2f}\n")


async def main() -> None:
    for kind in recordings.KINDS:
        pod = VllmPod(servedNames=[recordings.MODEL], args=_ARGS[kind], max_model_len=2048)
        try:
            await pod.start()
            await asyncio.gather(*(record(pod, kind, asker) for asker in recordings.ASKERS))
            await time_refusals(pod)
        finally:
            await pod.kill()


if __name__ == "__main__":
    asyncio.run(main())
