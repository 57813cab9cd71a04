"""Limits that gateways share through a real Valkey."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

import pytest
import trustme
from structlog.testing import capture_logs

from gpupoold.gateway.service import Gateway
from gpupoold.gateway.settings import Settings, Team
from gpupoold.gateway.teams import shared
from gpupoold.gateway.teams.account import Account
from gpupoold.settings.errors import UserError
from tests.gateway import rig as rigs
from tests.gateway.teams.callers import IN_FLIGHT, status
from tests.support import eventually

UP = "gpupoold_gateway_redis_up"


@pytest.fixture
async def gateway(valkey, keys, monkeypatch):
    """Starts one, with an engine. A busy machine must not pass for a slow server."""
    for name in ("_PATIENCE", "_TIMEOUT", "_LEASE"):
        monkeypatch.setattr(shared, name, 600)
    monkeypatch.setattr(shared, "_FRESH", 0.1)

    async def start(url=None, up=1, **limits):
        monkeypatch.setattr(rigs, "Gateway", partial(Gateway, redis_url=url or valkey.url))
        rig = await rigs.Rig.start(stack, keys_file=keys, teams=dict.fromkeys("abcd", limits))
        rig.only = await rig.engine()
        await eventually(lambda: rig.metric(UP), up)
        return rig

    async with AsyncExitStack() as stack:
        yield start


async def test_a_burst_over_several_gateways_gets_just_the_limit(gateway):
    gateways = [await gateway(maxRequests=5) for _ in range(3)]
    for rig in gateways:
        rig.only.allow(0)
    burst = [asyncio.create_task(status(rig, "a")) for rig in gateways * 8]

    def held():
        return sum(rig.only.held for rig in gateways)

    await eventually(lambda: held() + sum(each.done() for each in burst), 24)
    assert held() == 5
    for rig in gateways:
        rig.only.allow()
    assert sorted(await asyncio.gather(*burst)) == [200] * 5 + [429] * 19
    await eventually(lambda: status(gateways[0], "a"), 200)


@pytest.mark.parametrize("limit", [{"requestsPerMinute": 1}, {"tokensPerMinute": 10}])
async def test_a_rate_that_was_used_at_one_gateway_is_used_at_all(gateway, limit):
    first, second = await gateway(**limit), await gateway(**limit)
    assert [await status(first, key) for key in "ad"] == [200, 200]  # the second awaits a sync
    assert [await status(second, key) for key in "ab"] == [429, 200]
    assert await status(await gateway(**limit), "a") == 429


async def test_a_dead_gateways_requests_stop_counting(gateway, valkey, monkeypatch):
    rig, dying = await gateway(maxRequests=1), shared.SharedCounts(valkey.url)
    account = Account("team:a", Team(max_requests=1), 0)
    account.take(0)
    for lease, answer in ((600, 429), (0.01, 200)):
        monkeypatch.setattr(shared, "_LEASE", lease)
        dying.settled(account)
        await dying._sync()
        await eventually(lambda: status(rig, "a"), answer)
    await dying.close()


async def test_each_counts_alone_while_it_is_down_and_refills_it_afterwards(gateway, valkey):
    first, second = [await gateway(tokensPerMinute=10) for _ in range(2)]
    with capture_logs() as lines:
        valkey.kill()
        assert [await status(rig, "a") for rig in (first, second) * 2] == [200, 200, 429, 429]
        assert await status(first, "b") == 200
        assert first.metric(UP) == 0
        await valkey.start()
        await eventually(lambda: first.metric(UP) + second.metric(UP), 2)
    assert await status(second, "b") == 429
    assert any("counts alone" in line["event"] for line in lines)
    assert "s3cret" not in str(lines)


async def test_only_the_first_request_waits_for_a_server_that_hangs(gateway, valkey, monkeypatch):
    rig = await gateway(tokensPerMinute=10)
    valkey.freeze()
    monkeypatch.setattr(shared, "_PATIENCE", 0.05)
    assert await status(rig, "a") == 200
    monkeypatch.setattr(shared, "_PATIENCE", 600)  # a request that waited now would never end
    assert [await status(rig, key) for key in "abb"] == [429, 200, 429]
    valkey.thaw()


async def test_a_team_that_is_far_from_its_limits_never_waits(gateway, valkey, monkeypatch):
    rig = await gateway(requestsPerMinute=10**4, tokensPerMinute=10**7, maxRequests=1000)
    assert await status(rig, "a") == 200
    monkeypatch.setattr(shared, "_FRESH", 600)
    valkey.freeze()
    assert [await status(rig, "a") for _ in range(5)] == [200] * 5
    await eventually(lambda: rig.metric(IN_FLIGHT), 0)
    valkey.thaw()


async def test_tls_is_verified_and_a_wrong_password_is_told(gateway, valkey, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        own := tmp_path / "own.pem"
    )
    valkey.kill()
    flags = {"port": 0, "tls-port": valkey.port, "tls-auth-clients": "no"}
    flags |= {"tls-cert-file": own, "tls-key-file": own}
    await valkey.start(*(word for k, v in flags.items() for word in (f"--{k}", str(v))))
    url = valkey.url.replace("redis:", "rediss:")
    with capture_logs() as lines:
        await gateway(url, up=0)
        await eventually(lambda: "SSLCertVerificationError" in str(lines))
        monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
        await gateway(url.replace("word", "wrong"), up=0)
        await eventually(lambda: "AuthenticationError" in str(lines))
        await gateway(url.replace("rediss:", "valkeys:") + "\n")
    assert "s3cret" not in str(lines)


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:1",
        "http://:s3cret@127.0.0.1:1",
        "redis://:s3cret/x@127.0.0.1:1",
        "redis://127.0.0.1:1?s3cret=1",
    ],
)
def test_a_wrong_url_is_refused_unquoted(url):
    with pytest.raises(UserError, match="--redis-url must be") as refusal:
        Gateway(Settings(), redis_url=url)
    assert "s3cret" not in str(refusal.value)
