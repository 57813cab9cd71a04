"""Who sees what, and for whom a batch runs."""

import openai
import pytest

from gpupoold.batch import dispatcher
from gpupoold.batch.gateway_client import Retry
from gpupoold.batch.owners import access_of
from gpupoold.gateway.auth.authenticator import CALLER_HEADER, Caller
from gpupoold.gateway.settings import Team
from tests.batch.rig import CHAT_URL, requests
from tests.gateway.issuer import Issuer
from tests.gateway.rig import CHAT, MODEL, Rig, client_of
from tests.support import eventually

KEYS = "a:sk-a\na:sk-a2\nb:sk-b\n"
WITH_ITS_OWN = KEYS + "gpupoold-batch:sk-own\n"


def token(subject, *claimed):
    return Caller("oidc", claimed, subject)


@pytest.mark.parametrize(
    ("maker", "reader", "teams", "sees"),
    [
        (Caller("a"), Caller("a"), {}, True),
        (Caller("a"), Caller("b"), {}, False),
        (Caller("a"), token("ann", "a"), {}, False),
        (Caller("a"), token("ann", "x", "a"), {"a": Team()}, True),
        (token("ann", "a"), Caller("a"), {"a": Team()}, True),
        (Caller("a"), token("ann", "a"), {"a": Team(only="keys")}, False),
        (token("ann", "a"), Caller("a"), {"a": Team(only="tokens")}, False),
        (token("ann", "a"), token("bob", "a"), {}, True),
        (token("ann"), token("bob"), {}, False),
        (token("ann", "x", "y"), token("bob", "x", "y"), {"default": Team()}, False),
        (token("ann", "x", "y"), token("ann", "x"), {"x": Team()}, True),
        (token("a"), Caller("a"), {"a": Team()}, False),
    ],
)
def test_who_sees_what_was_made_before_the_teams_were_set(maker, reader, teams, sees):
    assert (access_of({}, maker).submitter.owner in access_of(teams, reader).sees) == sees


async def test_a_team_finds_nothing_of_anothers(start):
    rig = await start(KEYS)
    await rig.engine()
    a, mate, b = [await rig.user_with(key) for key in ("sk-a", "sk-a2", "sk-b")]
    batch, output, _ = await mate.results(await a.submit(requests(2)))
    files, batches = b.client.files, b.client.batches
    assert (len(output), (await files.list()).data, (await batches.list()).data) == (2, [], [])
    for call, id in [
        *((each, batch.id) for each in (batches.retrieve, batches.cancel)),
        *((each, batch.output_file_id) for each in (files.retrieve, files.content, files.delete)),
    ]:
        with pytest.raises(openai.NotFoundError):
            await call(id)
    with pytest.raises(openai.BadRequestError, match="not a file of yours"):
        await batches.create(
            input_file_id=batch.input_file_id, endpoint=CHAT_URL, completion_window="24h"
        )
    async with client_of(rig.url, "sk-wrong") as stranger:
        with pytest.raises(openai.AuthenticationError):
            await stranger.files.list()
    assert not any(b"sk-a" in path.read_bytes() for path in rig.data.rglob("*") if path.is_file())


@pytest.mark.parametrize("keys", [KEYS, WITH_ITS_OWN], ids=["theirs", "its own"])
async def test_a_teams_models_and_count_of_tokens_apply(start, keys):
    rig = await start(keys, teams={"a": {}, "b": {"models": ["other"]}})
    await rig.engine()
    a, b = await rig.user_with("sk-a"), await rig.user_with("sk-b")
    refused, batch = (
        await b.ended(await b.submit(requests(1))),
        await a.ended(await a.submit(requests(30))),
    )
    assert [each.code for each in refused.errors.data] == ["model_not_found"]
    for name, labels in (("team_tokens", {"team": "a"}), ("tokens", {"key": "a"})):
        counted = rig.gateway.metric(f"gpupoold_gateway_{name}_total", **labels)
        assert counted == batch.usage.total_tokens > 0
    assert rig.metric("gpupoold_batch_requests_total", team="a", outcome="completed") == 30


