"""Teams, as their clients meet them."""

import asyncio
import time
from types import SimpleNamespace

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web
from structlog.testing import capture_logs

from gpupoold.api.schema.convert import read_settings
from gpupoold.gateway.auth.authenticator import Caller
from gpupoold.gateway.service import Gateway
from gpupoold.gateway.settings import Settings, Team
from gpupoold.gateway.teams import admission
from gpupoold.gateway.teams.membership import member_of
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import load_overlay
from tests.gateway.rig import CHAT, MODEL, Reading
from tests.gateway.teams.callers import IN_FLIGHT, ask, status
from tests.support import eventually

REFUSED = "gpupoold_gateway_refused_total"
TOKENS = "gpupoold_gateway_team_tokens_total"


@pytest.mark.parametrize(
    ("caller", "label", "account"),
    [
        (Caller("both"), "both", "team:both"),
        (Caller("oidc", ("other", "both", "people")), "both", "team:both"),
        (Caller("robots"), "robots", "team:robots"),
        (Caller("oidc", ("robots",)), "default", "tokens:robots"),
        (Caller("people"), "default", "keys:people"),
        (Caller("oidc", ("default", "people")), "people", "team:people"),
        (Caller("oidc", ("one", "two")), "default", "tokens:"),
        (Caller("oidc", ()), "default", "tokens:"),
    ],
)
def test_who_is_in_which_team(caller, label, account):
    teams = {"both": Team(), "robots": Team(only="keys"), "people": Team(only="tokens")}
    member = member_of({**teams, "default": Team(max_requests=1), "oidc": Team()}, caller)
    assert (member.label, member.account) == (label, account)
    assert member.team.max_requests == (1 if label == "default" else None)


async def test_another_teams_model_is_as_if_it_did_not_exist(start, keys):
    rig = await start(keys_file=keys, teams={"a": {"models": ["sandbox/*"]}, "b": {"models": []}})
    await rig.engine()
    secret = await rig.engine(model="secret")

    async def listed(key):
        return [model.id async for model in (await rig.client_with(key)).models.list()]

    assert [await listed(key) for key in "abc"] == [[MODEL], [], [MODEL, "secret"]]
    hidden, absent = await ask(rig, "a", model="secret"), await ask(rig, "a", model="made-up")
    assert (hidden.status_code, hidden.json(), secret.taken) == (404, absent.json(), 0)
    with pytest.raises(openai.NotFoundError):
        await (await rig.client_with("a")).models.retrieve("secret")
    assert [await status(rig, key) for key in ("a", "b", "c", "wrong")] == [200, 404, 200, 401]
    assert {(*s.labels.values(), s.value) for s in rig.samples(REFUSED) if s.value} == {
        ("model_not_allowed", "a", 2),
        ("model_not_found", "a", 1),
        ("model_not_allowed", "b", 1),
        ("invalid_api_key", "none", 1),
    }


async def test_past_its_rate_a_team_gets_429_and_others_do_not(start, keys):
    limit = {"requestsPerMinute": 1}
    rig = await start(keys_file=keys, teams={"a": limit, "b": {}, "default": limit})
    await rig.engine()
    with capture_logs() as lines:
        first, second = await ask(rig, "a"), await ask(rig, "a")
    assert lines[-1]["reason"] == "requests_per_minute"
    assert (first.status_code, first.headers["x-ratelimit-remaining-requests"]) == (200, "0")
    assert (second.status_code, second.headers["x-ratelimit-limit-requests"]) == (429, "1")
    assert 0 < int(second.headers["Retry-After"]) <= 60
    assert second.json()["error"]["code"] == "rate_limit_exceeded"
    assert [await status(rig, key) for key in "bbcdcd"] == [200] * 4 + [429] * 2
    assert rig.metric(REFUSED, reason="requests_per_minute", team="default") == 2


