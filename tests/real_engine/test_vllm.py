"""What only real vLLM can show. tests/contract has what the sandbox's engine must do as well."""

import asyncio
import ipaddress
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from gpupoold.controller.usage import read_sample
from gpupoold.engines.vllm import VLLM
from tests.contract.pod import ADAPTER, ALIAS
from tests.gateway.rig import MODEL, PLAIN, Rig
from tests.real_engine.vllm_pod import CONTAINED, VllmPod
from tests.support import eventually

pytestmark = pytest.mark.timeout(1800)


@asynccontextmanager
async def pod_of(**spec):
    pod = VllmPod(**spec)
    try:
        yield pod
    finally:
        await pod.kill()


async def test_it_serves_each_name_and_an_adapter_through_the_gateway_and_only_on_loopback():
    async with pod_of(adapter=True) as pod, AsyncExitStack() as stack:
        await pod.start()
        rig = await Rig.start(stack)
        pod.lend(rig)
        streams = (rig.stream(PLAIN, model=name, temperature=0) for name in (MODEL, ALIAS, ADAPTER))
        first, alias, adapted = (each.text for each in await asyncio.gather(*streams))
        assert first == alias != adapted

        addresses = {
            each.laddr.ip
            for one in pod.processes
            for each in one.net_connections()
            if each.status == "LISTEN"
        }
        assert all(ipaddress.ip_address(each).is_loopback for each in addresses), addresses


@pytest.mark.parametrize(
    ("model", "length", "route"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256, "/v1/embeddings"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", 512, "/v1/rerank"),
        ("openai/whisper-tiny", 448, "/v1/audio/transcriptions"),
    ],
)
async def test_a_model_that_does_not_chat_passes_the_probe_and_uses_its_cache(model, length, route):
    async with pod_of(model=model, max_model_len=length) as pod:
        compiled = Path(pod.env["VLLM_CACHE_ROOT"])
        assert compiled.is_relative_to(pod.env["HF_HOME"])
        shutil.rmtree(compiled, ignore_errors=True)
        await pod.start()
        assert any(compiled.rglob("*.json"))  # noqa: ASYNC240 (its notes on the model)
        await eventually(lambda: f'"POST {route} HTTP/1.1" 200' in pod.log)


@pytest.mark.parametrize("isolation", ["shared", "hard"])
async def test_the_kv_cache_of_a_replica_on_a_shared_card_has_the_size_that_is_rendered(isolation):
    async with pod_of(isolation=isolation, resources={"vram": {"limit": "1350Mi"}}) as pod:
        await pod.start()
        async with pod.session() as http:
            page = await (await http.get("/metrics")).read()
    request = 1024 * 30 * 2 * 192 * 4  # tokens, layers, a key and a value, their width, float32
    sample = read_sample(page, VLLM.load_gauges, VLLM.kv_cache_gauge)
    assert sample == (0, 0, pytest.approx(request / (450 << 20), rel=0.02))


async def test_an_embedding_model_on_a_shared_card_needs_next_to_no_kv_cache():
    spec = {"isolation": "soft", "resources": {"vram": {"limit": "1Gi"}, "kvCache": "1Mi"}}
    model = "sentence-transformers/all-MiniLM-L6-v2"
    async with pod_of(model=model, max_model_len=256, **spec) as pod:
        await pod.start()
        await eventually(lambda: '"POST /v1/embeddings HTTP/1.1" 200' in pod.log)


@pytest.mark.skipif(not CONTAINED, reason="needs user namespaces")
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("phase", ["imports", "loading"])
async def test_the_hook_ends_an_engine_that_is_still_starting(phase, cache):
    async with pod_of(cache=cache) as pod:
        await pod.start_until(phase)
        await asyncio.wait_for(pod.delete(), 60)
        assert "Application startup complete" not in pod.log
