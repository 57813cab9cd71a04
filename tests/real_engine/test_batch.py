"""A batch against real vLLM, through the official client and the real commands."""

import asyncio
import json
import time
from contextlib import AsyncExitStack

import pytest

from gpupoold.engines.gauges import read_load, read_queue
from gpupoold.engines.vllm import VLLM
from gpupoold.objects.engines import read_traits
from gpupoold.sandbox.daemon import Daemon
from tests.batch.rig import BatchRig, jsonl, request, requests, serve
from tests.gateway.rig import MODEL, PLAIN
from tests.real_engine.vllm_pod import VllmPod
from tests.support import eventually

pytestmark = pytest.mark.timeout(1800)

PLACES = 8  # the engine's --max-num-seqs
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


async def lent(rig, **spec):
    rig.stack.push_async_callback((pod := VllmPod(**spec)).kill)
    await pod.start()
    pod.lend(rig.gateway)
    rig.gateway.change(pod, traits=read_traits(pod.manifest["metadata"]["annotations"]))
    return pod


async def page_of(pod):
    async with pod.session() as session, session.get("/metrics") as reply:
        return await reply.read()


async def slowly(user, batch):
    """A CPU may need longer than `eventually` waits."""

    async def ended():
        return (await user.client.batches.retrieve(batch.id)).status == "completed"

    await eventually(ended, timeout=900)
    return await user.results(batch)


@pytest.fixture
async def rig(tmp_path):
    async with AsyncExitStack() as stack:
        rig = await BatchRig(stack, tmp_path).start_gateway(stallTimeout="60s")
        await (service := serve(rig)).start()
        rig.daemon = service
        yield rig


async def test_batches_run_give_way_and_outlive_a_kill(rig, tmp_path):
    pod, user = await lent(rig), rig.user
    for url, body in {
        "/v1/completions": {"prompt": "Once upon a time", "max_tokens": 4},
        "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    }.items():
        lines = [{**each, "url": url, "body": {"model": MODEL, **body}} for each in requests(3)]
        batch, output, _ = await slowly(user, await user.submit(lines, url))
        assert len(output) == 3 and batch.usage.output_tokens

    # Lines that would hold every place for minutes.
    batch = await user.submit(requests(100, max_tokens=900, ignore_eos=True))

    async def full():
        running, waiting = read_queue(await page_of(pod), VLLM.load_gauges)
        return running == PLACES and waiting

    await eventually(full)
    began = time.monotonic()
    await user.client.completions.create(**PLAIN, max_tokens=1)
    print(f"beside a batch that filled the engine, a token took {time.monotonic() - began:.1f} s")
    batch, output, _ = await user.results(await user.client.batches.cancel(batch.id))
    assert (batch.status, output) == ("cancelled", {})

    async def load():
        return read_load(await page_of(pod), VLLM.load_gauges)

    await eventually(load, 0)

    documents = [f"{topic} " * 150 for topic in ("rain", "night", "river", "stone")]
    lines = [
        request(f"{at}-{number}", f"{document} Question {number}?", max_tokens=8)
        for number in range(15)
        for at, document in enumerate(documents)
    ]
    lines.append(request("too long", "word " * 2000))
    (source := tmp_path / "requests.jsonl").write_bytes(jsonl(lines))
    arguments = ["batch", "run", str(source), "-o", str(results := tmp_path / "results.jsonl")]
    (run := Daemon(rig.group, "run", [*arguments, f"--gateway-url={rig.gateway.url}"])).spawn()
    name = "gpupoold_batch_requests_total"
    before = await rig.daemon.metric(name, outcome="completed")

    async def begun():
        return await rig.daemon.metric(name, outcome="completed") >= before + 10

    await eventually(begun, timeout=900)
    await rig.daemon.restart()
    async with asyncio.timeout(900):
        assert await run.exited() == 1
    written = [json.loads(line) for line in results.read_text().splitlines()]
    assert [each["custom_id"] for each in written] == [each["custom_id"] for each in lines]
    assert [each["response"]["status_code"] for each in written] == [200] * 60 + [400]
    page = await page_of(pod)
    hits, asked = (read_load(page, (f"vllm:prefix_cache_{k}_total",)) for k in ("hits", "queries"))
    print(run.output, f"{hits:.0f} of {asked:.0f} prompt tokens came from the cache")
    assert hits > asked / 2


async def test_a_batch_of_embeddings_runs(rig):
    await lent(rig, model=EMBEDDER, servedNames=[MODEL], max_model_len=256)
    url = "/v1/embeddings"
    lines = [
        {**each, "url": url, "body": {"model": MODEL, "input": each["custom_id"]}}
        for each in requests(500)
    ]
    batch, output, _ = await slowly(rig.user, await rig.user.submit(lines, url))
    vectors = {tuple(each["response"]["body"]["data"][0]["embedding"]) for each in output.values()}
    assert len(vectors) == 500 and batch.usage.input_tokens