@pytest.mark.parametrize(
    ("keys", "running"), [(KEYS, 3), (WITH_ITS_OWN, 20)], ids=["theirs", "own"]
)
async def test_a_batch_never_uses_up_its_teams_limits(start, keys, running):
    rig = await start(keys, teams={"a": {"maxRequests": 6}})
    engine, a = await rig.engine(places=20, free=0), await rig.user_with("sk-a")
    batch = await a.submit(requests(40))
    await eventually(
        lambda: len(engine.running) == running and rig.metric("gpupoold_batch_retries_total")
    )
    assert (await a.client.embeddings.create(model=MODEL, input="text")).data
    engine.let_go()
    assert len((await a.results(batch))[1]) == 40


async def test_waiting_for_a_replica_uses_none_of_a_teams_requests(start):
    rig = await start(KEYS, teams={"a": {"requestsPerMinute": 20}})
    a = await rig.user_with("sk-a")
    await a.submit(requests(1))
    await eventually(lambda: rig.metric("gpupoold_batch_retries_total", reason="no_capacity") >= 3)
    await rig.stop_service()
    await rig.engine()
    reply = await a.client.chat.completions.with_raw_response.create(**CHAT)
    assert reply.headers["x-ratelimit-remaining-requests"] == "19"


async def test_only_the_services_key_speaks_for_others(start):
    rig = await start(WITH_ITS_OWN, teams={"a": {}, "b": {"models": []}})
    for key, name, models in (("sk-b", "a", []), ("sk-own", "b", []), ("sk-own", "a", [MODEL])):
        client, headers = await rig.gateway.client_with(key), {CALLER_HEADER: f'["{name}",null]'}
        assert [each.id async for each in client.models.list(extra_headers=headers)] == models


async def test_a_batch_stops_with_its_last_key_and_goes_on_with_a_new_one(start, monkeypatch):
    monkeypatch.setitem(dispatcher._OF_TEAM, Retry.UNAUTHORIZED, 0.1)
    rig = await start(WITH_ITS_OWN)
    await (await rig.user_with("sk-a")).submit(requests(3))
    await eventually(lambda: rig.metric("gpupoold_batch_pending_requests"), 3)
    rig.keys.write_text("gpupoold-batch:sk-own\n")
    await eventually(lambda: rig.metric("gpupoold_batch_retries_total", reason="unauthorized"))
    rig.keys.write_text("a:sk-new\ngpupoold-batch:sk-own\n")
    engine = await rig.engine()
    await eventually(lambda: len(engine.ended), 3)
    await eventually(lambda: rig.metric("gpupoold_batch_ended_total", outcome="completed"))


@pytest.mark.parametrize("keys", [KEYS, WITH_ITS_OWN], ids=["no key", "its own key"])
async def test_a_batch_of_a_token_runs_for_its_team_or_says_what_is_missing(unstarted, start, keys):
    issuer = Issuer()
    issuer.url = (
        f"http://127.0.0.1:{await (await Rig.start(unstarted.stack)).server(issuer.handle)}"
    )
    oidc = {"issuer": issuer.url, "audience": "gpupoold", "teamClaim": "groups"}
    rig = await start(keys, oidc=oidc, teams={"équipe": {}, "default": {"models": []}})
    await rig.engine()
    user = await rig.user_with(issuer.token(sub="ann", groups=["all", "équipe"]))
    batch = await user.ended(await user.submit(requests(2)))
    if keys == KEYS:
        assert "one named gpupoold-batch" in batch.errors.data[0].message
    else:
        tokens = rig.gateway.metric("gpupoold_gateway_team_tokens_total", team="équipe")
        assert tokens == batch.usage.total_tokens > 0
    with pytest.raises(openai.PermissionDeniedError, match="neither one team nor a subject"):
        await (await rig.user_with(issuer.token())).client.files.list()