async def test_anthropics_client_gets_its_own_errors_with_the_request_id(start, keys):
    rig = await start(keys_file=keys, teams={"a": {"requestsPerMinute": 1}})
    await rig.engine()
    options = {"base_url": f"http://{rig.address}", "api_key": "a", "max_retries": 0}
    async with anthropic.AsyncAnthropic(**options) as client:
        reply = await client.messages.create(**CHAT, max_tokens=5)
        with pytest.raises(anthropic.RateLimitError) as refusal:
            await client.messages.create(**CHAT, max_tokens=5)
    assert refusal.value.request_id and refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "rate_limit_error"
    assert rig.metric(TOKENS) == reply.usage.input_tokens + reply.usage.output_tokens


async def test_a_hang_up_frees_its_place_and_is_charged_though_no_usage_was_asked(start, keys):
    rig = await start(keys_file=keys, teams={"a": {"maxRequests": 1}, "b": {"tokensPerMinute": 2}})
    engine = await rig.engine(steps=0)
    for key, after in (("a", 200), ("b", 429)):
        engine.allow(20)
        reading = Reading(await rig.client_with(key), CHAT)
        await eventually(lambda r=reading: engine.held and len(r.chunks) > 15)
        assert await status(rig, key) == 429
        reading.hang_up()
        await eventually(lambda: rig.metric(IN_FLIGHT) + engine.in_flight, 0)
        assert 15 <= rig.metric(TOKENS, team=key, kind="completion") < 20
        engine.allow()
        assert await status(rig, key) == after


async def test_a_prompt_is_charged_by_its_size_if_the_client_leaves_before_any_reply(start, keys):
    rig = await start(keys_file=keys, teams={"a": {"tokensPerMinute": 100}})
    engine = await rig.engine(steps=0)
    asking = asyncio.create_task(ask(rig, "a", messages=[{"role": "user", "content": "x" * 4000}]))
    await eventually(lambda: engine.held)
    asking.cancel()
    await eventually(lambda: 1000 <= rig.metric(TOKENS, kind="prompt") < 1100)
    assert await status(rig, "a") == 429


@pytest.mark.parametrize(
    ("limit", "size", "admitted"),
    [
        ({"maxRequests": 10}, 1, 8),
        ({"maxWaiting": 10}, 1, 8),
        ({"maxBufferedSize": "1Mi"}, 100_000, 8),
    ],
)
async def test_a_flood_leaves_room_in_the_gateways_own_limits(start, keys, limit, size, admitted):
    rig = await start(keys_file=keys, teams={"a": {}}, **limit)
    messages, flood = [{"role": "user", "content": "x" * size}], []
    for count in range(1, admitted + 1):
        flood.append(asyncio.create_task(status(rig, "a", messages=messages)))
        await eventually(lambda: rig.metric(IN_FLIGHT), count)
    refused = await ask(rig, "a", messages=messages)
    assert (refused.status_code, "its share" in refused.text) == (503, True)
    other = asyncio.create_task(status(rig, "b", messages=messages))
    await eventually(lambda: rig.metric(IN_FLIGHT), admitted + 1)
    await rig.engine()
    assert set(await asyncio.gather(other, *flood)) == {200}


@pytest.mark.parametrize("teams", [{"a": {}}, {}])
async def test_a_quiet_team_is_queued_before_a_flood_that_a_drain_has_moved(start, keys, teams):
    async def queueing(request):
        if request.method == "GET":
            return web.Response()
        body = await request.json()
        queue.append((body["priority"], body["user"]))
        return await asyncio.Future()

    rig, queue = await start(keys_file=keys, teams=teams), []
    reclaimed = await rig.engine(steps=0)
    client = await rig.client_with("a")
    greedy = {**CHAT, "user": "flood", "extra_body": {"priority": -5}}
    readings = [Reading(client, greedy) for _ in range(30)]
    await eventually(lambda: reclaimed.held, 30)
    rig.lend(queueing, await rig.server(queueing))
    for _, replica in rig.gateway.router.replicas():
        replica.takes_priority = True
    rig.drain(reclaimed)
    await eventually(lambda: len(queue), 30)
    readings.append(Reading(await rig.client_with("b"), {**CHAT, "user": "quiet"}))
    await eventually(lambda: len(queue), 31)

    order = [user for _, user in sorted(queue, key=lambda each: each[0])]
    assert order.index("quiet") in (range(10) if teams else [30])
    assert all(priority > 0 if teams else priority == 0 for priority, _ in queue)
    for reading in readings:
        reading.hang_up()


