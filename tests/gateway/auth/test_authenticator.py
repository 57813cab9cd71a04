"""API keys and single sign-on."""

import asyncio
import time
from pathlib import Path

import openai
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from structlog.testing import capture_logs

from gpupoold.api.schema.convert import read_settings
from gpupoold.gateway.auth.keys import ClientKeys, FallbackKey
from gpupoold.gateway.settings import Settings
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import load_overlay
from tests.gateway.issuer import Issuer
from tests.gateway.rig import CHAT, MODEL
from tests.support import eventually

EXAMPLES = Path(__file__).parents[3] / "deploy" / "overlays"


async def status(rig, key):
    try:
        await (await rig.client_with(key)).models.list()
    except openai.APIStatusError as error:
        return error.status_code
    return 200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_however_it_was_saved(tmp_path, encoding):
    lines = ["# keys", "", "bare", " Équipe A : sk-a ", "b:sk:b", "empty:", ":x", "two words"]
    (path := tmp_path / "keys").write_text("\r\n".join(lines), encoding)
    keys = ClientKeys(path)
    names = {"bare": "unnamed", "sk-a": "Équipe A", "sk:b": "b"}
    assert {key: keys.name_of(key) for key in names} == names
    for wrong in ("", "sk-", "b", "b:sk:b", "empty", "empty:", "x", ":x", "# keys", "\udcff"):
        assert keys.name_of(wrong) is None


def test_a_fallbacks_key_file_holds_one_key(tmp_path):
    (path := tmp_path / "key").write_text("first\nsecond\n")
    with pytest.raises(UserError, match="must hold one ASCII key"):
        FallbackKey(path)


async def test_keys_follow_their_file_and_name_the_tokens_used(start, tmp_path):
    path = tmp_path / "keys"
    rig = await start(keys_file=path)
    await rig.engine()
    assert await status(rig, "sk-a") == 401

    path.write_text("team-a:sk-a\n")
    await eventually(lambda: status(rig, "sk-a"), 200)
    reply = await (await rig.client_with("sk-a")).chat.completions.create(**CHAT)
    with pytest.raises(openai.AuthenticationError):
        await rig.client.chat.completions.create(**CHAT)
    tokens = {"key": "team-a", "model": MODEL, "kind": "completion"}
    await eventually(
        lambda: rig.metric("gpupoold_gateway_tokens_total", **tokens), reply.usage.completion_tokens
    )

    path.write_text("")
    await eventually(lambda: status(rig, "sk-a"), 401)


@pytest.fixture
async def issuer(rig):
    issuer = Issuer()
    issuer.url = f"http://127.0.0.1:{await rig.server(issuer.handle)}"
    issuer.settings = {"issuer": issuer.url, "audience": "gpupoold"}
    return issuer


async def test_only_the_issuers_current_tokens_for_us_are_accepted(start, issuer, tmp_path):
    (path := tmp_path / "keys").write_text("sk-a")
    rig = await start(keys_file=path, oidc=issuer.settings)
    good = [issuer.token(), issuer.token(aud=["other", "gpupoold"]), "sk-a"]
    bad = {
        "expired": issuer.token(exp=time.time() - 3600),
        "never expires": issuer.token(exp=None),
        "expires at infinity": issuer.token(exp=float("inf")),
        "not yet valid": issuer.token(nbf=time.time() + 3600),
        "another audience": issuer.token(aud="other"),
        "another issuer": issuer.token(iss=issuer.url[:-1]),
        "another's signature": issuer.token(key=rsa.generate_private_key(65537, 2048)),
        "a shared secret": issuer.token(key="s" * 32, algorithm="HS256"),
        "unsigned": issuer.token(key="", algorithm="none"),
        "not a token": "sk-b",
    }
    assert [await status(rig, token) for token in good] == [200] * 3
    assert {name: await status(rig, token) for name, token in bad.items()} == dict.fromkeys(
        bad, 401
    )


@pytest.mark.parametrize(
    ("claim", "claims", "in_team"),
    [
        ("groups", {"groups": ["staff", None, "research"]}, True),
        ("realm.roles", {"realm": {"roles": "research"}}, True),
        ("https://a.invalid/team", {"https://a.invalid/team": "research"}, True),
        ("groups", {"groups": {"research": True}, "sub": "research"}, False),
        (None, {"groups": "research", "sub": "research"}, False),
    ],
)
async def test_a_token_is_in_the_team_that_the_chosen_claim_names(
    start, issuer, claim, claims, in_team
):
    teams = {"research": {}, "default": {"models": []}}
    rig = await start(oidc={**issuer.settings, "teamClaim": claim}, teams=teams, models={"m": {}})
    models = await (await rig.client_with(issuer.token(**claims))).models.list()
    assert bool(models.data) == in_team


async def test_a_new_signing_key_is_fetched_once_and_outlasts_an_outage(start, issuer, monkeypatch):
    monkeypatch.setattr("gpupoold.gateway.auth.oidc._COOLDOWN", 600)
    rig = await start(oidc=issuer.settings)
    await eventually(lambda: issuer.fetches)
    old = issuer.token()
    assert await status(rig, old) == 200

    issuer.keys = {"second": ec.generate_private_key(ec.SECP256R1())}
    assert await status(rig, issuer.token("second")) == 200
    assert [await status(rig, old) for _ in range(3)] == [401] * 3
    assert issuer.fetches == 2

    issuer.up = False
    assert await status(rig, issuer.token("second")) == 200
    assert await status(await start(oidc=issuer.settings), issuer.token("second")) == 503


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"secret\r\n\r\n", "the reply is not HTTP"),
        (b"HTTP/1.0 200 OK\r\nSet-Cookie: secret\0\r\n\r\n", "the reply is not HTTP"),
        (b"HTTP/1.0 200 OK\r\n\r\nsecret", "is not a JSON object"),
        (b'HTTP/1.0 200 OK\r\n\r\n{"issuer": ["secret"]}', "names no issuer"),
        (b'HTTP/1.0 200 OK\r\n\r\n{"issuer": "https://a.invalid"}', "itself https://a.invalid:"),
    ],
)
async def test_a_providers_odd_answer_is_logged_in_our_own_words(start, answer, cause):
    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as provider:
        url = f"http://127.0.0.1:{provider.sockets[0].getsockname()[1]}"
        with capture_logs() as lines:
            await start(oidc={"issuer": url, "audience": "a"})
            await eventually(lambda: any(cause in line.get("cause", "") for line in lines))
    assert "secret" not in str(lines)


def test_the_example_overlays_are_valid():
    settings = read_settings(load_overlay(EXAMPLES), "gateway", Settings)
    assert settings.oidc.audience == "gpupoold"
    assert [len(model.fallbacks) for model in settings.models.values()] == [2]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("oidc: {}", "gateway.oidc.issuer: is required; gateway.oidc.audience: is required"),
        ("oidc: {issuer: 'http://sso.invalid', audience: a}", "issuer: must be an https URL"),
        ("models: {m: {fallbacks: [{url: 'https://u:pw@a.invalid'}]}}", "with no password"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(tmp_path, block, message):
    (tmp_path / "10.yaml").write_text(f"gateway: {{{block}}}")
    with pytest.raises(UserError, match=f"10.yaml: .*{message}$"):
        read_settings(load_overlay(tmp_path), "gateway", Settings)
