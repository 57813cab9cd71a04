"""The client against the real API server, through a proxy that misbehaves."""

import asyncio
import json
import math

import aiohttp
import pytest
import trustme

from gpupoold.kube import client as module
from gpupoold.kube.client import ApiError, Client, Fenced, path_of
from gpupoold.settings.errors import UserError
from gpupoold.settings.units import MAX_QUANTITY, parse_quantity
from tests.support import eventually, node
from tests.support.chart import GATEWAY
from tests.support.proxy import Proxy, answer, go_silent, hold, lose_reply, refuse

NODES = path_of("v1", "nodes")


@pytest.fixture
async def proxy(cluster):
    async with Proxy(cluster.plane) as proxy:
        yield proxy


@pytest.fixture
async def client(proxy):
    async with Client.connect(proxy.kubeconfig()) as client:
        yield client


async def failure(call):
    with pytest.raises(ApiError) as caught:
        await call
    return caught.value


async def test_creates_patches_both_ways_and_deletes_only_on_its_precondition(client):
    path, uid = f"{NODES}/a", (await client.create(NODES, node("a")))["metadata"]["uid"]
    await client.patch(path, {"metadata": {"labels": {"merged": "1"}}})
    await client.patch(path, [{"op": "add", "path": "/metadata/labels/added", "value": "2"}])
    assert {"merged", "added"} <= (await client.get(path))["metadata"]["labels"].keys()

    assert (await failure(client.delete(path, {"preconditions": {"uid": "other"}}))).status == 409
    await client.delete(path, {"preconditions": {"uid": uid}})
    error = await failure(client.get(path))
    assert (error.status, str(error)) == (404, 'nodes "a" not found')


async def test_a_missing_permission_is_named(cluster):
    async with Client.connect(await cluster.kubeconfig_of(GATEWAY)) as client:
        error = await failure(client.get(NODES))
    assert error.status == 403
    assert 'cannot list resource "nodes"' in str(error)


async def test_odd_replies_become_errors_and_are_not_retried(client, proxy):
    cases = [
        (refuse(429, retry_after=7), 429, 7),
        (refuse(429, retry_after=86400), 429, 60),
        (refuse(503, retry_after="Fri, 31 Dec 2027 23:59:59 GMT"), 503, 0),
        (answer(b"<html>Bad Gateway</html>", 502), 502, 0),
        (answer(b"[]", 500), 500, 0),
        (answer(b'{"message":' + b"[" * 100_000, 500), 500, 0),
        (answer(b'{"message": "%s"}' % (b"x" * 100_000), 422), 422, 0),
        (answer(b'{"message": "%s"}' % (b"html" * 2_000_000), 422), 422, 0),
        (answer(b"<html>Sign in</html>"), 0, 0),
        (answer(b"[]"), 0, 0),
        (answer(b""), 0, 0),
    ]
    for fault, status, retry_after in cases:
        proxy.inject(fault)
        error = await failure(client.get(NODES))
        assert (error.status, error.retry_after) == (status, retry_after)
        assert "html" not in str(error) and len(str(error)) < 5000
    assert len(proxy.calls) == len(cases)


async def test_a_reply_that_never_comes_or_never_ends_times_out(client, proxy):
    for fault in (hold(asyncio.Event()), go_silent):
        proxy.heal()
        proxy.inject(fault, times=math.inf)  # a request that was given up on may arrive late
        error = await failure(client.call("GET", NODES, timeout=0.2))
        assert (error.status, str(error)) == (0, "timed out")


async def test_a_damaged_chunk_ends_a_reply_that_is_being_read(client, proxy):
    reading = asyncio.Event()

    async def damage(exchange):
        async def chunks(_):
            yield b"{"
            await reading.wait()
            exchange.request.transport.write(b"no size\r\n")

        return await exchange.forward(chunks)

    async def read():
        async with client.open("GET", NODES, {}, aiohttp.ClientTimeout()) as response:
            async for _ in response.content.iter_any():
                reading.set()

    proxy.inject(damage)
    error = await failure(asyncio.wait_for(read(), 30))
    assert (error.status, str(error)) == (0, "the reply is not HTTP")


async def test_a_create_whose_reply_is_lost_is_unknown_and_is_not_sent_twice(
    cluster, client, proxy
):
    await client.create(NODES, node("b"))  # the transport is keenest to retry where it reuses
    proxy.inject(lose_reply)
    assert (await failure(client.create(NODES, node("a")))).status == 0
    assert await cluster.get(node("a"))
    assert [call.method for call in proxy.calls] == ["POST", "POST"]


