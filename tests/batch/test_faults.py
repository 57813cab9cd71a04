"""Each line is recorded exactly once, whatever fails."""

import json
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest

from gpupoold.batch import dispatcher, gateway_client, results
from gpupoold.batch.directory import Directory
from gpupoold.batch.gateway_client import Retry, retry_for
from gpupoold.batch.input_file import Line
from gpupoold.batch.scheduler import MAX_TRIES
from gpupoold.gateway.call import BATCH_HEADER
from gpupoold.settings.errors import UserError
from tests.batch.rig import request, requests
from tests.support import eventually


def error(code):
    return json.dumps({"error": {"code": code, "message": "."}}).encode()


@pytest.mark.parametrize(
    ("status", "body", "retry"),
    [
        (200, b"{}", None),
        (400, error("invalid_request"), None),
        (413, b"<html>", None),
        (200, b"<html>Sign in</html>", Retry.UNAVAILABLE),
        (302, b"", Retry.UNAVAILABLE),
        (408, error("request_timeout"), Retry.UNAVAILABLE),
        (502, b"<html>Bad Gateway</html>", Retry.UNAVAILABLE),
        (502, error("engine_failed"), Retry.ENGINE_FAILED),
        (503, error("no_replica"), Retry.NO_CAPACITY),
        (503, b"no healthy upstream", Retry.UNAVAILABLE),
        (429, error("rate_limit_exceeded"), Retry.RATE_LIMITED),
    ],
)
def test_only_what_is_said_of_the_line_itself_is_its_result(status, body, retry):
    assert retry_for(status, body) == retry


@pytest.mark.parametrize(
    "body", [b'{\r\n "a": "\\n",\n "usage": {"prompt_tokens": -1}\n}\n', b"[]", b'"\xff"', b"{"]
)
def test_any_answer_becomes_one_line_of_json(body):
    result = results.answered(Line("m", b"", 1, 'a"\n', 0, 0), 200, "id", body)
    [line] = map(json.loads, b"".join(result.parts).decode().splitlines())
    assert (line["custom_id"], result.usage) == ('a"\n', (0, 0, 0, 0))
    assert line["error"] or line["response"]["body"] == json.loads(body)


async def test_lines_outlive_their_engines_crash(rig):
    engine = await rig.engine(free=10)
    batch = await rig.user.submit(requests(40))
    await eventually(lambda: len(engine.ended) == 10 and engine.waiting)
    await engine.kill()
    await eventually(lambda: rig.metric("gpupoold_batch_retries_total", reason="engine_failed"))
    await rig.engine()
    assert len((await rig.user.results(batch))[1]) == 40


@pytest.mark.parametrize("status", [404, 500])
async def test_a_line_that_fails_every_engine_is_given_up_alone(start, status):
    rig = await start(stallTimeout="3s")  # for which an engine that has failed gets no batch work
    engine = await rig.engine()
    batch = await rig.user.submit([request("bad", f"status {status}"), *requests(20)])
    _, output, errors = await rig.user.results(batch)
    assert (len(output), errors["bad"]["response"]["status_code"]) == (20, 502)
    assert engine.ended.count(f"status {status}") == MAX_TRIES


async def test_lines_that_an_engine_always_turns_away_hold_up_no_others(start):
    rig = await start("a:sk-a\nb:sk-b\n")
    await rig.engine()
    a, b = await rig.user_with("sk-a"), await rig.user_with("sk-b")
    stuck = await a.submit([request("bad", "status 503"), *requests(20)])
    await eventually(lambda: rig.metric("gpupoold_batch_retries_total", reason="rate_limited"))
    assert len((await b.results(await b.submit(requests(50))))[1]) == 50
    await a.until(stuck, lambda each: each.request_counts.completed == 20)


async def test_a_gateway_that_knows_no_model_yet_fails_no_batch(start):
    rig = await start(models={})
    batch = await rig.user.submit(requests(1))
    await eventually(lambda: rig.metric("gpupoold_batch_batches", status="validating"))
    with pytest.raises(openai.InternalServerError, match="No model is known yet"):
        await rig.user.client.models.list(extra_headers={BATCH_HEADER: "1"})
    await rig.engine()
    assert (await rig.user.ended(batch)).status == "completed"


async def test_a_disk_that_is_nearly_full_keeps_room_to_cancel_and_delete(rig, monkeypatch):
    engine = await rig.engine(free=3)
    batch = await rig.user.submit(requests(10))
    await rig.user.until(batch, lambda each: each.request_counts.completed == 3)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=1 << 20)
    )
    engine.let_go()
    await eventually(lambda: rig.metric("gpupoold_batch_retries_total", reason="storage"))
    with pytest.raises(openai.APIStatusError, match="the disk is full"):
        await rig.user.upload(b"x")
    await rig.user.client.files.delete(batch.input_file_id)
    _, output, errors = await rig.user.results(await rig.user.client.batches.cancel(batch.id))
    assert (len(output), len(errors)) == (3, 7)


