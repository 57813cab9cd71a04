"""Files and batches through a gateway, as the official client uses them."""

import asyncio
import io
import time

import aiohttp
import openai
import pytest
from openai.types import Batch, FileObject

from gpupoold.batch import batches, upload
from tests.batch.rig import CHAT_URL, jsonl, request, requests
from tests.gateway.rig import MODEL, Rig
from tests.support import eventually

BODIES = {
    CHAT_URL: ({"messages": [{"role": "user", "content": "Hello"}]}, "chat.completion"),
    "/v1/completions": ({"prompt": "Hello"}, "text_completion"),
    "/v1/embeddings": ({"input": ["Tell me about the night.", "And the day."]}, "list"),
    "/v1/responses": ({"input": "Hello"}, "response"),
}


@pytest.mark.parametrize("url", BODIES)
async def test_a_batch_runs_on_each_endpoint(rig, url):
    await rig.engine()
    body, kind = BODIES[url]
    lines = [{**each, "url": url, "body": {"model": MODEL, **body}} for each in requests(20)]
    created = await rig.user.submit(lines, url, metadata={"run": "夜"})
    batch, output, errors = await rig.user.results(created)

    assert (created.status, batch.status, errors) == ("validating", "completed", {})
    assert (batch.model, batch.metadata, batch.error_file_id) == (MODEL, {"run": "夜"}, None)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.expires_at == batch.created_at + 24 * 3600
    replies = [each["response"] for each in output.values()]
    assert {(each["status_code"], each["body"]["object"]) for each in replies} == {(200, kind)}
    assert len({each["request_id"] for each in replies}) == 20
    assert batch.usage.total_tokens == sum(r["body"]["usage"]["total_tokens"] for r in replies) > 0
    # The client's types are generated from OpenAI's specification, but it does not check them.
    file = await rig.user.client.files.retrieve(batch.output_file_id)
    for shown, model in ((created, Batch), (batch, Batch), (file, FileObject)):
        assert not model.model_validate(shown.to_dict(), strict=True).model_extra
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 30 * 24 * 3600)


async def test_a_request_that_is_refused_goes_to_the_error_file_with_its_answer(rig):
    await rig.engine()
    batch = await rig.user.submit([request("good"), request("bad", messages=[])])
    batch, output, errors = await rig.user.results(batch)
    reply = errors["bad"]["response"]
    assert (batch.status, [*output], errors["bad"]["error"]) == ("completed", ["good"], None)
    assert (reply["status_code"], reply["body"]["error"]["param"]) == (400, "messages")


async def test_a_bad_file_fails_its_batch_with_each_line_and_cause_and_runs_nothing(rig):
    engine = await rig.engine()
    data = jsonl([request("a"), request("a"), request("b", model="nope")]) + b'\n{"custom_id":\n'
    batch = await rig.user.ended(await rig.user.submit(data))
    assert (batch.status, batch.request_counts.total, engine.bodies) == ("failed", 0, [])
    assert [(each.line, each.code) for each in batch.errors.data] == [
        (2, "duplicate_custom_id"),
        (3, "model_not_found"),
        (5, "invalid_json_line"),
    ]
    assert Batch.model_validate(batch.to_dict(), strict=True).failed_at
    assert (await rig.user.client.files.content(batch.input_file_id)).content == data


async def test_one_batch_may_ask_for_several_models(rig):
    engines = [await rig.engine(), await rig.engine(model="other")]
    batch = await rig.user.submit([*requests(3), *requests(2, "other", model="other")])
    batch, output, _ = await rig.user.results(batch)
    assert (batch.model, len(output), [len(each.ended) for each in engines]) == (None, 5, [3, 2])


async def test_a_cancelled_batch_keeps_what_was_done_and_frees_the_engine(rig):
    engine = await rig.engine(free=5)
    batch = await rig.user.submit(requests(40))
    await rig.user.until(batch, lambda each: each.request_counts.completed == 5)
    assert (await rig.user.client.batches.cancel(batch.id)).status == "cancelling"
    batch, output, errors = await rig.user.results(batch)
    assert (batch.status, sorted(output)) == ("cancelled", sorted(engine.ended))
    assert {(e["error"]["code"], e["response"]) for e in errors.values()} == {
        ("batch_cancelled", None)
    }
    await eventually(lambda: engine.running + engine.waiting, [])
    assert await rig.user.client.batches.cancel(batch.id) == batch