async def test_a_request_for_an_adapter_passes_a_flood_of_its_model(start, keys, monkeypatch):
    async def queueing(request):
        if request.method == "GET":
            return web.Response()
        priorities.append((await request.json())["priority"])
        return await asyncio.Future()

    rig, priorities, readings = await start(keys_file=keys, teams={"a": {}}), [], []
    clock = SimpleNamespace(monotonic=time.monotonic, time=lambda: 2e9 + 60 * len(readings))
    monkeypatch.setattr(admission, "time", clock)
    rig.lend(queueing, await rig.server(queueing))
    rig.change(queueing, served_names={MODEL: MODEL, "adapter": "adapter"})
    for _, replica in rig.gateway.router.replicas():
        replica.takes_priority = True
    for key, fields in (("a", {"n": 100}), ("a", {}), ("b", {"model": "adapter"})):
        readings.append(Reading(await rig.client_with(key), CHAT | fields))
        await eventually(lambda: len(priorities), len(readings))
    assert priorities[2] < priorities[1]
    for reading in readings:
        reading.hang_up()


async def test_an_edit_applies_at_once_and_a_bad_one_changes_nothing(start, keys, tmp_path):
    (folder := tmp_path / "settings").mkdir()
    rig, path = await start(keys_file=keys), folder / "teams.yaml"
    await rig.engine()
    following = asyncio.create_task(rig.gateway.follow(load_overlay(folder)))
    with capture_logs() as lines:
        path.write_text("gateway: {teams: {a: {models: []}}}")
        await eventually(lambda: status(rig, "a"), 404)
        assert rig.metric("gpupoold_gateway_config_valid") == 1
        path.write_text("gateway: {teams: {a: {requestPerMinute: 5}}}")
        await eventually(lambda: rig.metric("gpupoold_gateway_config_valid"), 0)
    assert await status(rig, "a") == 404
    assert any("gateway.teams.a.requestPerMinute" in line.get("cause", "") for line in lines)
    assert any("need a restart" in line["event"] for line in lines)  # the rig's own settings
    following.cancel()


def test_losing_the_last_team_is_a_warning():
    teams = Gateway(Settings(teams={"a": Team()})).teams
    with capture_logs() as lines:
        for changed in ({"b": Team()}, {}, {}):
            teams.change(changed)
    assert [line["log_level"] for line in lines] == ["warning"]


async def test_with_no_teams_there_is_no_limit_and_no_sign_of_one(rig):
    await rig.engine()
    async with aiohttp.request("POST", f"{rig.url}/chat/completions", json=CHAT) as response:
        assert response.status == 200
        assert not [name for name in response.headers if "ratelimit" in name.lower()]
    assert not rig.samples(TOKENS) and not rig.samples(IN_FLIGHT)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("teams: {a: {maxRequests: 0}}", "gateway.teams.a.maxRequests: must be"),
        ("teams: {a: {models: Qwen/*}}", "gateway.teams.a.models: must be a list"),
        ("teams: {a: {only: people}}", "gateway.teams.a.only: "),
        ("corsOrigins: ['https://a.invalid/']", r"corsOrigins\[0\]: .*no path"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, block, message):
    (tmp_path / "10.yaml").write_text(f"gateway: {{{block}}}")
    with pytest.raises(UserError, match=message):
        read_settings(load_overlay(tmp_path), "gateway", Settings)