async def test_a_write_is_fenced_before_its_first_try_and_before_its_second(client, proxy):
    with pytest.raises(Fenced):
        await client.call("POST", NODES, node("a"), allowed=lambda: False)
    assert proxy.calls == []

    proxy.inject(refuse(401))
    with pytest.raises(Fenced):
        await client.call("POST", NODES, node("a"), allowed=lambda: not proxy.calls)
    assert len(proxy.calls) == 1


async def test_a_refused_token_is_read_again_once(cluster, proxy):
    async with Client.connect(proxy.kubeconfig("expired")) as client:
        proxy.kubeconfig(cluster.plane.tokens["admin"])
        assert (await client.get(NODES))["items"] == []
    async with Client.connect(proxy.kubeconfig("wrong")) as client:
        assert (await failure(client.get(NODES))).status == 401
    assert len(proxy.calls) == 4


async def test_a_token_file_that_is_caught_empty_does_not_leave_us_anonymous(proxy, tmp_path):
    (token := tmp_path / "token").write_text("expired")
    config = json.loads(proxy.kubeconfig().read_text())
    config["users"][0]["user"] = {"tokenFile": str(token)}
    (kubeconfig := tmp_path / "config").write_text(json.dumps(config))
    async with Client.connect(kubeconfig) as client:
        token.write_text("")
        assert (await failure(client.get(NODES))).status == 401
    assert [call.token for call in proxy.calls] == ["expired", "expired"]


async def test_an_exec_plugin_is_run_again_before_its_token_is_refused(
    cluster, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr(module, "_REFRESH", 0.1)
    credential = tmp_path / "credential.json"
    version = "client.authentication.k8s.io/v1"

    def issue(user):
        status = {"token": cluster.plane.tokens[user]}
        draft = tmp_path / "draft"
        draft.write_text(
            json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
        )
        draft.replace(credential)
        return status["token"]

    async def token_in_use():
        await client.get(NODES)
        return proxy.calls[-1].token

    config = json.loads(proxy.kubeconfig().read_text())
    plugin = {"apiVersion": version, "command": "cat", "args": [str(credential)]}
    config["users"][0]["user"] = {"exec": plugin}
    (kubeconfig := tmp_path / "config").write_text(json.dumps(config))
    first = issue("admin")
    async with Client.connect(kubeconfig) as client:
        assert await token_in_use() == first
        await eventually(token_in_use, issue("gpupoold"))


async def test_the_first_files_context_is_used_and_is_kept_when_the_user_switches(
    cluster, proxy, tmp_path, monkeypatch
):
    def write(name, token, server, current):
        config = {
            "current-context": current,
            "clusters": [
                {"name": name, "cluster": {"server": server, "insecure-skip-tls-verify": True}}
            ],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
        (tmp_path / name).write_text(json.dumps(config))

    admin = cluster.plane.tokens["admin"]
    write("dev", "expired", proxy.url, current="dev")
    write("prod", "prod-token", cluster.plane.url, current="prod")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/dev:{tmp_path}/prod")
    async with Client.connect(None) as switched, Client.connect(None) as repointed:
        write("dev", admin, proxy.url, current="prod")
        await switched.get(NODES)
        write("dev", "prod-token", cluster.plane.url, current="dev")
        assert (await failure(repointed.get(NODES))).status == 401
    assert [call.token for call in proxy.calls] == ["expired", admin, "expired", "expired"]


async def test_a_server_that_another_authority_signed_gets_no_token(proxy, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    config = json.loads(proxy.kubeconfig().read_text())
    config["clusters"][0]["cluster"]["certificate-authority"] = str(tmp_path / "ca.crt")
    (kubeconfig := tmp_path / "config").write_text(json.dumps(config))
    async with Client.connect(kubeconfig) as client:
        assert "certificate is not trusted" in str(await failure(client.get(NODES)))
    assert proxy.calls == []


@pytest.mark.parametrize("text", ["", "[]", "users: [{user: {token: 's3cret", "\0s3cret"])
async def test_a_file_that_is_no_kubeconfig_gives_one_line_without_its_secrets(tmp_path, text):
    (kubeconfig := tmp_path / "config").write_text(text)
    with pytest.raises(UserError, match=r"^cannot load credentials from .*--kubeconfig$") as caught:
        async with Client.connect(kubeconfig):
            pass
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "amount"), [("1e999", MAX_QUANTITY), ("0" * 5000 + "7", 7)], ids=["huge", "long"]
)
async def test_a_quantity_that_the_server_keeps_on_a_pod_can_be_read(client, text, amount):
    container = {"name": "a", "image": "a", "resources": {"requests": {"memory": text}}}
    pod = {"metadata": {"name": "a"}, "spec": {"containers": [container]}}
    kept = await client.call("POST", path_of("v1", "pods", "default"), pod, query={"dryRun": "All"})
    assert kept["spec"]["containers"][0]["resources"]["requests"] == {"memory": text}
    assert parse_quantity(text) == amount