async def test_an_expired_batch_keeps_what_was_done(rig, monkeypatch):
    await rig.engine(free=3)
    monkeypatch.setattr("gpupoold.batch.lifecycle._CLOCK_CHECK", 0.05)
    batch = await rig.user.submit(requests(10), window="7d")
    await rig.user.until(batch, lambda each: each.request_counts.completed == 3)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 7 * 24 * 3600)
    batch, output, errors = await rig.user.results(batch)
    assert (batch.status, len(output), batch.expired_at >= batch.expires_at) == ("expired", 3, True)
    assert {each["error"]["code"] for each in errors.values()} == {"batch_expired"}
    with pytest.raises(openai.ConflictError, match="has ended as expired"):
        await rig.user.client.batches.cancel(batch.id)


async def test_files_and_ended_batches_expire_and_their_space_is_freed(start, monkeypatch):
    monkeypatch.setattr("gpupoold.batch.service._TIDY_EVERY", 0.05)
    rig, hour = await start(), {"anchor": "created_at", "seconds": 3600}
    await rig.engine()
    await rig.user.upload(requests(1), expires_after=hour)
    batch = await rig.user.ended(await rig.user.submit(requests(1), output_expires_after=hour))
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 3601)
    assert [each.id async for each in rig.user.client.files.list()] == [batch.input_file_id]
    await eventually(rig.stored, [batch.input_file_id])
    monkeypatch.setattr(time, "time", lambda: real() + 31 * 24 * 3600)
    await eventually(lambda: (rig.stored(), rig.metric("gpupoold_batch_stored_bytes")), ([], 0))
    assert (await rig.user.client.batches.list()).data == []


async def test_a_batch_outlives_the_deletion_of_its_input(start, monkeypatch):
    monkeypatch.setattr("gpupoold.batch.service._TIDY_EVERY", 0.05)
    engine = await (rig := await start()).engine(free=0)
    batch = await rig.user.submit(requests(50))
    assert (await rig.user.client.files.delete(batch.input_file_id)).deleted
    with pytest.raises(openai.NotFoundError):
        await rig.user.client.files.retrieve(batch.input_file_id)
    engine.let_go()
    batch, output, _ = await rig.user.results(batch)
    assert len(output) == 50
    await eventually(rig.stored, [batch.output_file_id])


