"""`gpupoold batch serve` and `gpupoold batch run` as processes."""

import asyncio
import json
import re
import resource
import signal
import sys
from collections import deque

import openai
import pytest
from click.testing import CliRunner

from gpupoold.cli.batch_run import estimate
from gpupoold.cli.main import main
from gpupoold.sandbox.daemon import Daemon
from tests.batch.rig import Queueing, User, jsonl, request, requests, serve
from tests.gateway.rig import MODEL, client_of
from tests.support import eventually, node, pool, tenant, workload


async def test_kills_lose_no_upload_and_double_no_line(unstarted):
    rig = await unstarted.start_gateway()
    engine = await rig.engine(places=16, free=0)
    await (service := serve(rig)).start()
    batch = await rig.user.submit(requests(600, "secret"))
    for kill in range(1, 4):
        await service.restart()
        engine.let_go(150)
        await eventually(lambda: len(engine.ended) > 150 * kill - 100)  # noqa: B023
    second = serve(rig, name="second")
    second.spawn()
    assert (await second.exited(), "is in use by another" in second.output) == (1, True)
    await service.restart()
    engine.let_go()
    assert len((await rig.user.results(batch))[1]) == 600
    assert (await service.stop(), "secret" in service.output) == (0, False)


async def test_a_full_disk_refuses_uploads_and_only_delays_a_batch(unstarted):
    rig = await unstarted.start_gateway()
    engine = await rig.engine(free=0)
    await (service := serve(rig)).start()
    batch = await rig.user.submit(requests(300))
    await eventually(lambda: engine.running)
    # No file may grow past this, so writes of both the results and the database stop halfway.
    resource.prlimit(service.pid, resource.RLIMIT_FSIZE, (150_000, resource.RLIM_INFINITY))
    engine.let_go()
    await eventually(lambda: service.metric("gpupoold_batch_retries_total", reason="storage"))
    with pytest.raises(openai.APIStatusError, match=r"507.*Nothing was changed"):
        await rig.user.upload(b"x" * 200_000)
    assert (await rig.user.client.batches.retrieve(batch.id)).status == "in_progress"
    resource.prlimit(service.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    batch, output, _ = await rig.user.results(batch)
    assert (len(output), rig.stored()) == (300, [batch.input_file_id, batch.output_file_id])


async def test_run_picks_up_after_ctrl_c_and_writes_every_line_in_order(start, tmp_path):
    rig = await start("a:sk-a\nb:sk-b\n")
    engine, user = await rig.engine(free=5), await rig.user_with("sk-a")
    lines = [*requests(15), request("bad", messages=[]), *requests(15, "more")]
    (source := tmp_path / "requests.jsonl").write_bytes(jsonl(lines))
    arguments = ["batch", "run", str(source), "-o", str(results := tmp_path / "results.jsonl")]
    env = {"OPENAI_BASE_URL": rig.gateway.url, "OPENAI_API_KEY": "sk-a"}
    (run := Daemon(rig.group, "run", arguments, env)).spawn()
    await eventually(lambda: len(engine.ended) == 5 and "Submitted" in run.output)
    run.signal(signal.SIGINT)
    assert (await run.exited(), results.exists()) == (130, False)

    source.write_bytes(jsonl(lines[1:]))
    run.spawn()
    assert (await run.exited(), "has changed since it was submitted" in run.output) == (1, True)
    source.write_bytes(jsonl(lines))
    (stranger := Daemon(rig.group, "b", arguments, env | {"OPENAI_API_KEY": "sk-b"})).spawn()
    assert (await stranger.exited(), "use the key and the URL that" in stranger.output) == (1, True)
    run.spawn()
    await eventually(lambda: "Picking up" in run.output)
    await eventually(lambda: re.search(r"^\d of 31, .+: \d+%$", run.output, re.MULTILINE))
    await rig.stop_service()
    await eventually(lambda: "trying again" in run.output)
    await rig.start_service()
    engine.let_go()
    assert (await run.exited(), "30 of 31 requests succeeded" in run.output) == (1, True)
    written = [json.loads(line)["custom_id"] for line in results.read_text().splitlines()]
    assert written == [each["custom_id"] for each in lines]
    assert len((await user.client.batches.list()).data) == 1
    assert ((tmp_path / "results.jsonl.batch").exists(), rig.stored()) == (False, [])


@pytest.mark.parametrize(
    ("moment", "codes"), [("_write_in_order", [130, 0]), ("BatchClient.delete", [0])]
)
async def test_a_late_ctrl_c_does_not_run_the_batch_again(start, tmp_path, moment, codes):
    rig = await start()
    engine = await rig.engine()
    (source := tmp_path / "requests.jsonl").write_bytes(jsonl(requests(5)))
    results = tmp_path / "results.jsonl"
    arguments = "batch", "run", source, "-o", results, "--gateway-url", rig.gateway.url
    interrupted = (
        "import signal, gpupoold.cli.batch_run as run, gpupoold.cli.main\n"
        f"real = run.{moment}\n"
        f"run.{moment} = lambda *given: signal.raise_signal(signal.SIGINT) or real(*given)\n"
        "gpupoold.cli.main.main()"
    )
    for program, code in zip((("-c", interrupted), ("-m", "gpupoold")), codes, strict=False):
        run = await asyncio.create_subprocess_exec(sys.executable, *program, *arguments)
        assert await run.wait() == code
    assert (len(results.read_text().splitlines()), len(engine.ended)) == (5, 5)
    assert not (tmp_path / "results.jsonl.batch").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run in.jsonl -o out", "error: in.jsonl: line 2: The custom_id 'a' is already"),
        ("run in.jsonl -o ./in.jsonl", "--output is the file of requests"),
        ("run good.batch -o good", "good.batch is in the way"),
        ("run good.batch -o -", "--output must be a file"),
        ("run good.batch -o no/out", "--output must be a file"),
        ("run in.jsonl -o out --completion-window soon", "such as 24h"),
        ("serve --data-dir d --gateway-url http://127.0.0.1:1", "ends in /v1"),
        ("serve --data-dir d --gateway-url http://127.0.0.1:1/v1 --listen :0", "is not loopback"),
        ("serve --data-dir in.jsonl/d --gateway-url http://127.0.0.1:1/v1", "Not a directory"),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setattr("gpupoold.cli.options.configure_logs", lambda level: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_bytes(jsonl([request("a")] * 2))
    (tmp_path / "good.batch").write_bytes(jsonl(requests(1)))
    result = CliRunner().invoke(main, ["batch", *arguments.split()])
    assert result.exit_code and message in result.stderr


@pytest.mark.parametrize(
    ("seen", "text"),
    [
        ([(0, 5), (9, 5)], "waiting for spare GPUs"),
        ([(0, 0), (10, 500)], "about 10s left"),
        ([(0, 0), (10, 2)], "about 1h24m left"),
    ],
)
def test_the_estimate_is_from_the_recent_pace(seen, text):
    assert estimate(deque(seen), 1000) == text


async def test_a_backlog_starts_replicas_from_zero_and_gives_them_up_to_anyone(cluster, unstarted):
    engines = []
    cluster.kubelets.engines = lambda pod: engines.append(Queueing(free=0)) or engines[-1]
    sleeps = {"minReplicas": 0, "sleepAfter": "5s"}
    chat = workload("chat", 4, autoscaling=sleeps, qos="high")
    # A tenant that waited out this grace period would fail the test.
    await cluster.create(node("a", 3), pool(preemption={"gracePeriod": "10m"}), chat)
    gateway = await cluster.gateway(f"--batch-url={unstarted.url}")
    await cluster.operator(f"--gateway-metrics={gateway.urls['probes'].removeprefix('http://')}")
    await serve(unstarted, url := gateway.urls["gateway"] + "/v1").start()

    async def lent():
        return sorted(p["metadata"]["name"].split("-")[0] for p in await cluster.borrowers())

    async def asleep():
        return (await cluster.status(chat))["serving"]["reason"] == "Asleep"

    await eventually(asleep)
    await cluster.lent(0)
    async with client_of(url) as client:
        batch = await (user := User(client)).submit(requests(1000))
        await eventually(lambda: gateway.metric("gpupoold_gateway_replicas", model=MODEL), 3)
        await eventually(lambda: all(each.running for each in engines[-3:]))
        await cluster.create(workload("other", 1, model="other", qos="low"))
        await eventually(lent, ["chat", "chat", "other"])
        await cluster.running(await cluster.create(tenant("train", 1, preempts=False)))
        await eventually(lent, ["chat", "other"])
        for engine in engines:
            engine.let_go()
        cluster.kubelets.engines = lambda pod: Queueing()
        assert len((await user.results(batch))[1]) == 1000