async def test_a_model_that_is_gone_is_awaited_for_a_while(rig, monkeypatch):
    monkeypatch.setitem(dispatcher._OF_TEAM, Retry.MODEL_NOT_FOUND, 0.1)
    rig.gateway.gateway.router.catalog.informed = True
    engine = await rig.engine(model="other", free=2)
    batch = await rig.user.submit(requests(6, model="other"))
    await rig.user.until(batch, lambda each: each.request_counts.completed == 2)
    rig.gateway.remove(engine)
    await eventually(
        lambda: rig.metric("gpupoold_batch_retries_total", reason="model_not_found") > 4
    )
    assert (await rig.user.client.batches.retrieve(batch.id)).request_counts.failed == 0
    monkeypatch.setattr(dispatcher, "MODEL_MAY_RETURN", 0)
    _, _, errors = await rig.user.results(batch)
    assert [each["response"]["status_code"] for each in errors.values()] == [404] * 4


async def test_an_answer_that_is_too_large_is_an_error(rig, monkeypatch):
    monkeypatch.setattr(gateway_client, "MAX_REPLY", 2000)
    await rig.engine()
    lines = [request("small"), request("large", max_tokens=900, ignore_eos=True)]
    _, output, errors = await rig.user.results(await rig.user.submit(lines))
    assert ([*output], errors["large"]["error"]["code"]) == (["small"], "request_failed")


async def test_what_a_crash_left_half_written_is_dropped(rig):
    engine = await rig.engine(free=5)
    batch = await rig.user.submit(requests(20))
    await rig.user.until(batch, lambda each: each.request_counts.completed == 5)
    await rig.stop_service()
    for name in {*rig.stored(), "file-upload"} - {batch.input_file_id}:
        with (rig.data / "files" / name).open("ab") as file:
            file.write(b'{"custom_id": "line-19"}\n{"custom_' * 1000)
    await rig.start_service()
    engine.let_go()
    batch, output, _ = await rig.user.results(batch)
    assert (len(output), len(engine.ended)) == (20, 20)
    assert rig.stored() == [batch.input_file_id, batch.output_file_id]


async def test_a_batch_waits_for_the_gateway_and_can_be_cancelled_meanwhile(unstarted):
    rig = await unstarted.start_gateway()
    rig.gateway.url = f"http://127.0.0.1:{rig.group.reserve_port('127.0.0.1')}/v1"
    await rig.start_service()
    batch = await rig.user.submit(requests(3))
    await eventually(lambda: rig.metric("gpupoold_batch_batches", status="validating"))
    batch, _, errors = await rig.user.results(await rig.user.client.batches.cancel(batch.id))
    assert (batch.status, len(errors)) == ("cancelled", 3)


async def test_at_its_share_of_the_cap_a_team_waits_and_another_does_not(start, monkeypatch):
    monkeypatch.setitem(dispatcher._OF_TEAM, Retry.STORAGE, 0.1)
    rig = await start("a:sk-a\nb:sk-b\n", cap=1 << 20)
    await rig.engine()
    a, b = await rig.user_with("sk-a"), await rig.user_with("sk-b")
    ballast = await a.upload(b"x" * 450_000)
    with pytest.raises(openai.APIStatusError, match=r"507.*Delete files"):
        await a.upload(b"x" * 100_000)
    refused = await a.ended(await a.submit(requests(350, "", messages=None)))
    assert refused.errors.data[0].code == "storage_full"
    await a.client.files.delete(refused.input_file_id)

    batch = await a.submit(requests(100, max_tokens=900, ignore_eos=True))
    await eventually(lambda: rig.metric("gpupoold_batch_retries_total", reason="storage"))
    assert len((await b.results(await b.submit(requests(5))))[1]) == 5
    assert sum(path.stat().st_size for path in (rig.data / "files").iterdir()) < 0.82 * (1 << 20)
    await a.client.files.delete(ballast.id)
    assert len((await a.results(batch))[1]) == 100


def later_format(path):
    with closing(sqlite3.connect(path / "batch.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (later_format, "has format 2, and this release reads format 1"),
        (lambda path: (path / "batch.sqlite").unlink(), "has files but no database"),
        (lambda path: (path / "batch.sqlite").write_text("x" * 4096), "not a database"),
    ],
)
def test_a_directory_that_cannot_be_read_is_left_as_it_is(tmp_path, damage, message):
    Directory(tmp_path, 1 << 20).close()
    (kept := tmp_path / "files" / "file-1").write_text("kept")
    damage(tmp_path)
    with pytest.raises(UserError, match=message):
        Directory(tmp_path, 1 << 20)
    assert kept.read_text() == "kept"