async def test_lists_are_paged_newest_first_even_while_their_items_are_deleted(rig):
    client, made = rig.user.client, [await rig.user.submit(b"x") for _ in range(5)]
    files = [each.input_file_id for each in made]
    assert [each.id async for each in client.batches.list(limit=2)] == [b.id for b in made[::-1]]
    assert [each.id async for each in client.files.list(order="asc", limit=3)] == files
    assert (await client.files.list(purpose="batch_output")).data == []
    for batch in made:
        await rig.user.ended(batch)
    deleted = [(await client.files.delete(each.id)).id async for each in client.files.list(limit=2)]
    assert (deleted, rig.stored()) == (files[::-1], [])


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input_file_id": "file-none"}, "input_file_id"),
        ({"input_file_id": None}, "input_file_id"),
        ({"endpoint": "/v1/moderations"}, "endpoint"),
        *(({"completion_window": w}, "completion_window") for w in ("soon", "0", "31d", "24", 24)),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata"),
        ({"output_expires_after": {"anchor": "created_at"}}, "output_expires_after.seconds"),
    ],
)
async def test_a_bad_batch_is_refused_with_its_field(rig, change, param):
    file = await rig.user.upload(requests(1))
    fields = {"input_file_id": file.id, "endpoint": CHAT_URL, "completion_window": "24h"}
    with pytest.raises(openai.BadRequestError) as refusal:
        await rig.user.client.batches.create(**fields | change)
    assert refusal.value.param == param
    assert (await rig.user.client.batches.list()).data == []


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"purpose": "fine-tune"}, "purpose"),
        ({"file": ("empty.jsonl", b"")}, "file"),
        ({"expires_after": {"anchor": "created_at", "seconds": 5}}, "expires_after[seconds]"),
    ],
)
async def test_a_bad_upload_is_refused_and_leaves_nothing(rig, change, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        await rig.user.client.files.create(**{"file": ("a", b"{}"), "purpose": "batch"} | change)
    assert (refusal.value.param, rig.stored()) == (param, [])


PART = b'--b\r\nContent-Disposition: form-data; name="%b"; filename="%b"\r\n\r\n%b\r\n'
PURPOSE = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (PART % (b"file", b"../../\xff<x>", b"{}") + PURPOSE + b"--b--\r\n", 200),
        (PURPOSE + PART % (b"file", b"a", b"cut short"), 400),
        (PURPOSE + PART % (b"file", b"a", b"{}") * 2 + b"--b--\r\n", 400),
        (PURPOSE * 17 + PART % (b"file", b"a", b"{}") + b"--b--\r\n", 400),
        (PART % (b"purpose", b"a", b"x" * 300) + b"--b--\r\n", 400),
        (b"--b\r\n" + b"A: b\r\n" * 100_000, 400),
        (b"--b\r\n" + b"A" * 1_000_000, 400),
        (b"no form", 400),
    ],
    ids=range(8),
)
async def test_any_form_is_stored_whole_or_not_at_all(rig, body, status):
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    url = f"{rig.gateway.url}/files"
    async with aiohttp.request("POST", url, data=io.BytesIO(body), headers=headers) as reply:
        answer = await reply.json()
    assert (reply.status, rig.stored()) == (status, [answer["id"]] if status == 200 else [])


@pytest.mark.parametrize("limit", ["MAX_FILE", "_MAX_FORM"])
async def test_a_file_past_the_limit_gets_its_error_while_it_is_still_sent(rig, monkeypatch, limit):
    monkeypatch.setattr(upload, limit, 1 << 20)
    with pytest.raises(openai.APIStatusError, match="413 - The file is larger"):
        await rig.user.upload(b"x" * (40 << 20))
    for url in (rig.gateway.url, rig.url):  # this client reads nothing until it has sent all
        with (
            openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
            pytest.raises(openai.APIStatusError, match="413 - The file is larger"),
        ):
            await asyncio.to_thread(client.files.create, file=b"x" * (40 << 20), purpose="batch")
    assert rig.stored() == []


async def test_a_connection_that_ends_after_an_error_says_so(rig):
    async with aiohttp.request("GET", f"{rig.gateway.url}/batches/none") as reply:
        assert (reply.status, reply.headers["Connection"]) == (404, "close")


async def test_a_file_larger_than_the_gateways_own_limits_passes_through_it(start):
    rig, data = await start(maxBodySize="1Mi", maxBufferedSize="2Mi"), bytes(range(256)) * 40_000
    file = await rig.user.upload(data)
    assert (file.bytes, file.filename) == (len(data), "in.jsonl")
    assert (await rig.user.client.files.content(file.id)).content == data


async def test_a_team_has_a_limit_of_unfinished_batches(rig, monkeypatch):
    monkeypatch.setattr(batches, "MAX_UNFINISHED", 1)
    first = await rig.user.submit(requests(1))
    with pytest.raises(openai.RateLimitError):
        await rig.user.submit(requests(1))
    await rig.user.results(await rig.user.client.batches.cancel(first.id))
    await rig.user.submit(requests(1))


async def test_a_gateway_says_when_it_has_no_batch_service_or_cannot_reach_it(unstarted):
    with pytest.raises(openai.NotFoundError, match="The routes are"):
        await (await Rig.start(unstarted.stack)).client.batches.list()
    with pytest.raises(openai.InternalServerError, match="cannot be reached"):
        await (await unstarted.start_gateway()).user.upload(requests(1))
